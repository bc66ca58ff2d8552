"""Seeding, backup and restore, and moving a source."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import yaml
from click.testing import CliRunner

from midwatch.cli.main import main
from midwatch.daemon.payloads.messages import RawMessage
from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.sources.state_editor import open_state_editor
from midwatch.engine.times import DAY, SECOND, format_time
from support.harness import Daemon, DaemonHarness, wait_until
from support.synthetic_telemetry import (
    FAST_TRAINING_SETTINGS,
    SyntheticTelemetry,
    index_by_message_id,
)


def run_command(*arguments, status=0):
    result = CliRunner().invoke(
        main, [str(argument) for argument in arguments], catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result.output


def test_a_seeded_daemon_starts_trained_and_continues_like_a_replay(tmp_path):
    telemetry, harness = SyntheticTelemetry(700), DaemonHarness(tmp_path, **FAST_TRAINING_SETTINGS)
    telemetry.to_dataframe()[: 500 * 4].to_parquet(tmp_path / "archive.parquet")
    seed_arguments = ("seed", tmp_path / "archive.parquet", "--config", harness.daemon.config_path)
    assert "2,000 samples, trained on data up to" in run_command(*seed_arguments)
    assert "--replace" in run_command(*seed_arguments, status=1)
    run_command(*seed_arguments, "--replace")
    with harness:
        assert "in use by another" in run_command(*seed_arguments, "--replace", status=1)
        assert harness.daemon.call_api("status")["sources"][0]["model"]
        harness.peer.publish_all(telemetry.generate_packets(490))
        handover = format_time(int(telemetry.timestamps[500]) * SECOND)
        expected = index_by_message_id(
            message
            for message in telemetry.replay_messages(FAST_TRAINING_SETTINGS)
            if message["start"] >= handover
        )
        assert any(change["model"] for change in expected.values())
        wait_until(lambda: index_by_message_id(harness.get_episodes()) == expected)
        harness.daemon.wait_for_metric("midwatch_samples_total", 200 * 4)
        harness.daemon.stop()
    assert telemetry.audit_history(harness.daemon.state_directory) == (0, 0)


def test_events_left_out_of_a_seed_are_not_learned_as_normal(tmp_path):
    telemetry = SyntheticTelemetry(280)
    telemetry.values[40:60, 1] += 30
    telemetry.values[240:260, 1] += 30
    telemetry.to_dataframe().to_csv(tmp_path / "archive.csv", index=False)
    start, end = (format_time(int(telemetry.timestamps[row]) * SECOND) for row in (40, 60))
    (tmp_path / "events.csv").write_text(f"source,start,end\nK7,{start},{end}\n")

    def is_fault_detected(name, *options):
        (config := tmp_path / f"{name}.yaml").write_text(
            yaml.safe_dump(FAST_TRAINING_SETTINGS | {"state_dir": name, "detector": "limits"})
        )
        run_command("seed", tmp_path / "archive.csv", "--config", config, *options)
        with open_state_editor(tmp_path / name, None) as editor:
            return any(
                "sensor_1" in message.channels
                for message in editor.store.event_log.get_recent_episodes(9, None)
            )

    assert not is_fault_detected("included")
    assert is_fault_detected("excluded", "--leave-out", tmp_path / "events.csv")


def test_a_backup_of_a_running_daemon_restores_to_the_same_episodes(tmp_path):
    telemetry = SyntheticTelemetry(700)
    expected = index_by_message_id(telemetry.replay_messages(FAST_TRAINING_SETTINGS))
    with DaemonHarness(
        tmp_path, history={"flush_every": "50ms"}, **FAST_TRAINING_SETTINGS
    ) as harness:
        config = ("--config", harness.daemon.config_path)
        harness.peer.publish_all(telemetry.generate_packets(0, 280))
        harness.daemon.wait_for_metric("midwatch_model_swaps_total", 1)
        harness.peer.publish_all(telemetry.generate_packets(280, 500))
        run_command("state", "backup", tmp_path / "backup", *config)
        assert "already holds" in run_command(
            "state", "backup", tmp_path / "backup", *config, status=1
        )
        harness.daemon.wait_for_metric("midwatch_samples_total", 500 * 4)
        harness.daemon.stop()
        shutil.rmtree(harness.daemon.state_directory)
        run_command("state", "restore", tmp_path / "backup", *config)
        harness.daemon.start()
        harness.peer.publish_all(telemetry.generate_packets(280))
        harness.daemon.wait_for_metric(
            "midwatch_telemetry_timestamp_seconds", telemetry.timestamps[-1]
        )
        wait_until(lambda: index_by_message_id(harness.get_episodes()) == expected)
        harness.daemon.stop()
    assert telemetry.audit_history(harness.daemon.state_directory) == (0, 0)


def test_a_source_moves_between_two_instances_with_its_state(tmp_path):
    moved_telemetry, other_telemetry = SyntheticTelemetry(700), SyntheticTelemetry(130, source="K8")
    expected = index_by_message_id(
        moved_telemetry.replay_messages(FAST_TRAINING_SETTINGS)
        + other_telemetry.replay_messages(FAST_TRAINING_SETTINGS)
    )
    with DaemonHarness(
        tmp_path / "a", subscriptions=["telemetry/K7"], **FAST_TRAINING_SETTINGS
    ) as harness:
        first = harness.daemon
        second = Daemon(
            tmp_path / "b", harness.broker.port, mqtt={"client_id": "b"}, **FAST_TRAINING_SETTINGS
        )
        second.update_settings(subscriptions=["telemetry/K8"])
        harness.enter_context(second)
        harness.peer.publish_all(
            [*moved_telemetry.generate_packets(0, 275), *other_telemetry.generate_packets()]
        )
        first.wait_for_metric("midwatch_model_swaps_total", 1)
        second.wait_for_metric("midwatch_samples_total", other_telemetry.values.size)

        second.update_settings(subscriptions=["telemetry/K7", "telemetry/K8"])
        second.reload_settings()
        second.wait_for_metric("midwatch_connections_total", 2)
        second.stop()
        harness.peer.publish_all(
            moved_telemetry.generate_packets(275, 280)
        )  # Both daemons receive these.
        first.wait_for_metric("midwatch_samples_total", 280 * 4)
        first.kill_process()
        harness.peer.publish_all(moved_telemetry.generate_packets(280))  # Neither is running.
        run_command(
            "state",
            "import",
            first.state_directory,
            "K7",
            "--replace",
            "--config",
            second.config_path,
        )
        run_command("state", "forget", "K7", "--moved", "--config", first.config_path)
        second.start()
        second.wait_for_metric("midwatch_samples_total", 420 * 4)
        wait_until(lambda: index_by_message_id(harness.get_episodes()).keys() >= expected.keys())
        second.stop()
        assert moved_telemetry.audit_history(second.state_directory) == (0, 0)
        assert not list(first.state_directory.glob("*/K7*"))
        actual = {
            key: message
            for key, message in index_by_message_id(harness.get_episodes()).items()
            if key in expected
        }
        assert actual == expected == index_by_message_id(harness.get_episodes())


def test_state_from_a_newer_release_is_refused_and_unchanged(tmp_path):
    with closing(sqlite3.connect(tmp_path / "midwatch.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    before = (tmp_path / "midwatch.sqlite").read_bytes()
    (config := tmp_path / "midwatch.yaml").write_text("state_dir: .\n")
    assert "newer Midwatch" in run_command("state", "forget", "K7", "--config", config, status=1)
    assert Path(tmp_path, "midwatch.sqlite").read_bytes() == before


def test_offline_commands_do_not_apply_default_settings_to_other_state(tmp_path, monkeypatch):
    """The default retention of 400 days would delete the first of the two files."""
    document = {
        "detector": "limits",
        "training": {"first_after": "900d", "every": "900d"},
        "history": {"retention": "900d"},
        "channels": {"x": {"limits": {"high": 5}}},
    }
    settings = Settings.model_validate(document)
    with open_state_editor(tmp_path / "a", settings) as editor:
        editor.seed_source("K8", [], [])
    for day in (1, 500):
        with open_state_editor(tmp_path / "a", settings) as editor:
            payload = b'{"time": %d, "value": 9}' % (day * DAY // SECOND)
            message = RawMessage("telemetry/K7/x", payload, day * DAY)
            editor.sources.ingest_messages([message], day * DAY)
            editor.store.database.commit()

    def count_samples(name):
        with open_state_editor(tmp_path / name, settings) as editor:
            assert [episode.in_alarm for episode in editor.sources.get_active_episodes()] == [True]
            return sum(map(len, editor.sources["K7"].history.read(0, 501 * DAY)))

    assert count_samples("a") == 2
    (tmp_path / "b.yaml").write_text(yaml.safe_dump(document | {"state_dir": "b"}))
    run_command("state", "import", tmp_path / "a", "K7", "--config", tmp_path / "b.yaml")
    assert count_samples("b") == 2
    monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path / "a"))
    run_command("state", "forget", "K8")
    assert count_samples("a") == 2
