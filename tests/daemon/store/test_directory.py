"""Commands on a state directory as systemd creates it for a unit with `DynamicUser`."""

import os
import shutil
from pathlib import Path

import pytest
import yaml

from midwatch.daemon.sources.state_editor import open_state_editor
from midwatch.daemon.store.store import Store
from support.console_harness import run_command
from support.synthetic_telemetry import FAST_TRAINING_SETTINGS, SyntheticTelemetry

SERVICE_OWNER = (61234, 61235)
FORMAT_1_STATE = Path(__file__).with_name("fixtures") / "format-1-basic.tar.xz"
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")


@pytest.fixture
def state_link(tmp_path, monkeypatch):
    """The symlink to an empty state. The working directory has `backup`, with the source K7."""
    monkeypatch.chdir(tmp_path)
    Path("private/midwatch").mkdir(parents=True)
    Path("midwatch").symlink_to("private/midwatch")
    Path("settings.yaml").write_text(
        yaml.safe_dump(FAST_TRAINING_SETTINGS | {"state_dir": "midwatch"})
    )
    shutil.unpack_archive(FORMAT_1_STATE, "backup")
    return tmp_path / "midwatch"


def run_configured(*arguments, exit_code=0):
    result = run_command(*arguments, "--config", "settings.yaml")
    assert result.exit_code == exit_code, result.output
    return result.output


def seed_source(name):
    SyntheticTelemetry(230, source=name).to_dataframe().to_parquet("archive.parquet")
    run_configured("seed", "archive.parquet")


def get_owner(path):
    return path.lstat().st_uid, path.lstat().st_gid


def list_foreign_files(root):
    return [path.name for path in root.rglob("*") if get_owner(path) != SERVICE_OWNER]


def list_sources(root):
    with open_state_editor(root, None) as editor:
        return [managed.name for managed in editor.sources.values()]


@requires_root
def test_every_command_gives_its_files_the_owner_of_the_directory(state_link):
    os.chown(state_link, *SERVICE_OWNER)
    seed_source("K8")
    assert list(state_link.glob("history/K8*/*.parquet"))
    assert list_foreign_files(state_link) == []
    for command in ("import backup K7", "backup new", "forget K8", "restore backup --replace"):
        run_configured("state", *command.split())
        assert list_foreign_files(state_link) == [], command
    run_configured("state", "import", "backup", "absent", exit_code=1)
    assert list_foreign_files(state_link) == []


@requires_root
def test_files_have_their_owner_before_the_command_ends(state_link):
    os.chown(state_link, *SERVICE_OWNER)
    with Store(state_link) as store:
        store.open_model_store("K7").save("model", b"")
        assert list_foreign_files(state_link) == []


@requires_root
def test_unrelated_files_and_the_targets_of_symlinks_keep_their_owner(state_link):
    os.chown(state_link, *SERVICE_OWNER)
    (state_link / "notes.txt").touch()
    (state_link / "history").mkdir()
    for name in ("failed", "history/link"):
        (state_link / name).symlink_to(Path("backup").absolute())
    with Store(state_link):
        assert list_foreign_files(state_link) == ["notes.txt"]
    assert SERVICE_OWNER not in map(get_owner, [Path("backup"), *Path("backup").rglob("*")])


@pytest.mark.parametrize("moved_path", [None, "midwatch", "private/midwatch"])
def test_a_restore_keeps_the_symlink_and_the_previous_state(state_link, moved_path):
    seed_source("K8")
    if moved_path:
        Path(moved_path).rename("moved")
        output = run_configured("state", "restore", "backup")
    else:
        assert "--replace" in run_configured("state", "restore", "backup", exit_code=1)
        output = run_configured("state", "restore", "backup", "--replace")
    assert state_link.readlink() == Path("private/midwatch")
    assert list_sources(state_link) == ["K7"]
    if moved_path == "private/midwatch":
        assert list_sources(Path("moved")) == ["K8"]
    else:
        (replaced_directory,) = state_link.glob("replaced-*")
        assert replaced_directory.name in output
        assert list_sources(replaced_directory) == ["K8"]


def test_a_failed_restore_leaves_the_state_unchanged(state_link):
    seed_source("K8")
    names = sorted(state_link.rglob("*"))
    Path("backup/midwatch.sqlite").write_text("not a database")
    assert "cannot copy" in run_configured("state", "restore", "backup", "--replace", exit_code=1)
    assert sorted(state_link.rglob("*")) == names
    assert list_sources(state_link) == ["K8"]
