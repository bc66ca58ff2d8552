"""The autoencoder's torch module and training loop. Imported only by a process that fits."""

import numpy as np
import torch
from torch import Tensor, nn

from midwatch.detectors.common.adam import Adam
from midwatch.detectors.common.determinism import deterministic_torch
from midwatch.detectors.common.windows import sample_indices, split_into_blocks
from midwatch.detectors.multivariate.autoencoder.inference import Weights
from midwatch.detectors.multivariate.autoencoder.options import AutoencoderOptions
from midwatch.detectors.protocol import DegenerateFitError, Float32Array, Ints

_ADAM_LEARNING_RATE = 1e-3
# Muon's learning rate is this over the square root of the step count, up to the maximum.
_MUON_RATE_SCALE, _MUON_MAX_RATE = 0.4, 0.03
_MOMENTUM = 0.9
_SMALL_BATCH, _LARGE_BATCH = 16, 32
_MIN_STEPS_PER_EPOCH = 2
_VALIDATION_BATCH = 64  # Bounds memory.


class Autoencoder(nn.Module):
    def __init__(self, feature_count: int, hidden_size: int, latent_size: int) -> None:
        super().__init__()
        self.encoder = nn.LSTM(feature_count, hidden_size, batch_first=True)
        self.to_latent = nn.Linear(hidden_size, latent_size)
        self.decoder = nn.LSTM(latent_size, hidden_size, batch_first=True)
        self.readout = nn.Linear(hidden_size, feature_count)

    def forward(self, windows: Tensor) -> Tensor:
        _, (last, _) = self.encoder(windows)
        repeated = self.to_latent(last[0])[:, None].expand(-1, windows.shape[1], -1)
        reconstructed: Tensor = self.readout(self.decoder(repeated)[0])
        return reconstructed

    @torch.no_grad()
    def initialize_gate_biases(self, window_size: int) -> None:
        """Chrono initialisation for time scales up to `window_size` (Tallec and Ollivier, 2018)."""
        for layer in (self.encoder, self.decoder):
            input_bias, forget_bias, _, _ = layer.get_parameter("bias_ih_l0").chunk(4)
            forget_bias.uniform_(1, window_size).log_()
            input_bias.copy_(-forget_bias)

    def export_weights(self) -> Weights:
        parameters = {name: tensor.numpy() for name, tensor in self.state_dict().items()}

        def stack_parameters(*names: str) -> Float32Array:
            return np.ascontiguousarray(np.vstack([parameters[name].T for name in names]))

        parameters["encoder.bias"] = (
            parameters["encoder.bias_ih_l0"] + parameters["encoder.bias_hh_l0"]
        )
        return Weights(
            stack_parameters("encoder.weight_ih_l0", "encoder.weight_hh_l0", "encoder.bias"),
            stack_parameters("to_latent.weight", "to_latent.bias"),
            stack_parameters("decoder.weight_ih_l0", "decoder.bias_ih_l0"),
            stack_parameters("decoder.weight_hh_l0", "decoder.bias_hh_l0"),
            stack_parameters("readout.weight", "readout.bias"),
        )


class Muon:
    """Updates each matrix by its orthogonalised momentum (Jordan et al., 2024), with a learning
    rate that decays to zero. Biases are updated by Adam.

    torch's own Muon works in bfloat16, which is seven times slower on a CPU without it.
    """

    def __init__(self, network: nn.Module, step_count: int) -> None:
        self._momenta = {
            parameter: torch.zeros_like(parameter)
            for parameter in network.parameters()
            if parameter.ndim == 2
        }
        self._bias_optimiser = Adam(
            parameter for parameter in network.parameters() if parameter.ndim == 1
        )
        self._step_count = self._remaining_steps = step_count

    @torch.no_grad()
    def step(self) -> None:
        learning_rate = min(_MUON_RATE_SCALE * self._step_count**-0.5, _MUON_MAX_RATE) * min(
            1, 2 * self._remaining_steps / self._step_count
        )
        self._remaining_steps -= 1
        self._bias_optimiser.learning_rate = learning_rate
        self._bias_optimiser.step()
        for matrix, momentum in self._momenta.items():
            assert matrix.grad is not None
            direction = matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM)
            # Scaled so that a step is as large as Adam's would be at this rate.
            matrix.sub_(
                _orthogonalize_matrix(direction),
                alpha=0.2 * learning_rate * max(matrix.shape) ** 0.5,
            )


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move every singular value towards 1 by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        polynomial = gram.addmm(gram, gram, beta=-4.775, alpha=2.0315)
        matrix = matrix.addmm(polynomial, matrix, beta=3.4445)
    return matrix


def train_autoencoder(
    inputs: Float32Array,
    loss_weights: Float32Array,
    window_size: int,
    training_starts: Ints,
    validation_starts: Ints,
    options: AutoencoderOptions,
) -> Weights:
    """Train on the windows at `training_starts`. `loss_weights` multiplies each value's error."""

    def compute_loss(starts: Ints) -> Tensor:
        rows = starts[:, None] + np.arange(window_size)
        windows, weights = torch.from_numpy(inputs[rows]), torch.from_numpy(loss_weights[rows])
        return nn.functional.mse_loss(network(windows) * weights, windows * weights)

    generator = np.random.default_rng(0)
    windows_per_epoch = min(
        round(len(training_starts) * options.epoch_share), options.epoch_windows
    )
    batch_size = _LARGE_BATCH if windows_per_epoch >= 8 * _LARGE_BATCH else _SMALL_BATCH
    step_count = max(windows_per_epoch // batch_size, _MIN_STEPS_PER_EPOCH)
    validation_starts = validation_starts[
        sample_indices(len(validation_starts), step_count * batch_size // 4)
    ]
    validation_batches = [
        validation_starts[block]
        for block in split_into_blocks(len(validation_starts), _VALIDATION_BATCH)
    ]
    with deterministic_torch():
        network = Autoencoder(inputs.shape[1], options.hidden, options.latent)
        optimiser: Muon | Adam
        if options.optimiser == "adam":
            optimiser = Adam(network.parameters(), _ADAM_LEARNING_RATE)
        else:
            network.initialize_gate_biases(window_size)
            optimiser = Muon(network, step_count * options.epochs)
        # The loss fluctuates while Muon's learning rate is high, so early stopping starts later.
        first_validation_epoch = options.epochs // 2 if options.optimiser == "muon" else 0
        best_weights, best_loss, stale_epochs = None, np.inf, 0
        for epoch in range(options.epochs):
            order = generator.permutation(training_starts)
            for starts in np.resize(order, (step_count, batch_size)):
                network.zero_grad()
                compute_loss(starts).backward()
                optimiser.step()
            if epoch < first_validation_epoch:
                continue
            with torch.no_grad():
                loss = sum(
                    compute_loss(starts).item() * len(starts) for starts in validation_batches
                )
            if loss < best_loss:
                best_weights, best_loss, stale_epochs = network.export_weights(), loss, 0
            elif (stale_epochs := stale_epochs + 1) >= options.patience:
                break
    if best_weights is None:
        raise DegenerateFitError("the autoencoder's training diverged")
    return best_weights
