"""Options that select data from an archive and resolve ambiguities in its files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from midwatch.engine.settings.patterns import matches_pattern


@dataclass(frozen=True)
class ReadOptions:
    """Each field is the command-line option of the same name. None means infer from the file."""

    source: tuple[str, ...] = ()
    channel: tuple[str, ...] = ()
    skip_channel: tuple[str, ...] = ()
    name: str | None = None
    files_are: Literal["parts", "channels", "sources"] | None = None
    time_column: str | None = None
    source_column: str | None = None
    channel_column: str | None = None
    value_column: str | None = None
    tag_column: tuple[str, ...] = ()
    skip_column: tuple[str, ...] = ()
    wide: bool = False
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    timezone: str | None = None
    time_format: str | None = None
    date: str | None = None
    time_unit: Literal["s", "ms", "us", "ns", "min", "h", "days", "excel"] | None = None
    epoch: str | None = None
    decimal: Literal["point", "comma"] | None = None
    encoding: str = "utf-8-sig"
    skip_bad_rows: bool = False
    format: str | None = None
    topic: str | None = None
    config: Path | None = None  # The settings file, whose subscriptions decode message files.

    def includes_source(self, name: str) -> bool:
        return not self.source or _matches_any(name, self.source)

    def includes_channel(self, name: str) -> bool:
        requested = not self.channel or _matches_any(name, self.channel)
        return requested and not _matches_any(name, self.skip_channel)


def _matches_any(name: str, patterns: tuple[str, ...]) -> bool:
    return any(matches_pattern(name, pattern) for pattern in patterns)
