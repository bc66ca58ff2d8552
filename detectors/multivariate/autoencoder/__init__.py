"""`lstm-autoencoder`: for missions whose faults are subtle changes of shape over time.

One LSTM encodes each window of rows as a latent vector, another reconstructs the window, and the
reconstruction error is the score. From Alcarria et al., arXiv:2609.10017, for their Mission 1.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from midwatch.detectors.common.threads import map_in_threads
from midwatch.detectors.common.windows import count_rows_since_gap, slide_windows, split_into_blocks
from midwatch.detectors.multivariate import model
from midwatch.detectors.multivariate.autoencoder.options import MIN_WINDOW, AutoencoderOptions
from midwatch.detectors.multivariate.component_scores import (
    MIN_ERROR,
    ComponentFit,
    ComponentScores,
    compute_quantile,
    estimate_error_scale,
)
from midwatch.detectors.multivariate.features import FeatureEncoder, FeatureMatrix
from midwatch.detectors.protocol import (
    DEFAULT_WARMUP_ROWS,
    Arrays,
    Bools,
    DegenerateFitError,
    FitResult,
    Float32Array,
    Floats,
    Ints,
    Layout,
    Model,
    Rows,
)
lazy from midwatch.detectors.multivariate.autoencoder.inference import Weights, reconstruct_windows
lazy from midwatch.detectors.multivariate.autoencoder.training import train_autoencoder

type _Weights = Weights  # A dataclass would resolve the lazy import.

OPTIONS = AutoencoderOptions
FLOOR = 3.0
WARMUP_ROWS = DEFAULT_WARMUP_ROWS
_MIN_WINDOWS = 8
_VALIDATION_FRACTION = 0.2
# Unless `score_every` is set, a window is reconstructed at the shorter of these two intervals.
_DEFAULT_INTERVAL_NS, _MAX_DEFAULT_STRIDE = 240 * 10**9, 8
_CLIP_DEVIATIONS = 8.0  # Network inputs are clipped, so that one outlier cannot saturate it.
_BAND_SAMPLE_ROWS = 8192
_WINDOWS_PER_TASK = 32  # A few milliseconds, so that the cost of a task is negligible.


@dataclass(frozen=True)
class WindowSplit:
    """The first rows of the training and validation windows."""

    training_starts: Ints
    validation_starts: Ints


@dataclass(frozen=True)
class AutoencoderCore:
    encoder: FeatureEncoder
    options: AutoencoderOptions
    weights: _Weights
    window_size: int
    stride: int  # Rows between reconstructed windows; the score is forward-filled between them.
    # For each feature:
    max_change: Float32Array  # Between rows in training. A larger change is scored immediately.
    error_scale: Float32Array  # Of the root mean square error over a window.
    band: Float32Array  # The error scale of the newest row.
    scale: Floats  # One value: the error scale of the total.

    def score(self, matrix: FeatureMatrix, state: Arrays) -> ComponentScores:
        squared_errors, expected, window_index = self.reconstruct_rows(matrix, state)
        totals, contributions = self.compute_totals(squared_errors)
        expected = expected[window_index]
        return ComponentScores(
            totals[window_index],
            contributions[window_index],
            expected - self.band,
            expected + self.band,
        )

    def reconstruct_rows(
        self, matrix: FeatureMatrix, state: Arrays
    ) -> tuple[Float32Array, Float32Array, Ints]:
        """Return the squared errors and newest rows of the due windows, and each row's window.

        Window 0 is NaN, for rows with no complete window. Window 1 is the last of earlier calls.
        """
        size = self.window_size
        scored = matrix.known & self.encoder.monitored
        stacked = np.stack([matrix.values, np.where(scored, matrix.values, np.float32(np.nan))], 1)
        windows = slide_windows(stacked, matrix.after_gap, size, state)
        inputs, targets = windows.values[:, 0], windows.values[:, 1]
        changes = np.abs(targets[size - 1 :] - targets[size - 2 : -1])
        on_stride = (windows.run_length - size) % self.stride == 0
        due = (on_stride | (changes > self.max_change).any(axis=1)) & windows.complete
        unknown = np.full((2, 1, len(self.encoder)), np.nan, np.float32)
        results = [unknown, state.get("last_reconstruction", unknown)]
        if len(starts := np.flatnonzero(due)):
            clipped = inputs.clip(-_CLIP_DEVIATIONS, _CLIP_DEVIATIONS)
            reconstruct = partial(reconstruct_windows, self.weights, clipped, targets.copy())
            results += map_in_threads(
                lambda block: np.stack(reconstruct(starts[block], size)),
                split_into_blocks(len(starts), _WINDOWS_PER_TASK),
            )
            state["last_reconstruction"] = results[-1][:, -1:].copy()
        squared_errors, expected = np.concatenate(results, axis=1)
        return squared_errors, expected, (due.cumsum() + 1) * windows.complete

    def compute_totals(self, squared_errors: Float32Array) -> tuple[Floats, Float32Array]:
        """Return each window's total, and each feature's contribution to it."""
        contributions = np.sqrt(squared_errors) / self.error_scale
        if self.options.score == "worst-channel":
            totals = np.fmax.reduce(contributions, axis=1)
        else:
            is_raw = self.options.score == "raw-mean-square"
            terms = squared_errors * self.encoder.scaling.spread**2 if is_raw else squared_errors
            counts = np.count_nonzero(~np.isnan(terms), axis=1)
            totals = np.nansum(terms, axis=1) / np.where(counts, counts, np.nan)
        return totals / self.scale, np.fmax(contributions, 0)

    def save(self) -> Arrays:
        return {
            "encoder": self.weights.encoder,
            "to_latent": self.weights.to_latent,
            "from_latent": self.weights.from_latent,
            "decoder": self.weights.decoder,
            "readout": self.weights.readout,
            "window": np.array([self.window_size, self.stride]),
            "max_change": self.max_change,
            "error_scale": self.error_scale,
            "band": self.band,
            "scale": self.scale,
        }


def fit(rows: Rows, layout: Layout, options: AutoencoderOptions) -> FitResult:
    default_stride = min(max(_DEFAULT_INTERVAL_NS // layout.step, 1), _MAX_DEFAULT_STRIDE)
    fit_core = partial(_fit_core, options, options.score_every or default_stride)
    return model.fit(rows, layout, options.relations, fit_core)


def load(saved: Arrays, layout: Layout, options: AutoencoderOptions) -> Model:
    return model.load(saved, layout, partial(_load_core, options))


def compute_median_run_length(after_gap: Bools) -> int:
    """Return the median, over rows, of the length of the gap-free run that contains the row."""
    lengths = np.diff(np.flatnonzero(after_gap), prepend=0, append=len(after_gap))
    return int(np.median(np.repeat(lengths, lengths)))


def get_validation_mask(row_count: int, window_size: int) -> Bools:
    """Select the last fifth of each of up to six equal segments of at least 20 windows."""
    segment_count = min(max(row_count // (20 * window_size), 1), 6)
    position = np.arange(row_count) * segment_count % row_count
    return position >= (1 - _VALIDATION_FRACTION) * row_count


def split_windows(after_gap: Bools, window_size: int) -> WindowSplit:
    """Split the gap-free windows so that no training window contains a validation row."""
    starts = np.flatnonzero(count_rows_since_gap(after_gap, {}) >= window_size) - (window_size - 1)
    cumulative = np.concatenate([[0], get_validation_mask(len(after_gap), window_size).cumsum()])
    held_out_counts = cumulative[starts + window_size] - cumulative[starts]
    training, validation = starts[held_out_counts == 0], starts[held_out_counts == window_size]
    if len(validation) < _MIN_WINDOWS:  # Too few rows: accept windows that are partly held out.
        validation = starts[held_out_counts > held_out_counts.max(initial=0) // 2]
    if len(training) < _MIN_WINDOWS or not len(validation):
        raise DegenerateFitError(f"too few gap-free windows of {window_size} rows")
    return WindowSplit(training, validation)


def _fit_core(
    options: AutoencoderOptions, stride: int, encoder: FeatureEncoder, matrix: FeatureMatrix
) -> ComponentFit[AutoencoderCore]:
    # The window is shortened to fit a source whose passes are short.
    size = min(options.window, max(compute_median_run_length(matrix.after_gap) // 2, MIN_WINDOW))
    split = split_windows(matrix.after_gap, size)
    weights = train_autoencoder(
        matrix.values.clip(-_CLIP_DEVIATIONS, _CLIP_DEVIATIONS),
        (matrix.known & encoder.monitored) * _compute_loss_weights(encoder, options),
        size,
        split.training_starts,
        split.validation_starts,
        options,
    )
    ones = np.ones(len(encoder), np.float32)
    draft = AutoencoderCore(
        encoder,
        options,
        weights,
        window_size=size,
        stride=min(stride, size),
        max_change=np.abs(np.diff(matrix.values, axis=0)).max(axis=0) + np.float32(MIN_ERROR),
        error_scale=ones,
        band=ones,
        scale=np.ones(1),
    )
    return _calibrate_core(draft, matrix, split)


def _compute_loss_weights(encoder: FeatureEncoder, options: AutoencoderOptions) -> Float32Array:
    """Return the factor on each feature's standardised error in the training loss."""
    if options.score != "raw-mean-square":
        return np.ones(len(encoder), np.float32)
    spread = encoder.scaling.spread * encoder.monitored
    return np.asarray(spread / spread.max(), np.float32)


def _calibrate_core(
    draft: AutoencoderCore, matrix: FeatureMatrix, split: WindowSplit
) -> ComponentFit[AutoencoderCore]:
    """Fit the scales on every row, multiplying training errors by the generalization ratio.

    The validation rows alone would miss most of a month's rare but nominal events.
    """
    state: Arrays = {}
    block_errors: list[Float32Array] = []
    row_errors, window_index = [], np.empty(len(matrix), np.int64)
    for block in split_into_blocks(len(matrix)):
        squared_errors, expected, index = draft.reconstruct_rows(matrix[block], state)
        window_index[block] = index + sum(map(len, block_errors))
        block_errors.append(squared_errors)
        errors = np.abs(matrix.values[block] - expected[index])
        errors = np.where(matrix.known[block], errors, np.nan)
        row_errors.append(errors[:: 1 + len(matrix) // _BAND_SAMPLE_ROWS])
    squared_errors = np.concatenate(block_errors)
    validation_windows = np.unique(window_index[split.validation_starts + draft.window_size - 1])
    training_windows = np.unique(window_index[split.training_starts + draft.window_size - 1])
    validation_error = compute_quantile(squared_errors[validation_windows], 0.5)
    training_error = compute_quantile(squared_errors[training_windows], 0.5)
    generalization_ratio = np.maximum(validation_error / (training_error + np.float32(1e-4)), 1)
    in_sample = np.ones(len(squared_errors), bool)
    in_sample[validation_windows] = False
    squared_errors[in_sample] *= generalization_ratio
    min_error = np.float32(MIN_ERROR)
    band = estimate_error_scale(np.concatenate(row_errors)) * np.sqrt(generalization_ratio)
    error_scale = estimate_error_scale(np.sqrt(squared_errors))
    core = replace(draft, error_scale=error_scale + min_error, band=band + min_error)
    totals = core.compute_totals(squared_errors)[0][window_index]
    if core.options.score != "mean-square":
        return ComponentFit(core, totals)
    scale = np.atleast_1d(estimate_error_scale(totals) + MIN_ERROR**2)
    return ComponentFit(replace(core, scale=scale), totals / scale)


def _load_core(
    options: AutoencoderOptions, encoder: FeatureEncoder, saved: Arrays
) -> AutoencoderCore:
    weights = Weights(
        encoder=saved["encoder"],
        to_latent=saved["to_latent"],
        from_latent=saved["from_latent"],
        decoder=saved["decoder"],
        readout=saved["readout"],
    )
    window_size, stride = saved["window"].tolist()
    return AutoencoderCore(
        encoder,
        options,
        weights,
        window_size,
        stride,
        max_change=saved["max_change"],
        error_scale=saved["error_scale"],
        band=saved["band"],
        scale=saved["scale"],
    )
