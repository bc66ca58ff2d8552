"""The dynamic threshold and pruning of Hundman et al., made causal.

The published method evaluates a complete window of smoothed errors, including later ones. Here
the same procedure runs on past errors only, and yields the level that the next errors must exceed
to be above the threshold and to survive pruning. A score is an error divided by that level.
"""

import numpy as np

from midwatch.detectors.common.jit import lazy_jit
from midwatch.detectors.protocol import Arrays, Bools, Floats
from midwatch.detectors.univariate.telemanom.options import TelemanomOptions

# The candidate thresholds, in deviations above the mean error.
MIN_DEVIATIONS, MAX_DEVIATIONS, DEVIATION_STEP = 2.5, 11.5, 0.5
# A candidate that produces more anomalous sequences than this is rejected.
MAX_SEQUENCES = 5


def smooth_errors(
    errors: Floats, after_gap: Bools, start: Floats, span: int, state: Arrays
) -> Floats:
    """Return each column's exponential moving average, reset to `start` after a gap."""
    level = state.setdefault("smoothed", start.copy())
    out = np.empty(errors.shape)
    _smooth_errors(errors, after_gap, start, 2 / (span + 1), level, out)
    return out


def compute_dynamic_thresholds(
    smoothed: Floats, initial_errors: Floats, options: TelemanomOptions, state: Arrays
) -> Floats:
    """Return the threshold for each smoothed error. `initial_errors` initialises the history.

    The error history is kept across gaps, or a source with short passes could never adapt.
    """
    if "recent_errors" not in state:
        state["recent_errors"], state["rows_since_update"] = (
            initial_errors.copy(),
            np.zeros(1, np.int64),
        )
    out = np.empty(smoothed.shape)
    row = 0
    while row < len(out):
        rows_since_update = int(state["rows_since_update"][0])
        if not rows_since_update:
            error_history = state["recent_errors"].T
            state["threshold"] = np.array(
                [
                    compute_pruned_threshold(column[~np.isnan(column)], options)
                    for column in error_history
                ]
            )
        end = min(row + options.stride - rows_since_update, len(out))
        out[row:end] = state["threshold"]
        state["recent_errors"] = np.concatenate([state["recent_errors"], smoothed[row:end]])[
            -options.errors :
        ]
        state["rows_since_update"][0] = (rows_since_update + end - row) % options.stride
        row = end
    return out


def compute_pruned_threshold(errors: Floats, options: TelemanomOptions) -> float:
    """Return the threshold, after pruning, for one channel's smoothed errors (oldest first)."""
    if len(errors) <= options.buffer:
        return np.nan
    threshold = select_threshold(errors, options.buffer)
    # Errors from this index on would join an anomaly that began at the next step.
    buffer_start = len(errors) - options.buffer
    high_indices = np.flatnonzero(errors > threshold)
    nominal = errors.copy()
    peaks = []
    for sequence in np.split(
        high_indices, np.flatnonzero(np.diff(high_indices) > 2 * options.buffer + 1) + 1
    ):
        if len(sequence):
            nominal[max(sequence[0] - options.buffer, 0) : sequence[-1] + options.buffer + 1] = 0
            if sequence[-1] < buffer_start:
                peaks.append(errors[sequence].max())
    # Pruning: in descending order, the peaks after the last steep drop are nominal.
    ranked = np.array([*sorted(peaks, reverse=True), nominal[:buffer_start].max()])
    steep_drops = np.flatnonzero(ranked[1:] <= (1 - options.prune) * ranked[:-1])
    if len(steep_drops):
        pruned_threshold = max(threshold, ranked[steep_drops[-1] + 1] / (1 - options.prune))
    else:
        pruned_threshold = max(
            errors.mean() + MIN_DEVIATIONS * errors.std(), ranked[0] / (1 - options.prune)
        )
    return float(max(pruned_threshold, options.min_error))


@lazy_jit
def select_threshold(errors: Floats, buffer: int) -> float:
    """Return the candidate that most reduces the mean and deviation per anomalous step."""
    mean, deviation = errors.mean(), errors.std()
    best, best_gain = np.inf, 0.0
    for deviations in np.arange(
        MIN_DEVIATIONS, MAX_DEVIATIONS + DEVIATION_STEP / 2, DEVIATION_STEP
    ):
        threshold = mean + deviations * deviation
        nominal_count = sequence_count = covered_steps = covered_end = 0
        total = squares = 0.0
        for index, error in enumerate(errors):
            if error <= threshold:
                nominal_count += 1
                total += error - mean
                squares += (error - mean) ** 2
                continue
            sequence_count += not sequence_count or index - buffer > covered_end
            end = min(index + buffer + 1, len(errors))
            covered_steps += end - max(index - buffer, covered_end)
            covered_end = end
        if not sequence_count:
            break
        nominal_deviation = np.sqrt(
            max(squares / nominal_count - (total / nominal_count) ** 2, 0.0)
        )
        gain = (-total / nominal_count / mean + 1 - nominal_deviation / deviation) / (
            covered_steps + sequence_count**2
        )
        if (
            gain >= best_gain
            and sequence_count <= MAX_SEQUENCES
            and 2 * covered_steps < len(errors)
        ):
            best, best_gain = threshold, gain
    return best


@lazy_jit
def _smooth_errors(
    errors: Floats, after_gap: Bools, start: Floats, weight: float, level: Floats, out: Floats
) -> None:
    for row in range(len(errors)):
        if after_gap[row]:
            level[:] = start
        for column in range(errors.shape[1]):
            out[row, column] = level[column] + weight * (errors[row, column] - level[column])
            if not np.isnan(out[row, column]):
                level[column] = out[row, column]
