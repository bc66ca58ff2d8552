"""The Adam optimiser, as a wrapper around the function `torch.optim.adam.adam`.

The class `torch.optim.Adam` does the same arithmetic, but imports torch's compiler on first use,
which adds 157 MiB of resident memory (measured with torch 2.16). That would take the autoencoder's
fit of a month from 0.9 GB to over the 1 GB limit that `benchmarks.autoencoder` checks.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam


class Adam:
    def __init__(self, parameters: Iterable[Tensor], learning_rate: float = 1e-3) -> None:
        self.learning_rate = learning_rate
        self._parameters = list(parameters)
        self._first_moments = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._second_moments = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._step_counts = [torch.zeros(()) for _ in self._parameters]

    @torch.no_grad()
    def step(self) -> None:
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        adam(
            self._parameters,
            gradients,
            self._first_moments,
            self._second_moments,
            [],
            self._step_counts,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.learning_rate,
            weight_decay=0,
            eps=1e-8,
            maximize=False,
        )
