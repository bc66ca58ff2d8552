"""Writes the fixture of the current stored format: `python -m support.state_fixture_writer`.

Run it once, when a format is released. A released fixture is never written again.
"""

import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np
import yaml

from midwatch.daemon.payloads.messages import RawMessage
from midwatch.daemon.runtime.status import AuditDetails, AuditRecord
from midwatch.daemon.store.condition_log import Condition, ConditionLog, LastSeen
from midwatch.daemon.store.journal import ApplyAction, PauseScoring, PinModel, StopWaiting
from midwatch.daemon.store.outbox import MQTT_RECEIVER
from midwatch.engine import actions
from midwatch.engine.models.bundle import Bundle
from midwatch.engine.models.training import fit_bundle
from midwatch.engine.storage.envelope import FORMAT_VERSION
from midwatch.engine.times import DAY, SECOND
from support.payload_decoding import make_sparkplug_message
from support.state_fixture import continue_state, describe_state, open_fixture
from support.xtce import DEMO_DATABASE, DEMO_SUBSCRIPTION, make_power_packet

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "tests" / "daemon" / "store" / "fixtures"
START_SECONDS = 1_600_041_600  # Minute 0, at midnight UTC.
CHECKPOINT_MINUTE, END_MINUTE, CONTINUATION_END_MINUTE = 1500, 1520, 1600
FLEET = ("F1", "F2", "F3")
FLEET_START_HOUR, FLEET_CHECKPOINT_HOUR = -24 * 77, -24 * 8
GROUP_DETECTORS = {
    "ae": "lstm-autoencoder",
    "lof": "cluster-lof",
    "lim": "limits",
    "z": "zscore",
    "iso": "isolation-forest",
    "mp": "matrix-profile",
    "tm": "telemanom",
}
SENSORS = ["temp", "flow", "ae_1", "lof_1", "lof_2", *(f"{name}_0" for name in GROUP_DETECTORS)]
SETTINGS = {
    "state_dir": "state",
    "detector": "novelty",
    "group_within": "30m",
    "database": {"xtce": DEMO_DATABASE.name},
    "channels": {
        "volts": {
            "unit": "V",
            "subsystem": "EPS",
            "limits": [{"low": 25, "severity": "WARNING", "hysteresis": 0.2}, {"low": 22}],
            "rate_limits": {"high": 1},
            "contexts": [{"when": [{"channel": "mode", "value": "SAFE"}], "limits": {"low": 20}}],
        },
        "amps": {"limits": {"high": 5, "persistence": "30m"}},
        "watts": {"derived": "volts * amps"},
        "heater": {"expected_states": ["ON", "OFF"]},
        "beacon": {"stale_after": "10m"},
        "frames": {"kind": "counter"},
        "fire": {"kind": "command"},
        "tank": {"limits": {"low": 10}},
        "bus/v": {"limits": {"low": 24}},
        "K9/p": {"limits": {"high": 10}},
    },
    "groups": {
        name: {"channels": [f"{name}_*"], "detector": detector}
        for name, detector in GROUP_DETECTORS.items()
    },
    "detectors": {
        "telemanom": {"hidden": 8, "history": 30, "updates": 10},
        "lstm-autoencoder": {"epochs": 2},
    },
    "training": {"first_after": "700m", "every": "30d", "swap_delay": "10m", "compare": False},
    "subscriptions": [
        {"topic": "telemetry/#"},
        {"topic": "spBv1.0/#", "format": "sparkplug"},
        {"topic": "yamcs/{source}", "format": "yamcs"},
        DEMO_SUBSCRIPTION,
    ],
}


def get_timestamp(minute):
    return (START_SECONDS + 60 * minute) * SECOND


def make_json_message(source, minute, values, received_minute=None, **fields):
    payload = {"time": START_SECONDS + 60 * minute, "values": values, **fields}
    received_at = get_timestamp(received_minute or minute)
    return RawMessage(f"telemetry/{source}", json.dumps(payload).encode(), received_at)


def generate_fleet_messages(hour):
    """Three sources of one design. F1 has a leak, F2 has friction, and F3 ages faster."""
    generator = np.random.default_rng(hour - FLEET_START_HOUR)
    fault_days = max(0, hour / 24 + 30)
    for source in FLEET:
        tank, wheel, cell = 20 + np.sin(hour * np.pi / 3) / 10 + generator.normal(0, 0.02, 3)
        tank -= 0.05 * fault_days * (source == "F1")
        wheel += 0.05 * fault_days * (source == "F2")
        cell -= hour / 24 * (0.02 if source == "F3" else 0.002)
        yield make_json_message(source, 60 * hour, {"tank": tank, "wheel": wheel, "cell": cell})


def make_main_values(minute):
    """K7 has two steps to mark, then a fault in every group and in three checks."""
    generator = np.random.default_rng(minute)
    phases = minute * 2 * np.pi / 45 + np.arange(len(SENSORS))
    readings = 10 + np.sin(phases) + generator.normal(0, 0.05, len(SENSORS))
    values = dict(zip(SENSORS, readings.round(3).tolist(), strict=True))
    values |= {"volts": 28 + minute % 3 / 10, "amps": 2 + minute % 2 / 10, "frames": 7 * minute}
    values |= {"mode": "SAFE" if 400 <= minute < 420 else "NOMINAL", "heater": "ON"}
    if minute % 200 == 50:
        values["fire"] = 1
    if minute < 1450:
        values["beacon"] = minute % 2
    if 1100 <= minute < 1110:
        values["temp"] += 30
    if 1300 <= minute < 1310 or 1580 <= minute < 1590:
        values["flow"] -= 30
    if 1490 <= minute < 1540:
        values |= {name: values[name] + 900 for name in SENSORS if name != "flow"}
        values |= {"volts": 24 if minute < 1530 else 19, "amps": 9, "heater": "FAULT"}
    return values


def generate_messages(minute):
    yield make_json_message("K7", minute, make_main_values(minute))
    # K6 waits for its first model, K5 stops waiting, and that of K8 is not yet active.
    for source, first_minute in (("K5", 780), ("K6", 780), ("K8", 815)):
        if minute >= first_minute:
            yield make_json_message(source, minute, {"temp": 10 + np.sin(minute / 7)})
    if 1495 <= minute < 1505:
        values = {"volts": 19}
        for source in ("K7", "K6"):
            yield make_json_message(source, minute - 600.5, values, minute, playback=True)
    if minute >= 1480:
        packet = make_power_packet(START_SECONDS + 60 * minute, 28 if minute < 1525 else 5)
        yield RawMessage("packets/K4", packet, get_timestamp(minute))
    if minute in (1490, 1525):  # Aliases are defined before the checkpoint, and used after it.
        yield from generate_alias_messages(minute, is_definition=minute == 1490)
    if minute == 1510:
        yield RawMessage("telemetry/K7", b"{", get_timestamp(minute))


def generate_alias_messages(minute, is_definition):
    now = get_timestamp(minute)
    metric = {"alias": 1, "double_value": 19}
    if is_definition:
        metric |= {"name": "v", "datatype": 10, "double_value": 28}
    message_type = "NBIRTH" if is_definition else "NDATA"
    sequence_number = 0 if is_definition else 1
    message = make_sparkplug_message(
        message_type, metric, timestamp=now // 1_000_000, seq=sequence_number
    )
    yield RawMessage(message.topic.replace("K7", "SP"), message.payload, now)
    parameter = {
        "numericId": 7,
        "generationTime": f"{np.datetime64(now, 'ns')}Z",
        "engValue": {"type": "DOUBLE", "doubleValue": 50},
    }
    data = {"mapping": {7: {"name": "/K9/p"}}} if is_definition else {"values": [parameter]}
    frame = {"type": "parameters", "call": 1, "seq": sequence_number + 1, "data": data}
    yield RawMessage("yamcs/K9", json.dumps(frame).encode(), now)


def ingest_messages(sources, messages):
    """Ingest each message, and fit the models that become due."""
    for message in messages:
        sources.ingest_messages([message], message.received_at)
        for managed in list(sources.fit_queue):
            if managed.name not in ("K5", "K6"):
                request = managed.source.pending_fit
                if isinstance(result := fit_bundle(request, managed.history), Bundle):
                    managed.models.save(request.model_id, result.to_bytes())
                sources.deliver_fit_result(managed.name, request.model_id, result)


def apply_action(editor, source, action_type, minute, **fields):
    action = action_type(who="operator", at=get_timestamp(minute), **fields)
    editor.sources.execute_command(ApplyAction(source, action))
    name = action_type.__struct_config__.tag
    editor.store.event_log.add_audit_record(
        AuditRecord(
            at=action.at, source=source, action=name, who=action.who, why="", details=AuditDetails()
        )
    )


def find_episode_id(editor, channel):
    """Return the id of the first live episode of K7 that has `channel`."""
    editor.store.database.commit()
    episodes = editor.store.event_log.get_recent_episodes(100, "K7")
    matches = [item for item in episodes if channel in item.channels and not item.playback]
    return min(matches, key=lambda episode: episode.start).episode_id


def write_checkpointed_part(editor):
    sources, minute = editor.sources, CHECKPOINT_MINUTE
    for hour in range(FLEET_START_HOUR, FLEET_CHECKPOINT_HOUR):
        ingest_messages(sources, generate_fleet_messages(hour))
    for earlier_minute in range(minute):
        ingest_messages(sources, generate_messages(earlier_minute))
    for channel, verdict in (("temp", "anomaly"), ("flow", "nominal")):
        episode_id = find_episode_id(editor, channel)
        apply_action(editor, "K7", actions.Mark, minute, episode_id=episode_id, verdict=verdict)
    interval = {"start": get_timestamp(minute), "until": get_timestamp(minute) + DAY}
    for shelf_id, scope in (
        ("episode", {"episode_id": find_episode_id(editor, "heater")}),
        ("window", {"channels": ("z_*",)}),
    ):
        apply_action(editor, "K7", actions.Shelve, minute, shelf_id=shelf_id, **interval, **scope)
    episode_id = find_episode_id(editor, "volts")
    apply_action(editor, "K7", actions.Acknowledge, minute, episode_id=episode_id)
    advisory_id = sources["F1"].source.list_advisories()[0].advisory_id
    apply_action(editor, "F1", actions.AcknowledgeAdvisory, minute, advisory_id=advisory_id)
    sources.execute_command(PinModel("K7", sources["K7"].source.get_status().model))
    conditions = ConditionLog(editor.store.database)
    conditions.add_condition(Condition("K6", "warming_up", "temp"), get_timestamp(minute))
    conditions.set_last_seen(LastSeen(get_timestamp(minute), is_orderly_stop=False))
    conditions.date_new_messages(get_timestamp(minute))


def write_journalled_part(editor):
    sources = editor.sources
    editor.store.outbox.advance_cursor(MQTT_RECEIVER, editor.store.outbox.last_sequence_number - 3)
    editor.store.outbox.save_cursors()
    for hour in range(FLEET_CHECKPOINT_HOUR, END_MINUTE // 60):
        ingest_messages(sources, generate_fleet_messages(hour))
    for minute in range(CHECKPOINT_MINUTE, END_MINUTE):
        ingest_messages(sources, generate_messages(minute))
    episode_id = find_episode_id(editor, "beacon")
    apply_action(editor, "K7", actions.Acknowledge, END_MINUTE, episode_id=episode_id)
    advisory_id = sources["F2"].source.list_advisories()[0].advisory_id
    apply_action(editor, "F2", actions.AcceptAdvisory, END_MINUTE, advisory_id=advisory_id)
    sources.execute_command(StopWaiting("K5"))
    sources.execute_command(PinModel("F3", sources["F3"].source.get_status().model))
    sources.pauses_new_sources = True
    ingest_messages(sources, [make_json_message("K3", END_MINUTE, {"temp": 10})])
    sources.resume_scoring("K3")
    sources.pauses_new_sources = False
    sources.execute_command(PauseScoring("K4"))
    sources.advance_wall_clock(get_timestamp(END_MINUTE))


def write_fixture(directory):
    (directory / "midwatch.yaml").write_text(yaml.safe_dump(SETTINGS))
    shutil.copy(DEMO_DATABASE, directory)
    with open_fixture(directory) as editor:
        write_checkpointed_part(editor)
        editor.store.database.commit()
    with open_fixture(directory) as editor:  # Opening writes the checkpoints.
        write_journalled_part(editor)
        editor.store.event_log.flush_and_prune()
        editor.store.database.commit()
        expected = describe_state(editor.store, editor.sources)
    minutes = range(END_MINUTE, CONTINUATION_END_MINUTE)
    messages = [message for minute in minutes for message in generate_messages(minute)]
    with TemporaryDirectory() as copy:
        shutil.copytree(directory, copy, dirs_exist_ok=True)
        with open_fixture(Path(copy)) as editor:
            results, traces = continue_state(editor.store, editor.sources, messages)
    scores = {trace.detector: trace.score.tolist() for trace in traces}
    (directory / "continuation.json").write_bytes(msgspec.json.encode(messages))
    (directory / "expected.json").write_text(json.dumps(expected | results | {"scores": scores}))


def main():
    base_path = FIXTURE_DIRECTORY / f"format-{FORMAT_VERSION}-complete"
    if (path := base_path.with_suffix(".tar.xz")).exists():
        sys.exit(f"{path} already exists")
    with TemporaryDirectory() as directory:
        write_fixture(Path(directory))
        shutil.make_archive(base_path, "xztar", directory)


if __name__ == "__main__":
    main()
