"""An archive as the corpus of a similar-event search."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from midwatch.backtest.archives import Archive
from midwatch.backtest.archives.events import Labels
from midwatch.engine.errors import InputError
from midwatch.engine.message import EpisodeMessage
from midwatch.engine.settings.channel_schema import ChannelSettings
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.similarity.result import Query
from midwatch.engine.similarity.search import Annotations, Label
from midwatch.engine.telemetry.samples import Samples


@dataclass(frozen=True)
class ArchiveCorpus:
    archive: Archive
    query: Query
    settings: EngineSettings
    episodes: Sequence[EpisodeMessage] = ()
    labels: Labels | None = None

    def __post_init__(self) -> None:
        if self.query.source not in self.archive.sources:
            raise InputError(f"{self.archive.path} has no source {self.query.source!r}")

    def list_notes(self) -> list[str]:
        return []

    def get_channels(self) -> list[str]:
        return self.archive.get_channels(self.query.source)

    def get_settings(self) -> ChannelSettings:
        settings = self.archive.apply_channel_settings(self.settings)
        return settings.select_source(self.query.source).get_channel_settings(self.query.channel)

    def read_channel(self, source: str) -> Iterable[Samples]:
        has_channel = self.query.channel in self.archive.get_channels(source)
        return self.archive.read_blocks(source) if has_channel else ()

    def read_ranges(self, source: str, ranges: Sequence[tuple[int, int]]) -> Iterable[Samples]:
        return self.archive.read_blocks(source)

    def get_annotations(self, source: str) -> Annotations:
        labels = [
            Label(event.id, interval.start, interval.end)
            for event in (self.labels.get_events(source) if self.labels else ())
            for interval in event.intervals
        ]
        return Annotations([item for item in self.episodes if item.source == source], {}, labels)


def read_episode_file(path: Path) -> list[EpisodeMessage]:
    """Return the last message of each episode in a file that `replay --episodes` wrote."""
    episodes = {}
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line_number, line in enumerate(file, 1):
            if line.strip():
                try:
                    episode = msgspec.json.decode(line, type=EpisodeMessage)
                except msgspec.DecodeError as error:
                    raise InputError(
                        f"{path}, line {line_number} is not an episode ({error}); "
                        "write the file with `midwatch replay --episodes`"
                    ) from None
                episodes[episode.episode_id] = episode
    return list(episodes.values())
