"""The state directory's layout, locks and ownership, and crash-safe file operations."""

import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from midwatch.engine.errors import InputError

DATABASE = "midwatch.sqlite"
# Each has one subdirectory per source.
DATA_DIRECTORIES = ("history", "scores", "models", "snapshots")
HISTORY, SCORES, MODELS, SNAPSHOTS = DATA_DIRECTORIES
_LOCK_FILE = "owner.lock"
# All that Midwatch creates in the directory. Anything else in it keeps its owner.
_ENTRY_PATTERNS = (
    *DATA_DIRECTORIES,
    *(f"{DATABASE}*", "damaged-*", "failed", "replaced-*", "address", "token", _LOCK_FILE),
    "certificate.pem",
)
# With DynamicUser, /var/lib/NAME is a symlink to private/NAME: see systemd.exec(5).
_SYSTEMD_PRIVATE_DIRECTORY = "private"


def to_file_name(name: str) -> str:
    """Map `name` to one path component. The digest makes it unique, even ignoring case."""
    readable = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:40] or "x"
    return f"{readable}-{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:16]}"


@contextmanager
def open_exclusively(root: Path) -> Iterator[None]:
    """Create `root` if it is absent, and lock it. On exit, its contents get its owner."""
    try:
        if is_systemd_link_missing(root):
            root.symlink_to(Path(_SYSTEMD_PRIVATE_DIRECTORY, root.name))
        root.resolve().mkdir(mode=0o750, parents=True, exist_ok=True)
        lock = (root / _LOCK_FILE).open("a+")
        _inherit_owner(root / _LOCK_FILE)
    except OSError as error:
        raise InputError(f"cannot use {root} as state_dir: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"the state directory {root} is in use by another Midwatch process; "
                "stop that one, or give each its own state_dir"
            ) from None
        try:
            yield
        finally:
            propagate_owner(root)


def is_systemd_link_missing(root: Path) -> bool:
    """Return True if `root` was the symlink of a `DynamicUser` unit, and has been moved away.

    systemd refuses to start the unit if a directory is created in the symlink's place.
    """
    target = root.parent / _SYSTEMD_PRIVATE_DIRECTORY / root.name
    return not root.exists(follow_symlinks=False) and (target / DATABASE).is_file()


def propagate_owner(root: Path) -> None:
    """Give Midwatch's files under `root` the owner of `root`, if that is not the current user."""
    if not root.is_dir() or (owner := root.stat()).st_uid == os.geteuid():
        return
    for entry in (entry for pattern in _ENTRY_PATTERNS for entry in root.glob(pattern)):
        _set_owner(entry, owner)
        # By descriptor, so that no symlink that the owner creates can redirect the change.
        with suppress(NotADirectoryError, FileNotFoundError, PermissionError):
            for _, directory_names, file_names, descriptor in os.fwalk(entry):
                for name in (*directory_names, *file_names):
                    _set_owner(name, owner, descriptor)


def _set_owner(path: Path | str, owner: os.stat_result, directory_fd: int | None = None) -> None:
    # An unprivileged user cannot give a file away, and shares it through the group instead.
    with suppress(PermissionError, FileNotFoundError):
        os.chown(path, owner.st_uid, owner.st_gid, dir_fd=directory_fd, follow_symlinks=False)


def _inherit_owner(path: Path) -> None:
    if (owner := path.parent.stat()).st_uid != os.geteuid():
        _set_owner(path, owner)


@contextmanager
def lock_data_files(root: Path, *, wait: bool) -> Iterator[None]:
    """Lock the set of data files: to add or remove one, or to list them for a backup.

    Raises BlockingIOError if the lock is taken and `wait` is False.
    """
    descriptor = os.open(root, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def create_durably(path: Path) -> Iterator[None]:
    """Wrap the creation of `path`: it is synced to disk on success, and deleted on failure.

    It gets its directory's owner at once, so that the state stays usable if the process is killed.
    """
    for directory in (path.parent.parent, path.parent):
        if not directory.is_dir():
            directory.mkdir(exist_ok=True)
            _inherit_owner(directory)
            sync_path(directory.parent)
    try:
        yield
        _inherit_owner(path)
        sync_path(path)
        sync_path(path.parent)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def rename_durably(old_path: Path, new_path: Path) -> None:
    old_path.replace(new_path)
    sync_path(new_path.parent)
