"""Compatibility of stored tuning studies.

The studies in format-1/ were written by `midwatch tune` of commit ac1f54c, from the archive in
`support.labelled_archive`, with format-1/settings.yaml and the options in `STUDY_OPTIONS`.
"""

import json
import shutil
from pathlib import Path

import optuna
import pytest

from support.labelled_archive import run_command

FIXTURE_DIRECTORY = Path(__file__).parent / "format-1"
STUDY_OPTIONS = {
    "limits": ("--detector", "limits", "--marks-every", "1d"),
    "all-detectors": ("--split", "15%", "--leave-out-events"),
}


@pytest.fixture
def study_path(tmp_path):
    return tmp_path / "tuned.study"


@pytest.fixture
def run_tune(archive_arguments, study_path, tmp_path):
    def run(*options, exit_code=0):
        inputs = (*archive_arguments, "-c", FIXTURE_DIRECTORY / "settings.yaml")
        outputs = ("-o", tmp_path / "tuned.yaml", "--json", tmp_path / "tuned.json")
        arguments = (*inputs, *outputs, "--study", study_path, *options)
        return run_command("tune", *arguments, exit_code=exit_code)

    return run


def load_study(path):
    return optuna.load_study(study_name="midwatch", storage=f"sqlite:///{path}")


@pytest.mark.parametrize(
    ("name", "stored_count", "max_trials"), [("limits", 2, 3), ("all-detectors", 1, 1)]
)
def test_format_1_study_resumes(run_tune, study_path, tmp_path, name, stored_count, max_trials):
    shutil.copy(FIXTURE_DIRECTORY / f"{name}.study", study_path)
    stored_trials = load_study(study_path).trials

    result = run_tune(*STUDY_OPTIONS[name], "--trials", max_trials)

    assert result.stderr.count("F0.5") == max_trials - stored_count
    summary = json.loads((tmp_path / "tuned.json").read_text())
    assert summary["trials"] == max_trials
    assert summary["changes"] == {"detector": "limits", "threshold": {"scale": 1.83}}
    study = load_study(study_path)
    assert study.trials[: len(stored_trials)] == stored_trials
    assert study.user_attrs["format_version"] == 1


def test_newer_study_format_is_rejected_and_not_modified(run_tune, study_path):
    shutil.copy(FIXTURE_DIRECTORY / "limits.study", study_path)
    load_study(study_path).set_user_attr("format_version", 2)
    original_bytes = study_path.read_bytes()

    result = run_tune(*STUDY_OPTIONS["limits"], exit_code=1)

    assert "has study format 2" in result.output
    assert study_path.read_bytes() == original_bytes
