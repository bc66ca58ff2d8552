"""Rolling z-score: a value's distance from the preceding window's mean, in standard deviations.

Two corrections adapt it to telemetry. The deviation has a lower bound, or the first change in a
constant channel would have an unbounded score. A heavy-tailed channel, such as a heater current,
has its scores divided so that its reference quantile matches that of Gaussian noise.
"""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from midwatch.detectors.common.channelwise import (
    MAX_MAGNITUDE,
    MonitoredColumns,
    compute_reference_quantile,
    get_calibration_scores,
)
from midwatch.detectors.common.jit import lazy_jit
from midwatch.detectors.common.windows import Scaling
from midwatch.detectors.options import Options, Search
from midwatch.detectors.protocol import Arrays, Bools, FitResult, Floats, Ints, Layout, Rows, Scores

FLOOR = 6.0
# The result of `compute_reference_quantile` for the z-scores of Gaussian noise.
GAUSSIAN_TAIL = 3.3
# A deviation estimated from fewer values is too uncertain to score with.
MIN_VALUES = 30
# Fills the largest window that `tune` searches.
WARMUP_ROWS = 1000


class ZScoreOptions(Options):
    window: Annotated[int, Search(50, 100, 250, 1000)] = Field(250, ge=MIN_VALUES, le=100_000)
    # The lower bound on the deviation, as a fraction of the channel's deviation in training.
    min_deviation: Annotated[float, Search(0.03, 0.1, 0.3, 1)] = Field(0.1, ge=1e-6, le=1000)


OPTIONS = ZScoreOptions


@dataclass(frozen=True)
class ZScore:
    columns: MonitoredColumns
    window: int
    min_deviation: Floats  # For each column, in engineering units.
    tail_ratio: Floats  # The column's reference quantile over `GAUSSIAN_TAIL`; at least 1.

    def score(self, rows: Rows, state: Arrays) -> Scores:
        values = self.columns.read_numeric(rows)
        if not state:
            state["ring"] = np.zeros((self.window, len(self.min_deviation)))
            state["sums"] = np.zeros((5, len(self.min_deviation)))
            state["run"] = np.zeros(1, np.int64)
        out = np.empty((3, *values.shape))
        ring, sums, run_length = state["ring"], state["sums"], state["run"]
        _score_rolling(
            values, rows.after_gap, self.min_deviation, self.tail_ratio, ring, sums, run_length, out
        )
        return self.columns.combine_scores(rows, FLOOR, out[0], (out[1], out[2]))

    def save(self) -> Arrays:
        return self.columns.save() | {
            "min_deviation": self.min_deviation,
            "tail_ratio": self.tail_ratio,
        }


def fit(rows: Rows, layout: Layout, options: ZScoreOptions) -> FitResult:
    columns = MonitoredColumns.fit(rows, layout, MIN_VALUES + 1)
    spread = Scaling.fit(columns.read_numeric(rows)).spread
    min_deviation = np.maximum(options.min_deviation * spread, 1 / MAX_MAGNITUDE)
    uncorrected = ZScore(columns, options.window, min_deviation, np.ones(len(min_deviation)))
    reference_quantile = compute_reference_quantile(
        uncorrected.score(rows, {}).channels[:, columns.numeric_columns]
    )
    model = replace(uncorrected, tail_ratio=np.fmax(reference_quantile / GAUSSIAN_TAIL, 1))
    return FitResult(model, get_calibration_scores(model.score(rows, {}), MIN_VALUES))


def load(saved: Arrays, layout: Layout, options: ZScoreOptions) -> ZScore:
    return ZScore(
        MonitoredColumns.load(saved), options.window, saved["min_deviation"], saved["tail_ratio"]
    )


@lazy_jit
def _score_rolling(
    values: Floats,
    after_gap: Bools,
    min_deviation: Floats,
    tail_ratio: Floats,
    ring: Floats,
    sums: Floats,
    run_length: Ints,
    out: Floats,
) -> None:
    """Write each value's score, low bound and high bound to `out`, then add it to the window."""
    # Sums are of offsets from an origin near the data, so that a large mean loses no precision.
    count, origin, total, squares, max_squares = sums[0], sums[1], sums[2], sums[3], sums[4]
    window = len(ring)
    for row in range(len(values)):
        if after_gap[row]:
            run_length[0] = 0
            sums[:] = 0
        slot, is_full = run_length[0] % window, run_length[0] >= window
        run_length[0] += 1
        for column in range(values.shape[1]):
            value = values[row, column]
            shift = total[column] / count[column] if count[column] >= MIN_VALUES else np.nan
            variance = squares[column] / count[column] - shift * shift
            deviation = np.sqrt(max(variance, min_deviation[column] ** 2)) * tail_ratio[column]
            mean = origin[column] + shift
            out[0, row, column] = abs(value - mean) / deviation
            out[1, row, column] = mean - FLOOR * deviation
            out[2, row, column] = mean + FLOOR * deviation

            evicted = ring[slot, column] - origin[column]
            ring[slot, column] = value
            if is_full and not np.isnan(evicted):
                count[column] -= 1
                total[column] -= evicted
                squares[column] -= evicted * evicted
            if np.isnan(value):
                continue
            if count[column] == 0:
                origin[column] = value
                total[column] = squares[column] = max_squares[column] = 0
            count[column] += 1
            total[column] += value - origin[column]
            squares[column] += (value - origin[column]) ** 2
            max_squares[column] = max(max_squares[column], squares[column])

            # After an outlier or a move away from the origin, the sums are dominated by rounding
            # error. Recompute them from the ring buffer.
            scatter = squares[column] - total[column] ** 2 / count[column]
            if max_squares[column] > 1e6 * max(scatter, count[column] * min_deviation[column] ** 2):
                origin[column] = value
                total[column] = squares[column] = 0
                for buffered in ring[: min(run_length[0], window), column]:
                    if not np.isnan(buffered):
                        total[column] += buffered - value
                        squares[column] += (buffered - value) ** 2
                max_squares[column] = squares[column]
