"""Makes a consistent copy of a state directory, even while a daemon writes, and restores it."""

import shutil
import sqlite3
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import NamedTuple

from midwatch.daemon.store import directory, snapshots
from midwatch.engine.errors import InputError

# SQLite would apply a leftover write-ahead log to whichever database is put beside it.
_STATE_ENTRIES = (
    *(directory.DATABASE + suffix for suffix in ("", "-wal", "-shm")),
    *directory.DATA_DIRECTORIES,
)


class _FileSignature(NamedTuple):
    size_bytes: int
    modified_seconds: int


def copy_state(origin: Path, target: Path, only_source: str | None = None) -> None:
    """Make `target` a state directory. If `only_source` is set, copy no other source's files."""
    database_path = _find_database(origin)
    with directory.open_exclusively(target):
        if existing_names := _list_state_entries(target):
            raise InputError(
                f"{target} already holds {existing_names[0]}; give a new or empty directory"
            )
        # Files are immutable, so most are copied before the lock blocks the daemon's checkpoints.
        _mirror_files(origin, target, only_source)
        temporary_path = target / f".{directory.DATABASE}"
        with directory.lock_data_files(origin, wait=True):
            with directory.create_durably(temporary_path):
                _copy_database(database_path, temporary_path)
            _mirror_files(origin, target, only_source)
        directory.rename_durably(temporary_path, target / directory.DATABASE)


def restore_state(backup: Path, root: Path, replace: bool) -> Path | None:
    """Copy `backup` into `root`. Return the directory that now has the old state, if there was any.

    `root` itself stays, since it may be a mount point or the target of systemd's symlink.
    """
    _find_database(backup)
    # Whoever moved the symlink away meant to move the state.
    replace = replace or directory.is_systemd_link_missing(root)
    with directory.open_exclusively(root):
        if (old_names := _list_state_entries(root)) and not replace:
            raise InputError(
                f"{root} already holds {old_names[0]}; --replace moves that state aside"
            )
        # The old state is untouched until the copy is complete.
        with TemporaryDirectory(prefix=".restore-", dir=root) as staging_name:
            staging_directory, replaced_directory = Path(staging_name), None
            copy_state(backup, staging_directory)
            if old_names:
                prefix = f"replaced-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-"
                replaced_directory = root / Path(mkdtemp(prefix=prefix, dir=root)).name
                _move_state(root, replaced_directory)
            _move_state(staging_directory, root)
    return replaced_directory


def _find_database(root: Path) -> Path:
    if not (database_path := root / directory.DATABASE).is_file():
        raise InputError(f"{root} is not a state directory: it has no {directory.DATABASE}")
    return database_path


def _list_state_entries(root: Path) -> list[str]:
    return [name for name in _STATE_ENTRIES if (root / name).exists()]


def _move_state(origin: Path, target: Path) -> None:
    for name in reversed(_list_state_entries(origin)):
        directory.rename_durably(origin / name, target / name)


def _copy_database(origin: Path, target: Path) -> None:
    try:
        with (
            closing(sqlite3.connect(origin)) as origin_connection,
            closing(sqlite3.connect(target)) as target_connection,
        ):
            origin_connection.backup(target_connection)
    except sqlite3.Error as error:
        raise InputError(f"cannot copy {origin} to {target.parent}: {error}") from None


def _mirror_files(origin: Path, target: Path, only_source: str | None) -> None:
    origin_files, target_files = _list_files(origin, only_source), _list_files(target, only_source)
    for name in target_files.keys() - origin_files.keys():
        (target / name).unlink()
    for name, signature in origin_files.items():
        if target_files.get(name) != signature:
            with suppress(FileNotFoundError), directory.create_durably(target / name):
                shutil.copy2(origin / name, target / name)


def _list_files(root: Path, only_source: str | None) -> dict[Path, _FileSignature]:
    source_pattern = "*" if only_source is None else directory.to_file_name(only_source)
    signatures = {}
    for data_directory in directory.DATA_DIRECTORIES:
        for path in root.glob(f"{data_directory}/{source_pattern}/*"):
            with suppress(FileNotFoundError):
                if path.suffix in (".parquet", ".model", snapshots.SUFFIX):
                    file_stat = path.stat()
                    signatures[path.relative_to(root)] = _FileSignature(
                        file_stat.st_size, int(file_stat.st_mtime)
                    )
    return signatures
