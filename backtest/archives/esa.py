"""Reads one mission's directory of the ESA Anomalies Dataset (Kotowski et al., 2024)."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from midwatch.backtest.archives.diagnostics import Diagnostics, quote_text
from midwatch.backtest.archives.events import Event, Labels, TimeRange
from midwatch.backtest.archives.files import InputPath, translate_read_errors
from midwatch.backtest.archives.label_tables import read_events, read_records
from midwatch.backtest.archives.layout import COMMAND_SETTINGS, ArchiveMetadata, SourceBlock
from midwatch.backtest.archives.options import ReadOptions
from midwatch.backtest.archives.pickled_frames import read_series
from midwatch.backtest.archives.raw_table import cast_to_text
from midwatch.backtest.archives.timestamps import INVALID_TIME, TimestampReader
from midwatch.engine.errors import InputError
from midwatch.engine.settings.channel_schema import ChannelSettings
from midwatch.engine.storage.arrow import decode_names
from midwatch.engine.telemetry.samples import NO_CATEGORY, Samples
from midwatch.engine.times import DAY

_CHANNEL_HEADERS = {header: header for header in ("channel", "subsystem", "target", "categorical")}
_COMMAND_HEADERS = {"telecommand": "telecommand", "priority": "priority"}
_BLOCK_SAMPLES = 2**20
# A channel is a counter if it rises this often, and this many times for each reset.
_MIN_COUNTER_RISES = 20
_MIN_RISES_PER_RESET = 99


class _ChannelFile(NamedTuple):
    file: InputPath
    name: str
    settings: ChannelSettings


def matches_layout(root: InputPath) -> bool:
    has_esa_files = (
        any(root.path.glob("channels/*.zip")) or (root / "anomaly_types.csv").path.exists()
    )
    return has_esa_files and (root / "channels.csv").path.exists()


def read_samples(
    root: InputPath, options: ReadOptions, diagnostics: Diagnostics, metadata: ArchiveMetadata
) -> Iterator[SourceBlock]:
    source = options.name or root.stem
    if not options.includes_source(source):
        return
    if not (root / "channels").path.is_dir():
        raise InputError(
            f"{root.location} has ESA's tables, but no channels/ directory with the values"
        )
    time_ranges = []
    for file, name, settings in _list_channel_files(root, options, diagnostics, metadata):
        if not options.includes_channel(name):
            continue
        if not file.path.exists() or "/" in name:
            diagnostics.add_note("absent", f"{quote_text(name)} is listed, but has no file")
            continue
        samples = _read_channel(file, name, diagnostics)
        if settings.kind == "command":
            samples = samples[samples.value != 0]
        elif len(samples):
            time_ranges.append((int(samples.time.min()), int(samples.time.max())))
            if settings.kind is None and samples.category is None and _is_counter(samples):
                settings = settings.model_copy(update={"kind": "counter"})
        metadata.channels[name] = settings
        for offset in range(0, len(samples), _BLOCK_SAMPLES):
            yield SourceBlock(source, samples[offset : offset + _BLOCK_SAMPLES])
    if not time_ranges:
        return
    first, last = min(start for start, _ in time_ranges), max(end for _, end in time_ranges)
    metadata.test_starts[source] = _compute_test_start(first, last)
    if (root / "labels.csv").path.exists():
        events = read_labels(root / "labels.csv", options, diagnostics)
        metadata.labels = Labels(
            [replace(event, source=source) for event in _filter_events(events, options)],
            {source: TimeRange(metadata.test_starts[source], last)},
        )


def read_labels(file: InputPath, options: ReadOptions, diagnostics: Diagnostics) -> list[Event]:
    """Read the events in `file`, with categories from anomaly_types.csv if it exists."""
    path = file.path.with_name("anomaly_types.csv")
    if not path.exists():
        return read_events(file, options, diagnostics)
    headers = {"id": "id", "category": "category"}
    records = read_records(InputPath(path, str(path)), headers, options, diagnostics)
    return read_events(
        file, options, diagnostics, {record["id"]: record["category"] for record in records}
    )


def _filter_events(events: list[Event], options: ReadOptions) -> Iterator[Event]:
    for event in events:
        kept = [
            interval
            for interval in event.intervals
            if not interval.channel or options.includes_channel(interval.channel)
        ]
        if kept:
            yield replace(event, intervals=tuple(kept))


def _list_channel_files(
    root: InputPath, options: ReadOptions, diagnostics: Diagnostics, metadata: ArchiveMetadata
) -> Iterator[_ChannelFile]:
    for record in read_records(root / "channels.csv", _CHANNEL_HEADERS, options, diagnostics):
        name = record["channel"]
        settings = ChannelSettings(
            role="input" if record["target"].lower() == "no" else "monitored"
        )
        if record["categorical"].lower() == "yes":
            settings = settings.model_copy(update={"kind": "state"})
        if record["subsystem"]:
            metadata.subsystems[name] = record["subsystem"]
        yield _ChannelFile(root / "channels" / f"{name}.zip", name, settings)
    if not (root / "telecommands").path.is_dir():
        return
    records = read_records(root / "telecommands.csv", _COMMAND_HEADERS, options, diagnostics)
    # Hundreds of routine commands would outnumber the channels, so only the top priority is input.
    max_priority = max((record["priority"].zfill(9) for record in records), default="")
    routine = COMMAND_SETTINGS.model_copy(update={"role": "excluded"})
    for record in records:
        name = record["telecommand"]
        settings = COMMAND_SETTINGS if record["priority"].zfill(9) == max_priority else routine
        yield _ChannelFile(root / "telecommands" / f"{name}.zip", name, settings)


def _read_channel(file: InputPath, name: str, diagnostics: Diagnostics) -> Samples:
    series = read_series(file)
    with translate_read_errors(file.location, TypeError, ValueError):
        timestamps = pa.array(series.index)
        time = TimestampReader(file.location, "", ReadOptions(), diagnostics, list).read(timestamps)
        categories: list[str] = []
        if series.dtype.kind in "fiub":
            value, category = series.to_numpy(np.float64), None
            has_value = ~np.isnan(value)  # NaN is the only blank that a pandas frame has.
        else:
            categories, category = decode_names(
                cast_to_text(pa.chunked_array(pa.array(series)).combine_chunks())
            )
            value, has_value = np.full(len(time), np.nan), category != NO_CATEGORY
    if (time == INVALID_TIME).any():
        raise InputError(f"{file.location} has a time that is missing, or not from 1900 to 2150")
    channel, flags = np.zeros(len(time), np.int32), np.zeros(len(time), np.uint8)
    samples = Samples([name], channel, time, value, flags, categories, category)
    return samples if has_value.all() else samples[has_value]


def _is_counter(samples: Samples) -> bool:
    """Infer whether a channel is a counter, which ESA's tables do not record."""
    steps = np.diff(samples.value[: len(samples) // 2])  # The test half must not affect the result.
    rises, falls = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    return bool(rises >= _MIN_COUNTER_RISES and rises >= _MIN_RISES_PER_RESET * falls)


def _compute_test_start(first: int, last: int) -> int:
    """Return the midpoint, rounded to a month's start if the mission lasts a year or more."""
    middle = (first + last) // 2
    if last - first < 365 * DAY:
        return middle
    month = np.datetime64(middle + 15 * DAY, "ns").astype("datetime64[M]")
    return int(month.astype("datetime64[ns]").astype(np.int64))
