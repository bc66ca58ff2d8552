"""Score traces, stored as a history with a `score` and a `threshold` channel per detector."""

from functools import cache

import numpy as np

from midwatch.engine.pipeline.scoring_pipeline import ScoreTrace
from midwatch.engine.telemetry.samples import History, Samples


def trace_to_samples(trace: ScoreTrace) -> Samples:
    values = np.column_stack((trace.score, trace.threshold)).ravel().astype(np.float64)
    channel = np.arange(len(values), dtype=np.int32) & 1
    flags = np.zeros(len(values), np.uint8)
    return Samples(_get_channel_names(trace.detector), channel, trace.time.repeat(2), values, flags)


def read_traces(scores: History, start: int, end: int) -> list[ScoreTrace]:
    blocks = list(scores.read(start, end))
    if not blocks:
        return []
    samples = Samples.from_blocks(blocks)
    traces = []
    for detector in dict.fromkeys(name.rpartition("/")[0] for name in samples.names):
        score_mask, threshold_mask = (
            samples.channel == samples.names.index(name) for name in _get_channel_names(detector)
        )
        if score_mask.any():
            score, threshold = samples.value[score_mask], samples.value[threshold_mask]
            traces.append(ScoreTrace(detector, samples.time[score_mask], score, threshold))
    return traces


@cache
def _get_channel_names(detector: str) -> tuple[str, str]:
    return f"{detector}/score", f"{detector}/threshold"
