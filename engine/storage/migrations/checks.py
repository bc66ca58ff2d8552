"""Migration of a source's limit and mode checks. It runs after those of telemetry and episodes."""

import numpy as np

from midwatch.engine.storage.arrays import decode_array, encode_array
from midwatch.engine.storage.migrations.documents import Document, rename_fields

_BOOLEANS = {"true": "1", "false": "0"}
_EMPTY = encode_array(np.zeros(0, np.int64))  # The engine replaces it with its own record type.
_ANY_SLOT = -1
_SLOT_INTEGERS = ("owner", "key", "duration", "sample_count", "since", "side")
_SLOT_DTYPE = np.dtype(
    [*((name, np.int64) for name in _SLOT_INTEGERS), ("is_active", np.bool_)], align=True
)


def upgrade_checks(source: Document) -> None:
    source["derived"] = {"operands": [], "streams": _EMPTY, "inputs": _EMPTY}
    for name, timeline in source["modes"].items():
        _upgrade_timeline(name, timeline, source["channels"]["columns"])
    for limits in (source["limits"], source["playback_limits"]):
        _upgrade_limits(limits, source["registry"]["episodes"])


def _upgrade_limits(limits: Document, episodes: Document) -> None:
    """Keep episodes and persistence. The check rebuilds the rest from the newest samples."""
    newest = decode_array(rename_fields(limits, ahead="quarantine_episodes").pop("newest"))
    limits |= {"episodes": {}} | dict.fromkeys(("source", "channels", "deadlines"), _EMPTY)
    slots = []
    for column, violation in limits.pop("standings").items():
        if violation["episode"] is not None:
            limits["episodes"][column] = violation["episode"]
            if violation["since"] is None:
                episodes[violation["episode"]]["condition"] = "normal"
        if (since := violation["since"]) is not None:
            slots.append((column, _ANY_SLOT, newest[column] - since, 1, since, 1, False))
    limits["slots"] = encode_array(np.array(slots, _SLOT_DTYPE))


def _upgrade_timeline(name: str, timeline: Document, columns: list[Document]) -> None:
    """Replace each index into the normalized mode names with a column and a value."""
    reports = [_find_report(name, mode, columns) for mode in timeline.pop("spellings")]
    reports.append((0, np.nan))  # For index -1, any other mode.
    mode = decode_array(timeline.pop("mode"))
    timeline["column"] = encode_array(np.array([column for column, _ in reports], np.int32)[mode])
    timeline["value"] = encode_array(np.array([value for _, value in reports])[mode])
    timeline["last_received"] = reports[timeline.pop("heard")]


def _find_report(name: str, mode: str, columns: list[Document]) -> tuple[int, float]:
    for index, column in enumerate(columns):
        if column["name"] == name:
            if column["categories"] is None and isinstance(number := _parse_mode(mode), float):
                return index, number
            for category, code in (column["categories"] or {}).items():
                if _parse_mode(category) == _parse_mode(mode):
                    return index, float(code)
    return 0, np.nan


def _parse_mode(mode: str) -> str | float:
    text = mode.strip().casefold()
    try:
        return float(_BOOLEANS.get(text, text))
    except ValueError:
        return text
