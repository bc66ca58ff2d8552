"""Reads labelled events from a table or a published data set, and matches them to an archive."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from midwatch.backtest.archives import Archive, ReadOptions, esa, open_archive, smap_msl
from midwatch.backtest.archives.diagnostics import Diagnostics, quote_text
from midwatch.backtest.archives.events import Event, LabelInterval, Labels, TimeRange
from midwatch.backtest.archives.files import InputPath, unpack_path
from midwatch.backtest.archives.label_tables import read_events
from midwatch.backtest.archives.name_normalization import find_similar_names, fold_name
from midwatch.engine.errors import InputError
from midwatch.engine.times import format_time

_MAX_HINTS = 10  # Fuzzy matching is slow, and only the first few notes are shown.


def read_labels(
    path: Path | str,
    options: ReadOptions = ReadOptions(),  # noqa: B008 - It is frozen.
    archive: Archive | None = None,
) -> Labels:
    """Read the labels at `path`. With an `archive`, names are validated and take its spelling."""
    path, diagnostics = Path(path), Diagnostics()
    if archive and archive.labels and path.absolute() == archive.path:
        return archive.labels
    with unpack_path(path) as file:
        labels = _read_label_file(file, options, diagnostics, archive)
    if archive:
        labels = _match_to_archive(str(path), labels, archive, diagnostics)
    if not labels.events:
        diagnostics.add_note("empty", f"{path} lists no events for this archive")
    for first, second in find_similar_names(
        dict.fromkeys(event.source or "" for event in labels.events)
    ):
        diagnostics.add_note(
            "alike", f"{path}: {quote_text(first)} and {quote_text(second)} are read as two sources"
        )
    return replace(labels, notes=diagnostics.format_lines())


def _read_label_file(
    file: InputPath, options: ReadOptions, diagnostics: Diagnostics, archive: Archive | None
) -> Labels:
    if file.path.name == smap_msl.LABELS_FILE:
        starts = {name: archive.get_test_start(name) for name in archive.sources} if archive else {}
        test_starts = {name: start for name, start in starts.items() if start is not None}
        if archive and test_starts:
            scored = {
                name: TimeRange(start, archive.get_time_range(name).end)
                for name, start in test_starts.items()
            }
            return Labels(smap_msl.read_labels(file, test_starts, options), scored)
        directory = InputPath(file.path.parent, str(file.path.parent))
        if not smap_msl.matches_layout(directory):
            raise InputError(
                f"{file.location} gives row indices, so it needs train/ and test/ in its directory"
            )
        file = directory
    if smap_msl.matches_layout(file):
        if labels := open_archive(file.path, options).labels:
            return labels
        raise InputError(f"{file.location} has no {smap_msl.LABELS_FILE}")
    if file.path.is_dir():
        file /= "labels.csv"
    events = esa.read_labels(file, options, diagnostics)
    scored_path = file.path.with_name("scored.csv")
    if file.path.name != "labels.csv" or not scored_path.exists():
        return Labels(events, archive.labels.scored if archive and archive.labels else {})
    windows = read_events(InputPath(scored_path, str(scored_path)), options, diagnostics)
    scored = {row.source: TimeRange(row.start, row.end) for row in windows if row.source}
    if len(scored) < len(windows):
        raise InputError(f"{scored_path} must have one row for each source, and name it")
    return Labels(events, scored)


def _match_to_archive(
    location: str, labels: Labels, archive: Archive, diagnostics: Diagnostics
) -> Labels:
    sources = _NameMatcher(archive.sources)
    channels = _NameMatcher(
        {name for source in archive.sources for name in archive.get_channels(source)}
    )
    events: dict[tuple[str | None, str], Event] = {}
    for event in labels.events:
        source = event.source and sources.find_name(event.source)
        if event.source and not source:
            if archive.options.includes_source(event.source):
                raise InputError(
                    f"{location} names the source {quote_text(event.source)}, "
                    f"which is not in the archive{sources.format_hint(event.source)}. "
                    "Correct it, name the archive's source with --name, "
                    "or select sources with --source"
                )
            continue
        intervals = tuple(
            _resolve_channels(location, event, channels, archive.options, diagnostics)
        )
        if not intervals:
            continue
        time_ranges = [
            archive.get_time_range(name) for name in ([source] if source else archive.sources)
        ]
        if all(event.end < first or event.start > last for first, last in time_ranges):
            start_text = format_time(event.start)
            diagnostics.add_note(
                "outside",
                f"{location}: the event at {start_text} is outside the archive's time range",
            )
        if existing := events.get((source, event.id)):
            intervals = existing.intervals + intervals
        events[source, event.id] = replace(event, source=source, intervals=intervals)
    if len(archive.sources) > 1 and events and not any(source for source, _ in events):
        diagnostics.add_note(
            "sourceless", f"{location} names no sources, so each event applies to all"
        )
    scored = {
        archive_name: window
        for name, window in labels.scored.items()
        if (archive_name := sources.find_name(name))
    }
    return Labels(list(events.values()), scored)


def _resolve_channels(
    location: str,
    event: Event,
    channels: _NameMatcher,
    options: ReadOptions,
    diagnostics: Diagnostics,
) -> Iterator[LabelInterval]:
    """Yield an interval for each channel that a cell lists, except for excluded channels."""
    for interval in event.intervals:
        if not interval.channel:
            yield interval
            continue
        names = [interval.channel]
        if not channels.find_name(interval.channel):
            names = [part for part in re.split(r"\s*[,;|\n]\s*", interval.channel) if part]
        for name in names:
            if archive_name := channels.find_name(name):
                yield interval._replace(channel=archive_name)
            elif options.includes_channel(name):
                message = (
                    f"{location}: the archive has no channel {quote_text(name)}"
                    f"{channels.format_hint(name)}"
                )
                diagnostics.add_note("channel", message)
                yield interval._replace(channel=name)


class _NameMatcher:
    """Matches a name to one of `names`: exactly if possible, or else after `fold_name`."""

    def __init__(self, names: Collection[str]) -> None:
        self._exact = set(names)
        self._folded = {fold_name(name): name for name in sorted(names)}
        self._hints: dict[str, str] = {}

    def find_name(self, name: str) -> str | None:
        # A leading apostrophe keeps a name as text in a spreadsheet.
        for spelling in (name, name.removeprefix("'")):
            if (
                match := spelling
                if spelling in self._exact
                else self._folded.get(fold_name(spelling))
            ):
                return match
        return None

    def format_hint(self, name: str) -> str:
        if name not in self._hints and len(self._hints) < _MAX_HINTS:
            matches = get_close_matches(name, self._exact, n=1)
            self._hints[name] = f" (is it {quote_text(matches[0])}?)" if matches else ""
        return self._hints.get(name, "")
