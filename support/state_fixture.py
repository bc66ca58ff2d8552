"""Reads the archives of stored state that the migration tests open.

Beside `state/`, a complete archive holds the settings, further messages (`continuation.json`), and
what the release that wrote it reported before and after those messages (`expected.json`).
"""

from contextlib import contextmanager

import msgspec

from midwatch.daemon.settings.schema import load_settings
from midwatch.daemon.sources.state_editor import open_state_editor
from midwatch.daemon.store.directory import DATABASE
from midwatch.daemon.store.event_reader import EventReader
from midwatch.daemon.store.outbox import MQTT_RECEIVER
from midwatch.daemon.store.scores import read_traces
from midwatch.engine.times import FOREVER, MINUTE

SCORED_SOURCE = "K7"  # It has every detector.
_SCORED_SPAN = 56 * MINUTE


@contextmanager
def open_fixture(directory):
    settings = load_settings(directory / "midwatch.yaml")
    with open_state_editor(directory / "state", settings) as editor:
        yield editor


def describe_state(store, sources):
    """Return what an operator can see of the state, in the types of JSON."""
    description = {
        "sources": {managed.name: _describe_source(managed) for managed in sources.values()},
        "active": sources.get_active_episodes(),
        "advisories": [
            message
            for managed in sorted(sources.values(), key=lambda managed: managed.name)
            for message in managed.source.list_advisories()
        ],
        "outbox": _read_outbox(store, store.outbox.get_cursor(MQTT_RECEIVER)),
        "audit": [
            record.action for record in EventReader(store.root / DATABASE).read_audit_records()
        ],
        "rejects": [reject.reason for reject in store.event_log.get_rejects()],
        "conditions": [
            kind for (kind,) in store.database.query_rows("SELECT kind FROM conditions")
        ],
    }
    return _to_json_types(description)


def continue_state(store, sources, messages):
    """Ingest `messages`. Return a description of their results, and the traces of their scores."""
    last_sequence_number = store.outbox.last_sequence_number
    for message in messages:
        sources.ingest_messages([message], message.received_at)
    store.database.commit()
    description = {
        "messages": _read_outbox(store, last_sequence_number),
        "models_afterwards": {
            managed.name: managed.source.get_status().model for managed in sources.values()
        },
    }
    start = messages[0].received_at
    traces = read_traces(sources[SCORED_SOURCE].scores, start, start + _SCORED_SPAN)
    return _to_json_types(description), traces


def _describe_source(managed):
    status = managed.source.get_status()
    return {
        "model": status.model,
        "pinned": status.pinned,
        "time": status.time,
        "shelves": [shelf.shelf_id for shelf in status.shelves],
        "marks": {mark.episode_id: mark.verdict for mark in status.marks},
        "thresholds": {detector.name: detector.threshold for detector in status.detectors},
        "models": sorted(model.manifest.model_id for model in managed.models.list_models()),
        "sample_count": sum(map(len, managed.history.read(0, FOREVER))),
    }


def _read_outbox(store, sequence_number):
    return [entry.message for entry in store.outbox.read_after(sequence_number, 1000)]


def _to_json_types(value):
    return msgspec.json.decode(msgspec.json.encode(value))
