"""SIGKILL neither loses nor duplicates samples and episodes."""

import signal
import sys
from pathlib import Path

import pytest

from support.harness import DaemonHarness, wait_until
from support.synthetic_telemetry import (
    FAST_TRAINING_SETTINGS,
    LIMITED_CHANNELS,
    START_SECONDS,
    SyntheticTelemetry,
    index_by_message_id,
)

# The function, whether the daemon is killed before or after it, and at which call.
CRASH_POINTS = [
    ("sources.manager:SourceManager.ingest_messages", "after", 1),  # Evaluated, not committed.
    ("mqtt.session:MqttSession.publish", "after", 3),  # Committed and published, not acknowledged.
    ("store.journal:Journal.save_checkpoint", "before", 1),  # History staged.
    ("store.journal:Journal.save_checkpoint", "after", 1),  # Checkpointed, history still hidden.
    ("store.models:ModelStore.save", "after", 1),  # Fitted, not delivered.
    ("training.scheduler:TrainingScheduler._finish_job", "after", 1),  # Activated, not committed.
    ("store.journal:Journal.truncate_to_baseline", "before", 2),
]
CRASH_INJECTOR = Path(__file__).parents[2] / "support" / "crash_injection.py"


def sort_by_kind(messages_by_id):
    """Limit checks continue while scoring waits for a model, so only each kind is ordered."""
    return sorted(messages_by_id.items(), key=lambda item: item[1]["channels"] == ["volts"])


def test_episodes_and_history_after_crashes_equal_a_replay(tmp_path):
    telemetry, packets_per_crash = SyntheticTelemetry(2400), 300
    expected = index_by_message_id(telemetry.replay_messages(FAST_TRAINING_SETTINGS))
    assert sum(change["model"] is not None for change in expected.values()) >= 4
    with DaemonHarness(
        tmp_path, history={"flush_every": "200ms"}, **FAST_TRAINING_SETTINGS
    ) as harness:
        daemon, normal_command = harness.daemon, harness.daemon.command
        daemon.kill_process()
        for index, (function, timing, call_number) in enumerate(CRASH_POINTS):
            harness.peer.publish_all(
                telemetry.generate_packets(
                    index * packets_per_crash, (index + 1) * packets_per_crash
                )
            )
            crash_arguments = [f"midwatch.daemon.{function}", timing, str(call_number)]
            daemon.command = [sys.executable, CRASH_INJECTOR, *crash_arguments, *normal_command[3:]]
            daemon.spawn_process()
            wait_until(lambda: daemon.process.poll() is not None, function)
            assert daemon.process.returncode == -signal.SIGKILL
        daemon.command = normal_command
        daemon.start()
        # Some packets are sent twice, as a publisher does when it misses an acknowledgement.
        harness.peer.publish_all(
            telemetry.generate_packets(len(CRASH_POINTS) * packets_per_crash - 50)
        )
        wait_until(
            lambda: index_by_message_id(harness.get_episodes()).keys() >= expected.keys(),
            "every episode",
        )
        daemon.wait_for_metric("midwatch_telemetry_timestamp_seconds", telemetry.timestamps[-1])
        assert daemon.stop() == 0
        assert sort_by_kind(index_by_message_id(harness.get_episodes())) == sort_by_kind(expected)
    assert telemetry.audit_history(daemon.state_directory) == (0, 0)


@pytest.mark.parametrize("stop_method", ["kill_process", "stop"])
def test_acknowledgement_and_shelving_survive(tmp_path, stop_method):
    with DaemonHarness(tmp_path, channels=LIMITED_CHANNELS) as harness:
        harness.send("K7", START_SECONDS, volts=19.0)
        episode_id = harness.wait_for_episodes(1)[0]["episode_id"]
        harness.daemon.call_api(f"episodes/{episode_id}/acknowledge", why="on it")
        harness.daemon.call_api(f"episodes/{episode_id}/shelve", duration="1h")
        getattr(harness.daemon, stop_method)()
        # The journal was written with the old settings, and must be replayed with them.
        harness.daemon.update_settings(subscriptions=["moved/#"])
        harness.daemon.start()
        harness.peer.publish("moved/K7/volts", {"time": START_SECONDS + 1, "value": 19})
        harness.daemon.wait_for_metric("midwatch_samples_total", 1)
        (active,) = harness.daemon.call_api("episodes")["active"]
        assert active["episode_id"] == episode_id
        assert (active["acknowledged"], active["shelved"]) == (True, True)
        assert len(harness.daemon.call_api("audit")["actions"]) == 2
        harness.daemon.stop()
        states = [
            change["state"] for change in index_by_message_id(harness.get_episodes()).values()
        ]
        assert states == ["opened", "updated", "updated"]
