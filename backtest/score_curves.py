"""Records a detector's scores and thresholds during a replay, in bounded memory, for plotting."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from midwatch.backtest.archives.events import TimeRange
from midwatch.backtest.plot_buckets import PlotPoints, build_bucket_edges, compute_max_spacing
from midwatch.detectors.protocol import Floats, Ints
from midwatch.engine.pipeline.scoring_pipeline import ScoreTrace
from midwatch.engine.telemetry.downsampling import find_bucket_maxima

_MAX_RECORDED_ROWS = 500_000


@dataclass(frozen=True)
class ScoreCurve:
    time: Ints
    score: Floats
    threshold: Floats

    def __getitem__(self, index: Ints) -> ScoreCurve:
        return ScoreCurve(self.time[index], self.score[index], self.threshold[index])

    def find_peaks(self, bucket: Ints) -> Ints:
        """Return the row with the highest ratio of score to threshold in each bucket."""
        with np.errstate(all="ignore"):
            return find_bucket_maxima(bucket, np.nan_to_num(self.score / self.threshold))


@dataclass(frozen=True)
class PlottedCurve:
    points: PlotPoints
    score: Floats
    threshold: Floats


class ScoreRecorder:
    """Downsamples uniformly, because the episodes are not known until the replay ends."""

    def __init__(self) -> None:
        self._parts: list[ScoreCurve] = []
        self._row_count = 0
        self._bucket_width = 1  # At least doubles whenever _MAX_RECORDED_ROWS is exceeded.

    def add_trace(self, trace: ScoreTrace) -> None:
        scored_rows = np.flatnonzero(~np.isnan(trace.score))
        part = ScoreCurve(trace.time, trace.score, trace.threshold)[scored_rows]
        self._parts.append(part[part.find_peaks(part.time // self._bucket_width)])
        self._row_count += len(self._parts[-1].time)
        while self._row_count > _MAX_RECORDED_ROWS:
            curve = self._merge_parts()
            self._bucket_width = 2 * max(self._bucket_width, int(np.median(np.diff(curve.time))))
            self._parts = [curve[curve.find_peaks(curve.time // self._bucket_width)]]
            self._row_count = len(self._parts[0].time)

    def build_curve(self, cases: Sequence[TimeRange], point_budget: int) -> PlottedCurve:
        curve = self._merge_parts()
        time, spacings = curve.time, np.diff(curve.time, prepend=curve.time[:1])
        case_indices = np.searchsorted(time, np.array(cases, np.int64).reshape(-1, 2))
        edges = build_bucket_edges(len(time), case_indices, point_budget)
        kept = curve.find_peaks(np.searchsorted(edges, np.arange(len(time)), "right"))
        segment = np.cumsum(spacings > compute_max_spacing(spacings))
        points = PlotPoints(time[kept], kept, segment[kept])
        return PlottedCurve(points, curve.score[kept], curve.threshold[kept])

    def _merge_parts(self) -> ScoreCurve:
        curve = ScoreCurve(
            np.concatenate([part.time for part in self._parts]),
            np.concatenate([part.score for part in self._parts]),
            np.concatenate([part.threshold for part in self._parts]),
        )
        return curve[np.argsort(curve.time, kind="stable")]
