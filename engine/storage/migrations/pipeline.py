"""Migration of a source's scoring queue, streams, training schedule and active model."""

import numpy as np

from midwatch.engine.storage.arrays import encode_array
from midwatch.engine.storage.migrations.documents import (
    Document,
    rename_fields,
)
from midwatch.engine.storage.migrations.models import upgrade_fitted_state, upgrade_thresholds
from midwatch.engine.storage.migrations.novelty import discard_novelty_scores, upgrade_novelty_state
from midwatch.engine.storage.migrations.telemetry import upgrade_columns, upgrade_grid

_QUEUE_TAGS = {"Arrival": "live", "Dump": "dump", "Reset": "reset", "Finish": "end"}
_PLANNER_FIELDS = ("schedule", "order", "delivered_id", "failure", "overdue", "problem")


def upgrade_pipeline(source: Document) -> None:
    pipeline = rename_fields(source, learning="pipeline")["pipeline"]
    source["scoring_queue"] = pipeline.pop("queue")
    for item in source["scoring_queue"]:
        item["type"] = _QUEUE_TAGS[item["type"]]
    rename_fields(pipeline, succession="active_model", newest_scores="latest_scores")
    active_model = pipeline["active_model"]
    pipeline["planner"] = {name: active_model.pop(name) for name in _PLANNER_FIELDS}
    _upgrade_planner(pipeline["planner"])
    rename_fields(
        active_model,
        records="score_histories",
        recipe="settings_digest",
        online_recipes="online_options",
        kinds="channel_kinds",
    )
    upgrade_thresholds(active_model["thresholds"])
    discard_novelty_scores(active_model)
    for history in active_model["score_histories"].values():
        history["hours"] = encode_array(np.array(history["hours"], np.int64))
        history["maxima"] = encode_array(np.array(history["maxima"], np.float64))
    _upgrade_stream(pipeline["live"])
    if stream := rename_fields(pipeline["playback"], lane="stream")["stream"]:
        _upgrade_stream(stream)


def _upgrade_planner(planner: Document) -> None:
    rename_fields(planner, order="job", delivered_id="delivered_model_id")
    rename_fields(
        planner["schedule"],
        first_stamp="first_timestamp",
        doubling_from="doubling_origin",
        review_at="next_review",
        fits="fit_count",
        setbacks="consecutive_failures",
        fitted_width="fitted_column_count",
        known_events="excluded_intervals",
    )
    if job := planner["job"]:
        rename_fields(
            job,
            effective="activation_time",
            alarmed="alarmed_intervals",
            known_events="excluded_intervals",
            records="score_histories",
            smooth="smooth_thresholds",
            in_use="active_detectors",
        )
        upgrade_columns(job["columns"])
        upgrade_thresholds(job["thresholds"])


def _upgrade_stream(stream: Document) -> None:
    upgrade_grid(stream["grid"])
    scoring = rename_fields(stream["scoring"], strides="stride_counters")
    upgrade_novelty_state(stream)
    for state in scoring["fitted"]:
        upgrade_fitted_state(state)
