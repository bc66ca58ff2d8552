"""Disk, worker and stored-state faults: alarms continue, status reports them, and it recovers."""

import resource

import pandas as pd
import psutil
import pytest

from support.harness import MIDWATCH_COMMAND, DaemonHarness, wait_until
from support.synthetic_telemetry import (
    FAST_TRAINING_SETTINGS,
    LIMITED_CHANNELS,
    START_SECONDS,
    SyntheticTelemetry,
    index_by_message_id,
)

SWAPS_METRIC = "midwatch_model_swaps_total"


def test_a_full_disk_stops_acknowledgements_but_not_alarms(tmp_path):
    telemetry = SyntheticTelemetry(600)
    with DaemonHarness(
        tmp_path, channels=LIMITED_CHANNELS, history={"flush_every": "200ms"}
    ) as harness:

        def limit_file_size(size):
            limits = (size, resource.RLIM_INFINITY)
            resource.prlimit(harness.daemon.process.pid, resource.RLIMIT_FSIZE, limits)

        limit_file_size(0)
        harness.peer.publish_all(telemetry.generate_packets(0, 200))
        harness.wait_for_episodes(1)
        harness.daemon.wait_for_health(503, "cannot write the journal")
        assert harness.daemon.get_metric("midwatch_problems", kind="disk") >= 1
        limit_file_size(resource.RLIM_INFINITY)
        harness.daemon.wait_for_health(200)

        limit_file_size(0)
        harness.peer.publish_all(telemetry.generate_packets(200))
        harness.daemon.wait_for_metric("midwatch_samples_total", telemetry.values.size)
        harness.daemon.kill_process()
        harness.daemon.start()
        harness.daemon.wait_for_metric(
            "midwatch_telemetry_timestamp_seconds", telemetry.timestamps[-1]
        )
        harness.daemon.stop()
        assert index_by_message_id(harness.get_episodes()) == index_by_message_id(
            telemetry.replay_messages({"channels": LIMITED_CHANNELS})
        )
    assert telemetry.audit_history(harness.daemon.state_directory) == (0, 0)


def test_a_trainer_that_hangs_or_is_killed_is_replaced(tmp_path):
    telemetry = SyntheticTelemetry(300)
    with DaemonHarness(tmp_path, trainer={"timeout": "3s"}, **FAST_TRAINING_SETTINGS) as harness:
        daemon = psutil.Process(harness.daemon.process.pid)
        harness.peer.publish_all(telemetry.generate_packets(0, 230))
        (first_worker,) = wait_until(daemon.children, interval=0.002)
        first_worker.suspend()
        harness.peer.publish_all(telemetry.generate_packets(230))
        wait_until(
            lambda: sum(message["state"] == "opened" for message in harness.get_episodes()) == 2
        )
        harness.daemon.update_settings(trainer={})
        harness.daemon.reload_settings()
        (second_worker,) = wait_until(
            lambda: set(daemon.children()) - {first_worker}, interval=0.002
        )
        second_worker.suspend()
        harness.daemon.wait_for_health(200, "killed after trainer.timeout")
        second_worker.kill()
        harness.daemon.wait_for_metric(SWAPS_METRIC, 1)
        assert harness.daemon.get_metric("midwatch_retrainings_total", outcome="crashed") == 2
        assert harness.daemon.get("/healthz") == (200, "ok\n")
        (third_worker,) = daemon.children()
        assert third_worker.nice() > daemon.nice() or third_worker.nice() == 19
        harness.daemon.kill_process()
        wait_until(
            lambda: not third_worker.is_running() or third_worker.status() == psutil.STATUS_ZOMBIE
        )


def test_overload_applies_backpressure_and_is_reported(tmp_path):
    telemetry = SyntheticTelemetry(400)
    harness = DaemonHarness(tmp_path, **FAST_TRAINING_SETTINGS)
    harness.daemon.command[: len(MIDWATCH_COMMAND)] = [
        MIDWATCH_COMMAND[0],
        "-c",
        "import midwatch.daemon.service as s, midwatch.cli.main as m; "
        "s.MAX_BACKLOG_SAMPLES = 10; m.main()",
    ]
    with harness:
        harness.peer.publish_all(telemetry.generate_packets(0, 220))
        (trainer,) = wait_until(psutil.Process(harness.daemon.process.pid).children, interval=0.002)
        trainer.suspend()
        harness.daemon.wait_for_metric("midwatch_backlog_samples", 11)
        harness.peer.publish_all(telemetry.generate_packets(220))
        harness.daemon.wait_for_metric("midwatch_lag_seconds", 1)
        assert harness.daemon.get_metric("midwatch_messages_total") < 300
        trainer.resume()
        harness.daemon.wait_for_metric("midwatch_samples_total", telemetry.values.size)
        wait_until(lambda: harness.daemon.get_metric("midwatch_lag_seconds") == 0)


@pytest.fixture
def trained_harness(tmp_path):
    """A stopped daemon that has a model, and an open episode."""
    with DaemonHarness(tmp_path, **FAST_TRAINING_SETTINGS) as harness:
        harness.peer.publish_all(SyntheticTelemetry(271).generate_packets())
        harness.daemon.wait_for_metric(SWAPS_METRIC, 1)
        wait_until(
            lambda: sum(message["state"] == "opened" for message in harness.get_episodes()) == 2
        )
        assert harness.daemon.stop() == 0
        yield harness


def get_model_id(harness):
    return harness.daemon.call_api("status")["sources"][0]["model"]


def test_a_restart_keeps_the_model_and_a_corrupt_one_is_fitted_again(trained_harness):
    trained_harness.daemon.start()
    (status,) = trained_harness.daemon.call_api("status")["sources"]
    assert status["coverage"]["watched"] == 4
    assert status["model"]
    trained_harness.daemon.stop()
    (path,) = trained_harness.daemon.state_directory.glob("models/*/*.model")
    path.write_bytes(path.read_bytes()[:-9])
    trained_harness.daemon.start()
    assert "damaged" in trained_harness.daemon.read_output()
    trained_harness.peer.publish_all(SyntheticTelemetry(390).generate_packets(271))
    trained_harness.daemon.wait_for_metric(SWAPS_METRIC, 1)
    assert get_model_id(trained_harness)


def test_a_corrupt_checkpoint_or_database_leaves_history_and_the_model(trained_harness):
    database = trained_harness.daemon.state_directory / "midwatch.sqlite"
    open_id = trained_harness.get_episodes()[-1]["episode_id"]
    (snapshot_path,) = database.parent.glob("snapshots/*/*")
    snapshot_path.write_bytes(snapshot_path.read_bytes()[:99])
    trained_harness.daemon.start()
    trained_harness.daemon.wait_for_health(200, "checkpoint is unreadable")
    wait_until(lambda: trained_harness.get_episodes()[-1]["close_reason"] == "no_data")
    assert trained_harness.get_episodes()[-1]["episode_id"] == open_id
    trained_harness.peer.publish_all(SyntheticTelemetry(300).generate_packets(271, 280))
    trained_harness.daemon.wait_for_metric("midwatch_samples_total", 36)
    assert get_model_id(trained_harness)
    trained_harness.daemon.stop()

    database.write_bytes(b"no database" * 1000)
    trained_harness.daemon.start()
    trained_harness.daemon.wait_for_health(200, "the database was damaged")
    trained_harness.peer.publish_all(SyntheticTelemetry(300).generate_packets(280))
    trained_harness.send("K8", START_SECONDS, volts=19.0)
    wait_until(lambda: trained_harness.get_episodes()[-1]["source"] == "K8")
    assert get_model_id(trained_harness)
    trained_harness.daemon.stop()
    assert SyntheticTelemetry(300).audit_history(trained_harness.daemon.state_directory) == (0, 0)


def test_history_respects_retention_and_size_cap(tmp_path):
    telemetry, cap = SyntheticTelemetry(800, channel_count=100), 100_000
    history = {"flush_every": "50ms", "retention": "2h"}
    training = {"window": "1h", "first_after": "100d", "every": "100d"}
    with DaemonHarness(tmp_path, detector="limits", training=training, history=history) as harness:

        def publish_and_measure_history(start_index, end_index):
            for start in range(start_index, end_index, 50):
                harness.peer.publish_all(telemetry.generate_packets(start, start + 50))
                harness.daemon.wait_for_metric("midwatch_samples_total", (start + 50) * 100)
                wait_until(lambda: not harness.daemon.get_metric("midwatch_journal_bytes"))
            stored_times = pd.read_parquet(harness.daemon.state_directory / "history")["time"]
            assert stored_times.max().timestamp() == telemetry.timestamps[end_index - 1]
            return stored_times.max() - stored_times.min()

        assert pd.Timedelta("2h") <= publish_and_measure_history(0, 300) < pd.Timedelta("3h")
        assert harness.daemon.get_metric("midwatch_history_capped_bytes_total") == 0
        harness.daemon.update_settings(history={"flush_every": "50ms", "max_size": cap})
        harness.daemon.reload_settings()
        publish_and_measure_history(300, 800)
        assert harness.daemon.get_metric("midwatch_history_capped_bytes_total") > 0
        assert (
            sum(
                path.stat().st_size for path in harness.daemon.state_directory.glob("*/*/*.parquet")
            )
            <= cap
        )
