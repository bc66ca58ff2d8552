"""A parsed, validated and sorted archive, independent of its file layout."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from tempfile import gettempdir, mkstemp

from midwatch.backtest.archives import directories, esa, smap_msl
from midwatch.backtest.archives.diagnostics import Diagnostics, quote_text
from midwatch.backtest.archives.events import Labels, TimeRange
from midwatch.backtest.archives.external_sort import SourceIndex, SpoolWriter, read_sorted_blocks
from midwatch.backtest.archives.files import natural_sort_key, unpack_path
from midwatch.backtest.archives.layout import ArchiveMetadata, Layout
from midwatch.backtest.archives.name_normalization import find_similar_names
from midwatch.backtest.archives.options import ReadOptions
from midwatch.backtest.archives.states import convert_codes_to_categories
from midwatch.detectors.common.threads import prefetch_items
from midwatch.engine.errors import InputError
from midwatch.engine.settings.channel_schema import ChannelSettings
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.telemetry.samples import Samples

# Tried in order: the first layout that matches a path reads it.
_LAYOUTS: tuple[Layout, ...] = (smap_msl, esa, directories)


@dataclass(frozen=True, eq=False)
class Archive:
    """A small, picklable handle. The samples are in a temporary file, deleted with this object."""

    path: Path
    options: ReadOptions
    notes: list[str]  # Assumptions made and data skipped, for display to the user.
    _metadata: ArchiveMetadata
    _indexes: dict[str, SourceIndex]
    _spool_path: Path

    @property
    def sources(self) -> list[str]:
        return sorted(self._indexes, key=natural_sort_key)

    @property
    def labels(self) -> Labels | None:
        return self._metadata.labels

    @property
    def subsystems(self) -> dict[str, str]:
        """The subsystem of each channel."""
        return self._metadata.subsystems

    def get_sample_count(self, source: str) -> int:
        return self._indexes[source].sample_count

    def get_time_range(self, source: str) -> TimeRange:
        """Return the earliest and latest timestamps of `source`."""
        return self._indexes[source].time_range

    def get_channels(self, source: str) -> list[str]:
        return list(self._indexes[source].names)

    def get_test_start(self, source: str) -> int | None:
        """Return the start of the publisher's test split, or None if there is none."""
        return self._metadata.test_starts.get(source)

    def read_blocks(self, source: str) -> Iterator[Samples]:
        """Yield the samples of `source` in arrival order, in blocks of bounded size."""
        # A worker on another host cannot access the spool file, so it reads the archive again.
        local = (
            self
            if self._spool_path.exists()
            else _reopen_archive(self.path, self.options, self._spool_path)
        )
        index = local._indexes.get(source)
        if index is None or index.sample_count != self.get_sample_count(source):
            raise InputError(f"{self.path} differs between this worker and the coordinating host")
        enumerations = self._metadata.enumerations.get(source)
        with local._spool_path.open("rb") as file:
            for block in read_sorted_blocks(file, index):
                yield convert_codes_to_categories(block, enumerations) if enumerations else block

    def apply_channel_settings[SettingsT: EngineSettings](self, base: SettingsT) -> SettingsT:
        """Return `base` plus the layout's channel kinds and roles. Keys set in `base` win."""
        channels = dict(base.channels)
        for name, layout_settings in self._metadata.channels.items():
            entries = (layout_settings, base.get_channel_settings(name))
            keys = {key: getattr(entry, key) for entry in entries for key in entry.model_fields_set}
            channels[name] = ChannelSettings.model_construct(**keys)
        return base.model_copy(update={"channels": channels})


def open_archive(
    path: Path | str,
    options: ReadOptions = ReadOptions(),  # noqa: B008 - It is frozen.
    on_progress: Callable[[int], None] = lambda sample_count: None,
) -> Archive:
    """Read and sort the entire archive, so that input errors are raised before any other work."""
    descriptor, spool_name = mkstemp(prefix="midwatch-", suffix=".spool")
    spool_path = Path(spool_name)
    diagnostics, metadata = Diagnostics(options.skip_bad_rows), ArchiveMetadata()
    try:
        with os.fdopen(descriptor, "wb") as stream, unpack_path(Path(path)) as file:
            writer = SpoolWriter(stream)
            layout = next(layout for layout in _LAYOUTS if layout.matches_layout(file))
            blocks = prefetch_items(layout.read_samples(file, options, diagnostics, metadata))
            with closing(blocks):  # The reader must stop before its files are deleted.
                for source, samples in blocks:
                    writer.add(source, samples)
                    on_progress(writer.sample_count)
            writer.flush()
        _validate_contents(str(path), writer.indexes, options, diagnostics)
    except BaseException as error:
        spool_path.unlink()
        if isinstance(error, OSError):
            raise InputError(
                f"cannot sort {path} in {gettempdir()}: {error}. Set TMPDIR to another directory"
            ) from None
        raise
    archive = Archive(
        Path(path).absolute(),
        options,
        diagnostics.format_lines(),
        metadata,
        writer.indexes,
        spool_path,
    )
    weakref.finalize(archive, spool_path.unlink, missing_ok=True)
    return archive


@lru_cache(maxsize=1)
def _reopen_archive(path: Path, options: ReadOptions, original_spool: Path) -> Archive:
    """Open the archive again. `original_spool` is only a cache key, unique to each opening."""
    return open_archive(path, options)


def _validate_contents(
    location: str, indexes: dict[str, SourceIndex], options: ReadOptions, diagnostics: Diagnostics
) -> None:
    """Raise InputError if nothing was read or a selection matched nothing; note similar names."""
    channels = {name for index in indexes.values() for name in index.names}
    for pattern in options.source:
        if not any(map(ReadOptions(source=(pattern,)).includes_source, indexes)):
            qualifier = " with those channels" if options.channel else ""
            raise InputError(f"{location} has no source {quote_text(pattern)}{qualifier}")
    for pattern in options.channel:
        if not any(map(ReadOptions(channel=(pattern,)).includes_channel, channels)):
            raise InputError(f"{location} has no samples of a channel {quote_text(pattern)}")
    if not indexes:
        raise InputError(
            "; ".join([f"{location} contains no samples", *diagnostics.format_lines()])
        )
    groups = [("sources", list(indexes))]
    groups += [("channels", list(index.names)) for index in indexes.values()]
    for kind, names in groups:
        for first, second in find_similar_names(names):
            diagnostics.add_note(
                "similar_names",
                f"{quote_text(first)} and {quote_text(second)} are read as two {kind}",
            )
