from unittest.mock import Mock

import pytest

from midwatch.backtest import disk_spill
from support.labelled_archive import run_command, run_replay, write_labelled_archive


def test_replay_writes_final_state_of_each_episode(archive_arguments):
    episodes = run_replay(archive_arguments[0], "--detector", "limits")
    assert [
        (episode["source"], episode["detected_at"], episode["channel"]) for episode in episodes
    ] == [
        ("K7", "2030-01-05T00:00:00Z", "volts"),
        ("K7", "2030-01-08T00:00:00Z", "amps"),
        ("K7", "2030-01-15T00:00:00Z", "volts"),
        ("K7", "2030-01-18T00:00:00Z", "amps"),
        ("K8", "2030-01-07T00:00:00Z", "amps"),
        ("K8", "2030-01-12T00:00:00Z", "volts"),
        ("K8", "2030-01-17T00:00:00Z", "amps"),
    ]
    assert {(episode["state"], episode["end"][11:]) for episode in episodes} == {
        ("closed", "01:00:00Z")
    }


def test_episode_open_at_end_has_latest_end_time(tmp_path):
    archive, *_ = write_labelled_archive(tmp_path, [("K7", 4.875, "volts", 6, "anomaly")], days=5)
    [episode] = run_replay(archive, "--detector", "limits")
    assert episode["state"] != "closed"
    assert episode["end"] == "2030-01-05T22:00:00Z"


def test_detector_spec_sets_options(archive_arguments):
    assert len(run_replay(archive_arguments[0], "--detector", "Limits: margin=2")) == 5
    assert run_replay(archive_arguments[0], "--detector", "limits:threshold.scale=10") == []


def test_one_source_gives_the_same_output_with_helper_threads(tmp_path):
    archive, *_ = write_labelled_archive(tmp_path, [("K7", 4, "volts", 6, "anomaly")], days=5)
    config = tmp_path / "settings.yaml"
    config.write_text("auto_novelty: false\ndetectors: {lstm-autoencoder: {hidden: 4, epochs: 1}}")
    serial, threaded = (run_replay(archive, "--config", config, "--jobs", jobs) for jobs in (1, 3))
    assert serial == threaded != []


def test_output_is_independent_of_process_count(archive_arguments, tmp_path):
    for jobs in ("1", "2"):
        output = ["--episodes", tmp_path / jobs]
        run_command("replay", archive_arguments[0], "--detector", "limits", "--jobs", jobs, *output)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes() != b""


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("limit", "did you mean limits?"),
        ("limits:margn=1", "did you mean margin?"),
        ("limits:margin=0,5", "decimals with a point"),
        ("limits:margin=-1", "detectors.limits.margin"),
        ("limits:threshold=lowest", "threshold.method"),
    ],
)
def test_invalid_detector_spec_is_reported(archive_arguments, spec, message):
    assert (
        message
        in run_command("replay", archive_arguments[0], "--detector", spec, exit_code=1).output
    )


def test_invalid_output_path_is_rejected_before_replay(archive_arguments, tmp_path):
    original_bytes = archive_arguments[0].read_bytes()
    assert (
        "already an input"
        in run_command(
            "replay", archive_arguments[0], "--episodes", archive_arguments[0], exit_code=1
        ).output
    )
    assert archive_arguments[0].read_bytes() == original_bytes
    output = tmp_path / "absent" / "out.jsonl"
    assert (
        "no directory"
        in run_command("replay", archive_arguments[0], "--episodes", output, exit_code=1).output
    )


def test_spilled_history_gives_same_episodes(tmp_path, monkeypatch):
    archive, *_ = write_labelled_archive(tmp_path, [("K7", 100, "volts", 6, None)], days=120)
    in_memory = run_replay(archive, "--detector", "limits")
    temporary_file = Mock(wraps=disk_spill.TemporaryFile)
    monkeypatch.setattr("midwatch.backtest.replay.DiskSpill", lambda: disk_spill.DiskSpill(0))
    monkeypatch.setattr(disk_spill, "_FILE_BYTES", 200_000)
    monkeypatch.setattr(disk_spill, "TemporaryFile", temporary_file)
    assert run_replay(archive, "--detector", "limits") == in_memory != []
    assert temporary_file.call_count > 1
