"""Reads the published layout of NASA's SMAP and MSL telemetry (Hundman et al., 2018).

`train/` and `test/` contain one array per series, with one row per step: the value, then one flag
per command. Each series becomes a source. The files have no timestamps, so steps are assigned times
one minute apart, training data first.
"""

import json
import warnings
from collections.abc import Iterator

import numpy as np

from midwatch.backtest.archives.diagnostics import Diagnostics, quote_text
from midwatch.backtest.archives.events import Event, LabelInterval, Labels, TimeRange
from midwatch.backtest.archives.files import InputPath, translate_read_errors
from midwatch.backtest.archives.label_tables import Record, read_records
from midwatch.backtest.archives.layout import COMMAND_SETTINGS, ArchiveMetadata, SourceBlock
from midwatch.backtest.archives.options import ReadOptions
from midwatch.engine.errors import InputError
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import MINUTE, SECOND

LABELS_FILE = "labeled_anomalies.csv"
START = 1_577_836_800 * SECOND  # 2020-01-01T00:00:00Z
STEP = MINUTE
_HEADERS = {"series": "chanid", "sequences": "anomalysequences"}
_CHANNEL = "value"


def matches_layout(root: InputPath) -> bool:
    return _find_array_directory(root) is not None


def _find_array_directory(root: InputPath) -> InputPath | None:
    for directory in (root, root / "data", root / "data" / "data"):
        if all(any((directory.path / part).glob("*.npy")) for part in ("train", "test")):
            return directory
    return None


def read_samples(
    root: InputPath, options: ReadOptions, diagnostics: Diagnostics, metadata: ArchiveMetadata
) -> Iterator[SourceBlock]:
    directory = _find_array_directory(root) or root
    series = [path.stem for path in sorted((directory.path / "test").glob("[!.]*.npy"))]
    labels_directory = next(
        (parent for parent in (root, directory) if (parent / LABELS_FILE).path.exists()), None
    )
    records = (
        read_records(labels_directory / LABELS_FILE, _HEADERS, options, diagnostics)
        if labels_directory
        else []
    )
    scored = {}
    for name in filter(options.includes_source, series):
        if (
            labels_directory
            and not options.source
            and all(record["series"] != name for record in records)
        ):
            diagnostics.add_note(
                "unlisted", f"{quote_text(name)} is skipped: {LABELS_FILE} does not list it"
            )
            continue
        train, test = (_load_array(directory / part / f"{name}.npy") for part in ("train", "test"))
        if train.shape[1] != test.shape[1]:
            raise InputError(
                f"{directory.location}: {quote_text(name)} has different train and test widths"
            )
        values = np.concatenate([train, test], dtype=np.float64)
        commands = values[:, 1:]
        commands[commands == 0] = np.nan  # A command is a sample only when it is sent.
        names = [_CHANNEL, *(f"command_{number}" for number in range(1, values.shape[1]))]
        values[:, [not options.includes_channel(channel) for channel in names]] = np.nan
        time = START + STEP * np.arange(len(values))
        metadata.channels["command_*"] = COMMAND_SETTINGS
        metadata.test_starts[name] = START + STEP * len(train)
        scored[name] = TimeRange(metadata.test_starts[name], int(time[-1]))
        yield SourceBlock(name, Samples.from_table(names, time, values))
    if labels_directory:
        metadata.labels = Labels(_build_events(records, metadata.test_starts), scored)


def read_labels(file: InputPath, test_starts: dict[str, int], options: ReadOptions) -> list[Event]:
    return _build_events(read_records(file, _HEADERS, options, Diagnostics()), test_starts)


def _load_array(file: InputPath) -> np.ndarray:
    # Memory mapping validates the declared shape against the file size before allocating.
    # NumPy's header parser raises many kinds of error, and warns of files from Python 2.
    with translate_read_errors(file.location, Exception), warnings.catch_warnings(action="ignore"):
        array = np.lib.format.open_memmap(file.path, mode="r")
    if array.ndim not in (1, 2) or array.dtype.kind not in "fiub" or not array.size:
        raise InputError(f"{file.location} is not a table of numbers")
    return np.asarray(array).reshape(len(array), -1)


def _build_events(records: list[Record], test_starts: dict[str, int]) -> list[Event]:
    """Convert step ranges, relative to the test start, to events. Overlapping ranges are merged."""
    sequences: dict[str, list[tuple[int, int]]] = {}
    for record in records:
        if record["series"] in test_starts:
            sequences.setdefault(record["series"], []).extend(_parse_sequences(record))
    events = []
    for name, pairs in sequences.items():
        merged: list[list[int]] = []
        for first, last in sorted(pairs):
            if merged and first <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], last)
            else:
                merged.append([first, last])
        for number, steps in enumerate(merged, 1):
            interval = LabelInterval(_CHANNEL, *(test_starts[name] + STEP * step for step in steps))
            events.append(Event(name, f"{name}_{number}", "anomaly", (interval,)))
    return events


def _parse_sequences(record: Record) -> list[tuple[int, int]]:
    try:
        pairs = [(int(first), int(last)) for first, last in json.loads(record["sequences"])]
        if all(0 <= first <= last < 10**7 for first, last in pairs):
            return pairs
    except ValueError, TypeError, OverflowError, RecursionError:
        pass
    raise InputError(f"{record.location}: {quote_text(record['sequences'])} is not like [[10, 20]]")
