"""A corpus in memory, for tests and benchmarks of the similar-event search."""

from dataclasses import dataclass, field

from midwatch.engine.settings.channel_schema import ChannelSettings
from midwatch.engine.similarity.result import Query
from midwatch.engine.similarity.search import Annotations, find_similar
from midwatch.engine.telemetry.samples import Samples


@dataclass
class MemoryCorpus:
    query: Query
    samples: dict[str, Samples]  # By source.
    settings: ChannelSettings = field(default_factory=ChannelSettings)

    def find_similar(self, count=5, include_later=False):
        return find_similar(self, self.query, list(self.samples), count, include_later)

    def list_notes(self):
        return []

    def get_channels(self):
        return self.samples[self.query.source].names

    def get_settings(self):
        return self.settings

    def read_channel(self, source):
        return [self.samples[source]]

    def read_ranges(self, source, ranges):
        return [self.samples[source]]

    def get_annotations(self, source):
        return Annotations([], {}, [])
