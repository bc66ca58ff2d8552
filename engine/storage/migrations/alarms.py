"""Migration of the state of learned alarms.

Format 1 recorded only each hour's extremes, so an episode that is open at the upgrade recovers by
its range alone.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from midwatch.engine.storage.arrays import decode_array, encode_array
from midwatch.engine.storage.migrations.documents import (
    Document,
    rename_fields,
)

_LONG_AGO = 2**30  # As a row count.
_REMOVED_STATISTICS = ("rows", "seen_quiet", "after_low", "after_high", "after_rows", "last")


def _define_fields(field_type: str, names: str) -> list[tuple[Any, ...]]:
    return [(name, field_type) for name in names.split()]


_PERIOD_DTYPE = np.dtype(
    [
        *_define_fields("f8", "low high"),
        ("features", "f8", 4),
        *_define_fields("i4", "row_count rise_count fall_count max_run_length level"),
        ("fractional", "?"),
    ],
    align=True,
)
_COLUMN_DTYPE = np.dtype(
    [
        ("time", "i8"),
        *_define_fields("f8", "value rate"),
        *_define_fields("i8", "row_duration run_length constant_period_count next_slot"),
        ("stuck_value", "f8"),
        ("periods_since_stuck", "i8"),
        *_define_fields("f8", "min_normal_mean max_normal_mean origin"),
        *_define_fields("f8", "value_sum square_sum change_sum"),
        ("change_count", "i8"),
        ("increase", "f8"),
        *_define_fields("i8", "increase_duration observed_duration"),
        ("alarmed", "?"),
    ],
    align=True,
)
_BASELINE_DTYPE = np.dtype(
    [
        *_define_fields("f8", "low high min_value max_value min_familiar max_familiar"),
        *_define_fields("f8", "typical_amplitude drift counter_rate max_run_length stuck_value"),
        ("feature_bounds", "f8", (2, 4, 2)),
    ],
    align=True,
)
_CONDITION_DTYPE = np.dtype(
    [
        ("episode_id", "S16"),
        ("column", "i8"),
        ("baseline", _BASELINE_DTYPE),
        ("close_delay", "i8"),
        ("is_closed", "?"),
        ("status", "i8"),
        *_define_fields("?", "has_changed in_alarm"),
        *_define_fields("f8", "alarm_value direction"),
        *_define_fields("i8", "row_time abnormal_time onset_age quiet_duration normal_duration"),
        *_define_fields("i8", "alarm_duration absent_duration remaining_duration"),
        *_define_fields("i8", "normal_row_count required_row_count displaced_run_length"),
        *_define_fields("i8", "rows_since_displacement normal_period_count"),
        ("is_period_abnormal", "?"),
        ("mismatch_count", "i8"),
        ("window_features", "f8", (4, 4)),
        ("window_ranges", "f8", (4, 2)),
        ("settled_range", "f8", 2),
        ("known_bounds", "f8", (4, 2)),
        ("has_new_fault", "?"),
        *_define_fields("i8", "alarm_row_count critical_row_count detector_alarm_duration"),
        ("peak_distances", "f8", 2),
    ],
    align=True,
)


def upgrade_statistics(statistics: Document) -> None:
    rename_fields(
        statistics,
        leap="onset_residual",
        onset="onset_change",
        before="baseline",
        least="min_value",
        most="max_value",
        peak="peak_ratio",
    )
    for name in _REMOVED_STATISTICS:
        del statistics[name]
    if baseline := statistics["baseline"]:
        rename_fields(baseline, usual_swing="typical_amplitude")
        del baseline["least_swing"], baseline["drift"]


def upgrade_alarms(source: Document) -> None:
    """Upgrade both streams. The episodes and the rest of the pipeline are already upgraded."""
    pipeline = source["pipeline"]
    for stream in filter(None, (pipeline["live"], pipeline["playback"]["stream"])):
        alarms = stream["alarms"]
        episode = source["registry"]["episodes"].get(alarms["episode"])
        statistics = pipeline["episode_statistics"][episode["id"]] if episode else {}
        for channel, channel_statistics in statistics.items():
            _set_notified_magnitude(episode, channel, channel_statistics)
        stream["alarms"] = {
            "epoch": alarms["epoch"],
            "rising_since": alarms["rising_since"],
            "last_alarm_time": episode["end"] if episode else alarms["changed_at"],
            "recovery": {
                "history": _convert_history(alarms["levels"]),
                "conditions": encode_array(_create_conditions(alarms, episode, statistics)),
                "last_change_time": alarms["changed_at"],
            },
            "marks": _convert_marks(alarms["marks"], pipeline["episode_statistics"]),
        }


def _set_notified_magnitude(episode: Document, channel: str, statistics: Document) -> None:
    """Record the deviation so far, so that the upgrade itself notifies nobody."""
    if band := statistics["baseline"]:
        magnitudes = {
            "low": band["low"] - statistics["min_value"],
            "high": statistics["max_value"] - band["high"],
        }
        episode["notified_magnitudes"][channel] = {
            side: magnitude for side, magnitude in magnitudes.items() if magnitude > 0
        }


def _convert_history(levels: Document) -> Document:
    oldest_first = -levels["slot"] - 1
    extremes = np.roll(decode_array(levels["extremes"]), oldest_first, axis=0).transpose(1, 0, 2)
    is_alarmed = np.roll(decode_array(levels["alarmed"]), oldest_first)
    periods = np.zeros(extremes.shape[:2], _PERIOD_DTYPE)
    periods["low"], periods["high"] = extremes[..., 0], extremes[..., 1]
    periods["features"], periods["max_run_length"] = np.nan, _LONG_AGO
    periods["row_count"] = ~np.isnan(periods["low"]) & ~is_alarmed
    columns = np.zeros(len(periods), _COLUMN_DTYPE)
    columns["value"] = columns["rate"] = columns["stuck_value"] = np.nan
    columns["min_normal_mean"], columns["max_normal_mean"] = np.inf, -np.inf
    return {
        "columns": encode_array(columns),
        "open_periods": encode_array(np.zeros(len(periods), _PERIOD_DTYPE)),
        "periods": encode_array(periods),
    }


def _get_normal_range(statistics: Document) -> tuple[float, float]:
    if (band := statistics["baseline"]) is None:
        return np.nan, np.nan
    margin = 0.25 * (band["high"] - band["low"])
    return band["low"] - margin, band["high"] + margin


def _create_conditions(alarms: Document, episode: Document, statistics: Document) -> NDArray[Any]:
    conditions = np.zeros(len(statistics), _CONDITION_DTYPE)
    for name in ("baseline", "alarm_value", "window_features", "window_ranges"):
        conditions[name] = np.nan
    for condition, channel in zip(conditions, statistics.values(), strict=True):
        condition["episode_id"], condition["column"] = episode["id"], channel["column"]
        condition["close_delay"], condition["onset_age"] = alarms["wait"], alarms["wait"]
        condition["row_time"] = condition["abnormal_time"] = episode["end"]
        condition["in_alarm"], condition["required_row_count"] = True, 3
        condition["rows_since_displacement"] = _LONG_AGO
        condition["alarm_row_count"] = alarms["rows"]
        condition["critical_row_count"] = alarms["far_rows"]
        condition["detector_alarm_duration"] = alarms["time_in_alarm"]
        if band := channel["baseline"]:
            baseline = condition["baseline"]
            baseline["low"] = baseline["min_familiar"] = band["low"]
            baseline["high"] = baseline["max_familiar"] = band["high"]
            baseline["min_value"], baseline["max_value"] = _get_normal_range(channel)
            baseline["typical_amplitude"], baseline["drift"] = band["typical_amplitude"], 0
    return conditions


def _convert_marks(marks: Document, statistics: Document) -> Document:
    rename_fields(marks, excused="suppressed_intervals")
    for episode_id, recurrence in marks["recurrences"].items():
        rename_fields(recurrence, since="start", until="deadline", last="last_match_time")
        recurrence["normal_ranges"] = {
            channel: _get_normal_range(statistics[episode_id][channel])
            for channel in recurrence.pop("channels")
            if episode_id in statistics
        }
    return marks
