"""LSTM inference for the trained forecasters, one step at a time.

torch is not used, for two reasons. The scoring process would have to import it. Also, this kernel
does the same arithmetic for a row whatever the block size, which torch does not guarantee: the
dynamic threshold selects among candidates, so an error's last bit could change the result.
"""

from dataclasses import dataclass

import numpy as np

from midwatch.detectors.common.jit import lazy_jit
from midwatch.detectors.protocol import Arrays, Float32Array, Floats


@dataclass(frozen=True)
class ChannelWeights:
    """One channel's entries of the arrays in `Networks`."""

    lower: Float32Array
    upper: Float32Array
    head: Float32Array


@dataclass(frozen=True)
class Networks:
    """A two-layer LSTM for each channel, which is the first index of every array.

    A layer has a row for each of its inputs, then one for each of its own units, then the bias.
    Its columns are the input, forget, cell and output gates. The lower layer's inputs are the
    channel's previous value and then the shared ones.
    """

    lower: Float32Array
    upper: Float32Array
    head: Float32Array  # A weight for each upper unit, then the bias.

    @staticmethod
    def create_zeroed(channel_count: int, shared_count: int, hidden_size: int) -> Networks:
        return Networks(
            np.zeros(
                (channel_count, 1 + shared_count + hidden_size + 1, 4 * hidden_size), np.float32
            ),
            np.zeros((channel_count, hidden_size + hidden_size + 1, 4 * hidden_size), np.float32),
            np.zeros((channel_count, hidden_size + 1), np.float32),
        )

    def set_weights(self, channel: int, weights: ChannelWeights) -> None:
        self.lower[channel], self.upper[channel] = weights.lower, weights.upper
        self.head[channel] = weights.head

    def predict(self, previous: Float32Array, shared: Float32Array, state: Arrays) -> Floats:
        """Forecast each row and channel. A NaN in `previous` gives NaN and resets the state."""
        if "lstm_state" not in state:
            state["lstm_state"] = np.zeros(
                (len(self.head), 2, 2, self.head.shape[1] - 1), np.float32
            )
        out = np.empty(previous.shape)
        _run_lstm(previous, shared, self.lower, self.upper, self.head, state["lstm_state"], out)
        return out


@lazy_jit
def _run_lstm(
    previous: Float32Array,
    shared: Float32Array,
    lower: Float32Array,
    upper: Float32Array,
    head: Float32Array,
    lstm_state: Float32Array,
    out: Floats,
) -> None:
    hidden_size = lstm_state.shape[3]
    gates = np.empty(4 * hidden_size, np.float32)
    inputs = np.empty(1 + shared.shape[1], np.float32)
    one, two = np.float32(1), np.float32(2)
    for channel in range(len(lstm_state)):
        for row in range(len(out)):
            if np.isnan(previous[row, channel]):
                lstm_state[channel] = 0
                out[row, channel] = np.nan
                continue
            inputs[0], inputs[1:] = previous[row, channel], shared[row]
            layer_input = inputs
            for layer, weights in enumerate((lower[channel], upper[channel])):
                hidden, cell = lstm_state[channel, layer, 0], lstm_state[channel, layer, 1]
                gates[:] = weights[-1]
                for index in range(len(layer_input) + hidden_size):
                    value = (
                        layer_input[index]
                        if index < len(layer_input)
                        else hidden[index - len(layer_input)]
                    )
                    if value != 0:  # Command inputs are nearly always zero.
                        for gate in range(4 * hidden_size):
                            gates[gate] += value * weights[index, gate]
                # tanh(x) = 2 sigmoid(2x) - 1, and exp is faster than tanh.
                for unit in range(hidden_size):
                    input_gate = one / (one + np.exp(-gates[unit]))
                    forget_gate = one / (one + np.exp(-gates[hidden_size + unit]))
                    candidate = two / (one + np.exp(-two * gates[2 * hidden_size + unit])) - one
                    output_gate = one / (one + np.exp(-gates[3 * hidden_size + unit]))
                    cell[unit] = forget_gate * cell[unit] + input_gate * candidate
                    hidden[unit] = output_gate * (two / (one + np.exp(-two * cell[unit])) - one)
                layer_input = hidden
            out[row, channel] = head[channel, hidden_size]
            for unit in range(hidden_size):
                out[row, channel] += head[channel, unit] * layer_input[unit]
