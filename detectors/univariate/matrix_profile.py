"""Matrix profile: alarm when a channel's newest window is unlike every training window.

The score is the distance to the nearest training window (Yeh et al., ICDM 2016), divided by the
reference quantile of that distance within the training data. Windows are not z-normalised: the
level matters in telemetry, and a constant interval would become amplified noise.

The training series is treated as circular and rotated one step per row. For every alignment of
stream and series, the squared distance gains one term and loses one. Values are quantized to
integers first, so those running sums accumulate no rounding error.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from midwatch.detectors.common.channelwise import (
    MonitoredColumns,
    compute_reference_quantile,
    get_calibration_scores,
    mask_complete_windows,
)
from midwatch.detectors.common.jit import lazy_jit
from midwatch.detectors.common.windows import Scaling, slide_windows
from midwatch.detectors.options import Options, Search
from midwatch.detectors.protocol import Arrays, Bools, FitResult, Floats, Ints, Layout, Rows, Scores

Int32Array = NDArray[np.int32]

FLOOR = 1.5
# Added to the reference distance, in deviations, which is zero for an exactly periodic channel.
MIN_DISTANCE = 0.1
# Values are rounded to 1/256 of a deviation and clipped to 256 deviations.
QUANTIZATION = 2**8
# A sum's low bits hold its window's index, so one minimum finds both distance and neighbour.
MAX_MEMORY = 2**17
MAX_WINDOW = 2**9
WARMUP_ROWS = MAX_WINDOW
# Marks an excluded window. No sum exceeds (2 * QUANTIZATION**2)**2 * MAX_WINDOW * MAX_MEMORY.
EXCLUDED = 2**61


class MatrixProfileOptions(Options):
    window: Annotated[int, Search(8, 16, 32, 64, 128)] = Field(32, ge=2, le=MAX_WINDOW)
    # The number of newest training rows searched. Time per sample is proportional to it.
    memory: int = Field(43_200, ge=4 * MAX_WINDOW, le=MAX_MEMORY)


OPTIONS = MatrixProfileOptions


@dataclass(frozen=True)
class ReferenceSeries:
    """The quantized training series, indexed by channel and row."""

    window: int
    quantized: Int32Array
    complete: Bools  # Whether the window that ends at the row has no missing value or gap.

    @cached_property
    def _circular_series(self) -> tuple[Int32Array, Ints]:
        """The series prefixed with its last window, and each row's index or `EXCLUDED`."""
        row_indices = np.arange(-self.window, self.quantized.shape[1])
        index_tags = np.where(self.complete, np.arange(self.quantized.shape[1]), EXCLUDED)
        return self.quantized.take(row_indices, axis=1, mode="wrap"), index_tags

    def create_initial_sums(self) -> Ints:
        """Return the sums for an all-zero stream, indexed by the row that each meets next."""
        squares = np.cumsum(self._circular_series[0].astype(np.int64) ** 2, axis=1)
        window_sums = squares[:, self.window :] - squares[:, : -self.window]
        return np.ascontiguousarray(np.roll(window_sums, 1, axis=1) * MAX_MEMORY)

    def find_nearest(
        self, scaled: Floats, after_gap: Bools, state: Arrays
    ) -> tuple[Floats, Floats]:
        """Return the RMS distance to each window's neighbour, and the neighbour's last value."""
        if "sums" not in state:
            state["sums"] = self.create_initial_sums()
        rotation = state.setdefault("rotation", np.zeros(1, np.int64))
        windows = slide_windows(_quantize_values(scaled), after_gap, self.window + 1, state)
        distance, expected = np.empty((2, *scaled.shape))
        _update_distances(
            windows.values, *self._circular_series, state["sums"], rotation[0], distance, expected
        )
        rotation += len(scaled)
        distance[windows.run_length < self.window] = np.nan
        return distance, expected

    def compute_self_distances(self, scaled: Floats, after_gap: Bools) -> Floats:
        """Return each training window's distance to its nearest non-overlapping window."""
        sums = self.create_initial_sums()
        sums[:, : self.window] += EXCLUDED
        sums[:, 1 - self.window :] += EXCLUDED * (sums[:, 1 - self.window :] < EXCLUDED)
        return self.find_nearest(scaled, after_gap, {"sums": sums})[0]


@dataclass(frozen=True)
class MatrixProfile:
    columns: MonitoredColumns
    scaling: Scaling
    reference: ReferenceSeries
    scale: Floats  # The distance that scores 1, in deviations.

    def score(self, rows: Rows, state: Arrays) -> Scores:
        scaled = self.scaling.scale_values(self.columns.read_numeric(rows)).astype(np.float64)
        distance, expected = self.reference.find_nearest(scaled, rows.after_gap, state)
        half_width = FLOOR * self.scale
        band = (
            self.scaling.unscale_values(expected - half_width),
            self.scaling.unscale_values(expected + half_width),
        )
        return self.columns.combine_scores(rows, FLOOR, distance / self.scale, band)

    def save(self) -> Arrays:
        learned: Arrays = {
            "quantized": self.reference.quantized,
            "complete": self.reference.complete,
            "scale": self.scale,
        }
        return self.columns.save() | self.scaling.save() | learned


def fit(rows: Rows, layout: Layout, options: MatrixProfileOptions) -> FitResult:
    recent_rows = rows[-options.memory :]
    columns = MonitoredColumns.fit(rows, layout)
    scaling = Scaling.fit(columns.read_numeric(recent_rows))
    scaled = scaling.scale_values(columns.read_numeric(recent_rows)).astype(np.float64)
    reference = ReferenceSeries(
        options.window,
        np.nan_to_num(_quantize_values(scaled)).T.astype(np.int32, order="C"),
        mask_complete_windows(scaled, recent_rows.after_gap, options.window).T.copy(),
    )
    distance = reference.compute_self_distances(scaled, recent_rows.after_gap)
    scale = compute_reference_quantile(distance) + MIN_DISTANCE
    totals = get_calibration_scores(
        columns.combine_scores(recent_rows, FLOOR, distance / scale), options.window
    )
    unscored = np.full(len(rows) - len(recent_rows), np.nan)
    return FitResult(
        MatrixProfile(columns, scaling, reference, scale), np.concatenate([unscored, totals])
    )


def load(saved: Arrays, layout: Layout, options: MatrixProfileOptions) -> MatrixProfile:
    reference = ReferenceSeries(options.window, saved["quantized"], saved["complete"])
    return MatrixProfile(
        MonitoredColumns.load(saved), Scaling.load(saved), reference, saved["scale"]
    )


def _quantize_values(scaled: Floats) -> Floats:
    quantized: Floats = np.rint(scaled.clip(-QUANTIZATION, QUANTIZATION) * QUANTIZATION)
    return quantized


@lazy_jit
def _update_distances(
    stream: Floats,
    circular_series: Int32Array,
    index_tags: Ints,
    sums: Ints,
    rotation: int,
    distance: Floats,
    expected: Floats,
) -> None:
    """`stream` starts with one window of earlier rows. A missing value is summed as zero."""
    series_length = index_tags.shape[1]
    window = circular_series.shape[1] - series_length
    for channel in range(stream.shape[1]):
        missing_count = np.isnan(stream[:window, channel]).sum()
        for row in range(len(distance)):
            entering, leaving = stream[row + window, channel], stream[row, channel]
            missing_count += int(np.isnan(entering)) - int(np.isnan(leaving))
            new = 0 if np.isnan(entering) else int(entering)
            old = 0 if np.isnan(leaving) else int(leaving)
            # After rotation, the sums align with the series in two contiguous segments.
            shift = (rotation + row) % series_length
            best = EXCLUDED
            for first, series_start, count in (
                (0, shift, series_length - shift),
                (series_length - shift, 0, shift),
            ):
                running = sums[channel, first : first + count]
                heads, tails = (
                    circular_series[channel, series_start + window :],
                    circular_series[channel, series_start:],
                )
                tags = index_tags[channel, series_start:]
                for index in range(count):
                    gained, lost = new - heads[index], old - tails[index]
                    running[index] += (gained - lost) * (gained + lost) * MAX_MEMORY
                    best = min(best, running[index] + tags[index])
            if missing_count or best >= EXCLUDED:
                distance[row, channel] = expected[row, channel] = np.nan
            else:
                distance[row, channel] = np.sqrt(best // MAX_MEMORY / window) / QUANTIZATION
                expected[row, channel] = (
                    circular_series[channel, window + best % MAX_MEMORY] / QUANTIZATION
                )
