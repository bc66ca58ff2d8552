"""Input files, optionally compressed, and the directories, zips and tars that contain them."""

import bz2
import csv
import gzip
import io
import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Buffer, Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import IO, NamedTuple, override

import pyarrow as pa

from midwatch.backtest.archives import limits
from midwatch.backtest.archives.diagnostics import quote_text
from midwatch.engine.errors import InputError

_DECOMPRESSORS: dict[str, Callable[[Path], io.BufferedIOBase]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
CONTAINER_SUFFIXES = (".zip", ".tar")
_DECOMPRESSION_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_READ_ERRORS = (OSError, csv.Error, pa.ArrowException, *_DECOMPRESSION_ERRORS)
_CONTAINER_ERRORS = (zipfile.BadZipFile, tarfile.TarError, NotImplementedError, UnicodeError)


@contextmanager
def translate_read_errors(location: str, *extra_errors: type[Exception]) -> Iterator[None]:
    """Convert I/O and format errors, and `extra_errors`, to an InputError that names `location`."""
    try:
        yield
    except (*_READ_ERRORS, *_CONTAINER_ERRORS, *extra_errors) as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        printable = "".join(
            character if character.isprintable() else " " for character in reason[:300]
        )
        raise InputError(f"cannot read {location}: {printable.strip()}") from None


def check_expansion(location: str, packed_size: int, unpacked_size: int) -> None:
    if unpacked_size > max(limits.MAX_UNPACKED_BYTES, limits.MAX_EXPANSION * packed_size):
        raise InputError(
            f"{location} unpacks to more than {limits.MAX_EXPANSION} times its size, which is the "
            "limit. If you trust it, store it uncompressed"
        )


@dataclass(frozen=True)
class InputPath:
    """A file or a directory to read."""

    path: Path
    location: str  # The name for messages, since `path` may be a temporary copy.

    def __truediv__(self, name: str) -> InputPath:
        return InputPath(self.path / name, f"{self.location.rstrip('/')}/{name}")

    @property
    def compressed(self) -> bool:
        return self.path.suffix.lower() in _DECOMPRESSORS

    @property
    def suffix(self) -> str:
        """The suffix of the decompressed content: `.csv` for `a.CSV.gz`."""
        return self._content_name.suffix.lower()

    @property
    def stem(self) -> str:
        name = self.path.resolve().name if self.path.is_dir() else self._content_name.stem
        return name.encode(errors="surrogateescape").decode(errors="replace")

    @property
    def _content_name(self) -> Path:
        name = Path(re.sub(r"(?i)\.tgz$", ".tar.gz", self.path.name))
        return Path(name.stem) if self.compressed else name

    def open(self) -> IO[bytes]:
        if not self.compressed:
            return self.path.open("rb")
        stream = _DECOMPRESSORS[self.path.suffix.lower()](self.path)
        return io.BufferedReader(_SizeLimitedStream(stream, self), 2**16)

    @contextmanager
    def open_seekable(self) -> Iterator[Path]:
        """Yield the path of an uncompressed, seekable file with this content."""
        if not self.compressed:
            yield self.path
            return
        with NamedTemporaryFile(prefix="midwatch-", suffix=self.suffix) as copy:
            with translate_read_errors(self.location), self.open() as stream:
                shutil.copyfileobj(stream, copy)
                copy.flush()
            yield Path(copy.name)

    def list_files(self) -> list[InputPath]:
        """List the non-hidden files recursively, in natural order (`part2` before `part10`).

        A link to a directory is followed, unless that would list some file twice.
        """
        names, listed_roots = [], [self.path.resolve()]

        def should_descend(directory: Path) -> bool:
            if _is_hidden(directory.name) or not directory.is_symlink():
                return not _is_hidden(directory.name)
            target = directory.resolve()
            if any(target.is_relative_to(r) or r.is_relative_to(target) for r in listed_roots):
                return False
            listed_roots.append(target)
            return True

        def raise_error(error: OSError) -> None:
            raise InputError(f"cannot read {error.filename}: {error.strerror}")

        for parent, directories, files in self.path.walk(True, raise_error, follow_symlinks=True):
            directories[:] = [name for name in sorted(directories) if should_descend(parent / name)]
            for path in (parent / name for name in files if not _is_hidden(name)):
                if path.is_file():
                    names.append(path.relative_to(self.path).as_posix())
                    _check_file_count(self, len(names))
        return [self / name for name in sorted(names, key=natural_sort_key)]


def natural_sort_key(name: str) -> list[str]:
    return [part.zfill(24) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX", "_temporary", "lost+found"))


def _check_file_count(directory: InputPath, count: int) -> None:
    if count > limits.MAX_FILES:
        raise InputError(
            f"{directory.location} contains more than {limits.MAX_FILES:,} files, the limit"
        )


class _SizeLimitedStream(io.RawIOBase):
    """Wraps a decompressing stream and enforces the expansion limit."""

    def __init__(self, stream: io.BufferedIOBase, file: InputPath) -> None:
        self._stream, self._location = stream, file.location
        self._packed_size, self._unpacked_size = file.path.stat().st_size, 0

    @override
    def readable(self) -> bool:
        return True

    @override
    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer)
        content = self._stream.read(len(view))
        self._unpacked_size += len(content)
        check_expansion(self._location, self._packed_size, self._unpacked_size)
        view[: len(content)] = content
        return len(content)

    @override
    def close(self) -> None:
        self._stream.close()
        super().close()


class _Member(NamedTuple):
    name: str
    size: int
    stream: IO[bytes]


@contextmanager
def unpack_path(path: Path, location: str | None = None) -> Iterator[InputPath]:
    """Yield `path`, or a temporary directory with its content if it is a zip or a tar."""
    file = InputPath(path, location or str(path))
    if not path.exists():
        raise InputError(f"there is no file or directory {path}")
    if not path.is_dir() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device; save its content to a file first")
    if path.is_dir() or file.suffix not in CONTAINER_SUFFIXES:
        yield file
        return
    with TemporaryDirectory(prefix="midwatch-") as temporary_directory:
        directory = InputPath(
            Path(temporary_directory, file.stem.lstrip(".") or "archive"), file.location
        )
        directory.path.mkdir()
        # An encrypted zip raises RuntimeError, and a name with a NUL character ValueError.
        with translate_read_errors(file.location, RuntimeError, ValueError):
            _extract_members(file, directory)
        children = [child for child in directory.path.iterdir() if not _is_hidden(child.name)]
        yield directory / children[0].name if len(children) == 1 else directory


def _extract_members(file: InputPath, directory: InputPath) -> None:
    packed_size, unpacked_size = file.path.stat().st_size, 0
    for count, (name, size, stream) in enumerate(_iterate_members(file), 1):
        unpacked_size += size
        check_expansion(file.location, packed_size, unpacked_size)
        _check_file_count(file, count)
        parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
        if ".." in parts:
            raise InputError(
                f"{file.location} contains {quote_text(name)}, which points outside it"
            )
        target = directory.path.joinpath(*parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as copy:
            shutil.copyfileobj(stream, copy)


def _iterate_members(file: InputPath) -> Iterator[_Member]:
    """Yield regular files only, so that links and devices are never created."""
    if file.suffix == ".zip":
        with file.open_seekable() as path, zipfile.ZipFile(path) as zip_file:
            for entry in zip_file.infolist():
                if not entry.is_dir():
                    with zip_file.open(entry) as stream:
                        yield _Member(entry.filename, entry.file_size, stream)
        return
    with file.open() as packed, tarfile.open(fileobj=packed, mode="r|", bufsize=2**16) as tar:
        for member in tar:
            if member.isfile() and (content := tar.extractfile(member)):
                yield _Member(member.name, member.size, content)
