"""Migration of the state of `novelty`, and of the grid and companion fields added with it."""

import numpy as np

from midwatch.engine.storage.arrays import decode_array, encode_array
from midwatch.engine.storage.migrations.documents import Document

_GRID_FLOATS = (
    *("last_value", "previous_cell_value", "extreme_value", "min_value", "max_value"),
    *("row_value", "counter_value", "interval", "typical_gap"),
)
_GRID_COLUMN_DTYPE = np.dtype(
    [
        *((name, "f8") for name in _GRID_FLOATS),
        *((name, "i8") for name in ("time", "gap_count", "short_gap_count", "long_gap_count")),
        *((name, "?") for name in ("fresh", "has_repeated", "continuous")),
    ],
    align=True,
)


def upgrade_novelty_state(stream: Document) -> None:
    """Discard the format 1 state, which another method wrote. It is rebuilt from history."""
    stream["scoring"]["online"].pop("novelty", None)
    stream["scoring"]["companion"] = {}
    stored = decode_array(stream["grid"]["columns"])
    columns = np.zeros(len(stored), _GRID_COLUMN_DTYPE)
    for name in stored.dtype.names or ():
        columns[name] = stored[name]
    columns["min_value"] = columns["max_value"] = stored["extreme_value"]
    columns["row_value"] = np.nan
    stream["grid"]["columns"] = encode_array(columns)


def discard_novelty_scores(active_model: Document) -> None:
    """The next threshold must not be fitted to the other method's scores."""
    active_model["score_histories"].pop("novelty", None)
