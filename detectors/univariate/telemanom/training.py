"""Trains one channel's forecaster with torch and exports its weights as NumPy arrays.

The published method runs a full window through the network for each target. Here every step of a
sequence is a target, and the state is carried between chunks as it is in scoring (truncated
backpropagation through time), which needs a small fraction of the computation.
"""

import numpy as np
import torch
from torch import Tensor, nn

from midwatch.detectors.common.adam import Adam
from midwatch.detectors.common.determinism import deterministic_torch
from midwatch.detectors.protocol import Bools, Float32Array, Floats, Ints
from midwatch.detectors.univariate.telemanom.forecast import ChannelWeights
from midwatch.detectors.univariate.telemanom.options import TelemanomOptions

BATCH_SIZE = 16  # Sequences in a batch.
CHUNK_STEPS = 50  # Time steps per optimiser step.
MAX_LEARNING_RATE = 0.005


def train_forecaster(
    inputs: Float32Array,
    target: Floats,
    training_rows: Ints,
    after_gap: Bools,
    options: TelemanomOptions,
) -> ChannelWeights:
    """Train to predict `target` at `training_rows` from `inputs` up to the same row."""
    generator = np.random.default_rng(0)
    sequence_length = -(-options.history // CHUNK_STEPS) * CHUNK_STEPS
    masked_target = np.full(len(target), np.nan, np.float32)
    masked_target[training_rows] = target[training_rows]
    segment_ids = np.cumsum(after_gap)
    with deterministic_torch():
        lstm = nn.LSTM(inputs.shape[1], options.hidden, num_layers=2, dropout=options.dropout)
        head = nn.Linear(options.hidden, 1)
        weights = [*lstm.parameters(), *head.parameters()]
        with torch.no_grad():
            # An input that is always zero in training then has no effect when it first changes.
            weights[0][:, torch.from_numpy(~inputs[training_rows].any(axis=0))] = 0
        optimiser = Adam(weights)
        state: tuple[Tensor, Tensor] | None = None
        for update in range(options.updates):
            if update * CHUNK_STEPS % sequence_length == 0:
                starts, state = generator.choice(training_rows, BATCH_SIZE), None
            unclipped_index = (
                starts + update * CHUNK_STEPS % sequence_length + np.arange(CHUNK_STEPS)[:, None]
            )
            index = np.minimum(unclipped_index, len(target) - 1)
            loss_mask = (
                (unclipped_index == index)
                & (segment_ids[index] == segment_ids[starts])
                & ~np.isnan(masked_target[index])
            )
            hidden, (last, cell) = lstm(torch.from_numpy(inputs[index]), state)
            state = last.detach(), cell.detach()
            forecast = head(nn.functional.dropout(hidden, options.dropout))[..., 0]
            expected = torch.from_numpy(masked_target[index][loss_mask])
            errors = forecast[torch.from_numpy(loss_mask)] - expected
            lstm.zero_grad()
            head.zero_grad()
            (errors.square().sum() / loss_mask.size).backward()
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimiser.learning_rate = MAX_LEARNING_RATE * min(1, 2 - 2 * update / options.updates)
            optimiser.step()
    return export_weights(lstm, head)


def export_weights(lstm: nn.LSTM, head: nn.Linear) -> ChannelWeights:
    """Return the weights in the layout of `forecast.Networks`."""
    parameters = {name: tensor.numpy() for name, tensor in lstm.state_dict().items()}

    def stack_layer(level: int) -> Float32Array:
        bias = parameters[f"bias_ih_l{level}"] + parameters[f"bias_hh_l{level}"]
        return np.vstack(
            [parameters[f"weight_ih_l{level}"].T, parameters[f"weight_hh_l{level}"].T, bias]
        )

    head_weights = torch.cat([head.weight[0], head.bias]).detach().numpy()
    return ChannelWeights(lower=stack_layer(0), upper=stack_layer(1), head=head_weights)
