"""Timestamp handling through a real broker. Tests share a daemon, one source each."""

import random

import pandas as pd
import pytest

from midwatch.engine.times import SECOND, format_time
from support.harness import DaemonHarness, wait_until
from support.synthetic_telemetry import LIMITED_CHANNELS, START_SECONDS

BY_MODE = {"mode_channel": "mode", "modes": {"SAFE": {"high": 1}, "SCIENCE": {"high": 6}}}
CHANNELS = LIMITED_CHANNELS | {
    "amps": {"limits": BY_MODE},
    "temp": {"limits": {"high": 60, "persistence": "10s"}},
}
HOUR, WEEK = 3600, 7 * 86400


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    settings = {"time": {"reset_after": "1s"}, "history": {"flush_every": "500ms"}}
    with DaemonHarness(
        tmp_path_factory.mktemp("downlinks"), channels=CHANNELS, **settings
    ) as harness:
        yield harness


def format_offset(seconds):
    return format_time((START_SECONDS + seconds) * SECOND)


def make_packet(source, seconds, values, **flags):
    return f"telemetry/{source}", {"time": START_SECONDS + seconds, "values": values, **flags}


def send_volts(harness, source, offsets, violations=()):
    harness.peer.publish_all(
        make_packet(source, t, {"volts": 19 if t in violations else 28}) for t in offsets
    )


def wait_for_opened(harness, source, count=1):
    def get_opened_messages():
        messages_by_id = {
            message["message_id"]: message
            for message in harness.get_episodes()
            if message["source"] == source
        }
        opened_messages = [
            message for message in messages_by_id.values() if message["state"] == "opened"
        ]
        return opened_messages if len(opened_messages) >= count else None

    return wait_until(get_opened_messages, f"{count} episodes of {source}")


def get_clock_offset(harness, source):
    return (
        harness.daemon.get_metric("midwatch_telemetry_timestamp_seconds", source=source)
        - START_SECONDS
    )


def get_outcome_count(harness, outcome):
    return harness.daemon.get_metric("midwatch_sample_outcomes_total", outcome=outcome)


def test_a_shuffled_dump_is_evaluated_in_its_own_mode_and_stored_across_a_crash(harness):
    live = [make_packet("dump", 5 * HOUR + t, {"mode": "SAFE", "amps": 0.5}) for t in range(20)]
    recorded = [
        make_packet("dump", t, {"mode": "SCIENCE", "amps": 7 if t == 12 else 4}, playback=True)
        for t in range(20)
    ]
    random.Random(0).shuffle(recorded)
    mixed = [message for pair in zip(live, recorded, strict=True) for message in pair]
    harness.peer.publish_all(mixed)
    harness.daemon.wait_for_metric("midwatch_source_samples_total", 80, source="dump")
    harness.daemon.kill_process()
    harness.daemon.start()
    wait_for_opened(harness, "dump")
    harness.peer.publish_all(
        [*recorded, make_packet("dump", 5 * HOUR + 20, {"mode": "SAFE", "amps": 4})]
    )
    actual = [
        (message["playback"], message["detected_at"])
        for message in wait_for_opened(harness, "dump", 2)
    ]
    assert actual == [(True, format_offset(12)), (False, format_offset(5 * HOUR + 20))]

    def count_stored_playback_flags():
        files = list(harness.daemon.state_directory.glob("history/dump-*/0*.parquet"))
        return files and pd.concat(map(pd.read_parquet, files))["playback"].value_counts().to_dict()

    wait_until(lambda: count_stored_playback_flags() == {True: 40, False: 42}, "the history")


def test_a_late_sample_and_a_stray_timestamp_move_no_clock(harness):
    stray_count = get_outcome_count(harness, "stray")
    send_volts(harness, "other", [100])
    send_volts(harness, "stray", [100, 900_000, *range(101, 111), 97], violations=[97])
    assert wait_for_opened(harness, "stray")[0]["detected_at"] == format_offset(97)
    assert (get_clock_offset(harness, "stray"), get_clock_offset(harness, "other")) == (110, 100)
    assert get_outcome_count(harness, "stray") == stray_count + 1


def test_a_gap_of_weeks_is_followed_and_is_no_anomaly(harness):
    send_volts(
        harness, "gap", [*range(10), *range(3 * WEEK, 3 * WEEK + 10)], violations=[3 * WEEK + 9]
    )
    assert [message["detected_at"] for message in wait_for_opened(harness, "gap")] == [
        format_offset(3 * WEEK + 9)
    ]
    assert get_clock_offset(harness, "gap") == 3 * WEEK + 9


def test_a_clock_reset_is_followed(harness):
    send_volts(harness, "reset", range(WEEK, WEEK + 10))
    harness.daemon.wait_for_metric("midwatch_source_samples_total", 10, source="reset")
    offsets = iter(range(HOUR))
    wait_until(
        lambda: (
            send_volts(harness, "reset", [next(offsets)])
            or get_clock_offset(harness, "reset") < HOUR
        )
    )
    send_volts(harness, "reset", [last := next(offsets)], violations=[last])
    assert [message["playback"] for message in wait_for_opened(harness, "reset")] == [False]


def test_second_60_of_a_minute_alarms_at_its_own_time(harness):
    harness.peer.publish("telemetry/leap/volts", {"time": "2016-12-31T23:59:60.5Z", "value": 19})
    assert wait_for_opened(harness, "leap")[0]["detected_at"].startswith(
        "2016-12-31T23:59:59.999999"
    )


def test_flagged_samples_text_values_and_short_violations_do_not_alarm(harness):
    kinds = ("invalid", "stale", "word_for_number")
    before = [get_outcome_count(harness, kind) for kind in kinds]
    harness.peer.publish_all(
        [
            make_packet("flags", 0, {"volts": 28}),
            make_packet("flags", 1, {"volts": 19}, valid=False),
            make_packet("flags", 2, {"volts": 19}, stale=True),
            make_packet("flags", 3, {"volts": "ERR"}),
            *(make_packet("flags", t, {"temp": 20 if t == 9 else 95}) for t in range(4, 21)),
        ]
    )
    (episode,) = wait_for_opened(harness, "flags")
    # Persistence of 10 s: 5 s in violation, less 1 s inside the limit, plus 6 s.
    assert (episode["channel"], episode["start"], episode["detected_at"]) == (
        "temp",
        format_offset(4),
        format_offset(16),
    )
    assert [get_outcome_count(harness, kind) - 1 for kind in kinds] == before
