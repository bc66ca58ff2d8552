"""The directories in which Numba caches compiled code.

Compiled code embeds the functions and constants that it imports, but Numba checks only the file
that defines it. Each module's directory is therefore named by a digest of all that it imports.
"""

import atexit
import hashlib
import os
import re
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[2]
# For each module. More than one, so that installations and branches can share a cache.
MAX_CACHED_VERSIONS = 4
_IMPORT_PATTERN = re.compile(rb"^ *(?:lazy )?(?:from|import) (midwatch[\w.]+)", re.MULTILINE)


@cache
def prepare_cache_directory(module_name: str) -> Path:
    """Create the directory for the present source of `module_name`, and delete the oldest."""
    digest = hashlib.sha256()
    for path in sorted(find_dependencies(module_name)):
        digest.update(_read_source(path))
    directory = _find_cache_root() / module_name / digest.hexdigest()[:20]
    if not directory.exists():
        directory.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # Another process is deleting them too.
            versions = sorted(directory.parent.iterdir(), key=lambda path: path.stat().st_mtime)
            for version in versions[:-MAX_CACHED_VERSIONS]:
                shutil.rmtree(version, ignore_errors=True)
    return directory


def find_dependencies(module_name: str) -> set[Path]:
    """Return the files of `module_name` and of what it imports from Midwatch, at any depth."""
    paths: set[Path] = set()
    pending_paths = set(_list_module_files(module_name))
    while pending_paths:
        paths.add(path := pending_paths.pop())
        pending_paths |= _list_imported_files(path) - paths
    return paths


@cache
def _list_imported_files(path: Path) -> set[Path]:
    names = _IMPORT_PATTERN.findall(_read_source(path))
    return {imported for name in names for imported in _list_module_files(name.decode())}


@cache
def _list_module_files(module_name: str) -> list[Path]:
    """A package stands for all its modules, since `from package import name` may name any."""
    path = PACKAGE_DIRECTORY.joinpath(*module_name.split(".")[1:])
    return list(path.glob("*.py")) if path.is_dir() else [path.with_suffix(".py")]


@cache
def _read_source(path: Path) -> bytes:
    return path.read_bytes()


@cache
def _find_cache_root() -> Path:
    """Return the first writable location. If there is none, each command compiles again."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    for candidate in (
        os.environ.get("NUMBA_CACHE_DIR"),
        PACKAGE_DIRECTORY / "detectors" / "__pycache__" / "numba",
        Path(user_cache, "midwatch"),
    ):
        if candidate and _is_writable(root := Path(candidate).absolute()):
            return root
    # The variable passes it to child processes.
    os.environ["NUMBA_CACHE_DIR"] = directory = tempfile.mkdtemp(prefix="midwatch-numba-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def _is_writable(directory: Path) -> bool:
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return directory.is_dir() and os.access(directory, os.W_OK)
