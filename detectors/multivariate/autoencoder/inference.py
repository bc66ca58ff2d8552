"""LSTM inference for a trained autoencoder, in Numba.

torch is not used, so that the scoring process never imports it, which would cost hundreds of MiB.
The weights are plain arrays, which need no pickle. The tests compare the output with torch's.
"""

from typing import NamedTuple

import numpy as np

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.protocol import Float32Array, Ints

# Allows reassociation and fused multiply-add, but keeps NaN semantics.
_FASTMATH_FLAGS = {"contract", "reassoc", "arcp"}
_HALF, _ONE = np.float32(0.5), np.float32(1)


class Weights(NamedTuple):
    """Each matrix has one row per input and a last row of biases. Gates are in torch's order."""

    encoder: Float32Array  # Its inputs are the features, then the hidden state.
    to_latent: Float32Array
    from_latent: Float32Array
    decoder: Float32Array
    readout: Float32Array


class Reconstruction(NamedTuple):
    """Both arrays are indexed by window and feature."""

    squared_errors: Float32Array  # The mean over the window.
    last_rows: Float32Array  # The reconstruction of the window's newest row.


@compile_kernel(cache=True, nogil=True, fastmath=_FASTMATH_FLAGS, error_model="numpy")
def reconstruct_windows(
    weights: Weights, inputs: Float32Array, targets: Float32Array, starts: Ints, window_size: int
) -> Reconstruction:
    """Reconstruct the windows of `inputs` that begin at `starts`, and compare with `targets`.

    NaN targets are ignored. A feature with no target in a window has an error of NaN.
    """
    feature_count, hidden_size = inputs.shape[1], len(weights.decoder) - 1
    errors = np.zeros((len(starts), feature_count), np.float32)
    reconstructed = np.empty((len(starts), feature_count), np.float32)
    encoder_input, cell = (
        np.empty(feature_count + hidden_size, np.float32),
        np.empty(hidden_size, np.float32),
    )
    gates, decoder_bias = (
        np.empty(4 * hidden_size, np.float32),
        np.empty(4 * hidden_size, np.float32),
    )
    latent, counts = np.empty(weights.to_latent.shape[1], np.float32), np.empty_like(inputs[0])
    hidden = encoder_input[feature_count:]
    for window, start in enumerate(starts):
        hidden[:], cell[:] = 0, 0
        for row in range(start, start + window_size):
            for feature in range(feature_count):
                encoder_input[feature] = inputs[row, feature]
            _apply_linear(encoder_input, weights.encoder, weights.encoder[-1], gates)
            _step_lstm(gates, cell, hidden)
        _apply_linear(hidden, weights.to_latent, weights.to_latent[-1], latent)
        _apply_linear(latent, weights.from_latent, weights.from_latent[-1], decoder_bias)
        decoder_bias += weights.decoder[-1]
        hidden[:], cell[:], counts[:] = 0, 0, 0
        for row in range(start, start + window_size):
            _apply_linear(hidden, weights.decoder, decoder_bias, gates)
            _step_lstm(gates, cell, hidden)
            _apply_linear(hidden, weights.readout, weights.readout[-1], reconstructed[window])
            for feature in range(feature_count):
                error = targets[row, feature] - reconstructed[window, feature]
                if not np.isnan(error):
                    errors[window, feature] += error * error
                    counts[feature] += _ONE
        errors[window] /= counts
    return Reconstruction(errors, reconstructed)


@compile_kernel(cache=True, fastmath=_FASTMATH_FLAGS, error_model="numpy")
def _apply_linear(
    vector: Float32Array, matrix: Float32Array, bias: Float32Array, out: Float32Array
) -> None:
    for index in range(len(out)):
        out[index] = bias[index]
    unrolled_count = len(vector) - len(vector) % 4
    for row in range(0, unrolled_count, 4):
        a, b, c, d = vector[row], vector[row + 1], vector[row + 2], vector[row + 3]
        for index in range(len(out)):
            partial_sum = a * matrix[row, index] + b * matrix[row + 1, index]
            out[index] += partial_sum + c * matrix[row + 2, index] + d * matrix[row + 3, index]
    for row in range(unrolled_count, len(vector)):
        a = vector[row]
        for index in range(len(out)):
            out[index] += a * matrix[row, index]


@compile_kernel(cache=True, fastmath=_FASTMATH_FLAGS, error_model="numpy")
def _step_lstm(gates: Float32Array, cell: Float32Array, hidden: Float32Array) -> None:
    hidden_size = len(cell)
    input_gate, forget_gate = gates[:hidden_size], gates[hidden_size : 2 * hidden_size]
    candidate, output_gate = gates[2 * hidden_size : 3 * hidden_size], gates[3 * hidden_size :]
    for index in range(hidden_size):
        cell[index] = _compute_sigmoid(forget_gate[index]) * cell[index] + _compute_sigmoid(
            input_gate[index]
        ) * _compute_tanh(candidate[index])
    for index in range(hidden_size):
        hidden[index] = _compute_sigmoid(output_gate[index]) * _compute_tanh(cell[index])


@compile_kernel(cache=True, inline="always")
def _compute_sigmoid(x: np.float32) -> np.float32:
    return _HALF + _HALF * _compute_tanh(_HALF * x)


@compile_kernel(cache=True, inline="always")
def _compute_tanh(x: np.float32) -> np.float32:
    """Lambert's continued fraction at x / 2, doubled. Unlike the C library's, it vectorises."""
    half = _HALF * min(max(x, np.float32(-9)), np.float32(9))
    square = half * half
    numerator = ((square + np.float32(378)) * square + np.float32(17325)) * square + np.float32(
        135135
    )
    denominator = (np.float32(28) * square + np.float32(3150)) * square + np.float32(62370)
    numerator, denominator = numerator * half, denominator * square + np.float32(135135)
    return (
        np.float32(2)
        * numerator
        * denominator
        / (numerator * numerator + denominator * denominator)
    )
