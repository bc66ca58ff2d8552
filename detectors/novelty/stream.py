"""Keeps the state of a stream in plain arrays, and runs the compiled kernels over its rows."""

import numpy as np
from numpy.typing import NDArray

from midwatch.detectors.novelty.channel import CHANNEL
from midwatch.detectors.novelty.command_effects import EFFECTS, find_causes
from midwatch.detectors.novelty.counters import COUNTER
from midwatch.detectors.novelty.exemplars import EXEMPLARS
from midwatch.detectors.novelty.parameters import SIGNAL_COUNT, WINDOW_COUNT, Parameters
from midwatch.detectors.novelty.scales import SCALE
from midwatch.detectors.novelty.source import SOURCE, score_source
from midwatch.detectors.protocol import Arrays, Layout, Rows, Scores

# The dtype and per-column shape of each array, in the order that `score_channel` unpacks them.
_COLUMN_ARRAYS = {
    "channels": (CHANNEL, ()),
    "counters": (COUNTER, ()),
    "effects": (EFFECTS, ()),
    "exemplars": (EXEMPLARS, (1 + WINDOW_COUNT,)),
    "scales": (SCALE, (SIGNAL_COUNT,)),
}


def score_rows(rows: Rows, layout: Layout, parameters: Parameters, state: Arrays) -> Scores:
    if "channels" not in state or len(state["channels"]) < len(layout):
        _extend_state(state, len(layout))
    shape = rows.values.shape
    scores, change = np.zeros(shape, np.float32), np.zeros(shape, np.int8)
    low, high = np.full(shape, np.nan), np.full(shape, np.nan)
    time, after_gap = np.ascontiguousarray(rows.time), np.ascontiguousarray(rows.after_gap)
    values, fresh = np.ascontiguousarray(rows.values), np.ascontiguousarray(rows.fresh)
    causes = find_causes(values, layout.kinds, layout.monitored, state["modes"])
    total = score_source(
        (time, values, fresh, after_gap, causes),
        (layout.step, layout.kinds, layout.monitored),
        state["source"],
        tuple(state[name] for name in _COLUMN_ARRAYS),
        parameters,
        (scores, low, high, change),
    )
    return Scores(total, scores, low, high, change)


def create_source_record() -> NDArray[np.void]:
    source = np.zeros(1, SOURCE)
    source["routine_levels"] = source["alarm_level"] = 1.0
    return source


def _extend_state(state: Arrays, width: int) -> None:
    if "source" not in state:
        state["source"] = create_source_record()
    for name, (dtype, shape) in {**_COLUMN_ARRAYS, "modes": (np.dtype(np.float64), ())}.items():
        extended = np.zeros((width, *shape), dtype)
        if name in state:
            extended[: len(state[name])] = state[name]
        state[name] = extended
