"""The daemon's history as the corpus of a similar-event search. It is read in the HTTP thread."""

import time
from collections.abc import Iterator, Sequence

from midwatch.daemon.store.channel_reader import read_channel
from midwatch.daemon.web.search import SearchFilter
from midwatch.daemon.web.service_proxy import ServiceProxy
from midwatch.engine.settings.channel_schema import ChannelSettings
from midwatch.engine.similarity.result import Query
from midwatch.engine.similarity.search import Annotations, format_names
from midwatch.engine.similarity.series import select_channel
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import NEVER

# Seconds from the start of a search, by which each kind of reading stops. Clients wait for 30.
OWN_SOURCE_TIMEOUT_SECONDS = 10.0
FLEET_TIMEOUT_SECONDS = 17.0
RANGES_TIMEOUT_SECONDS = 24.0
MAX_SAMPLES_PER_SOURCE = 5_000_000  # A search needs about 80 bytes of memory for each.


class HistoryCorpus:
    def __init__(self, proxy: ServiceProxy, query: Query) -> None:
        self._proxy, self._query = proxy, query
        self._started_at = time.monotonic()
        self._status = proxy.get_source_status(query.source)
        self._incomplete_sources: dict[str, list[str]] = {}  # By cause.

    def list_notes(self) -> list[str]:
        return [
            f"Not all of the history of {format_names(sources)} was searched: {cause}."
            for cause, sources in self._incomplete_sources.items()
        ]

    def get_channels(self) -> list[str]:
        return [channel.name for channel in self._status.channels]

    def get_settings(self) -> ChannelSettings:
        name = self._query.channel
        settings = self._proxy.build_channel_resolver(self._query.source)(name)
        unit = next(channel.unit for channel in self._status.channels if channel.name == name)
        return settings.model_copy(update={"unit": unit})

    def read_channel(self, source: str) -> Iterator[Samples]:
        view, channel = self._proxy.get_history_view(source), self._query.channel
        is_own = source == self._query.source
        timeout_seconds = OWN_SOURCE_TIMEOUT_SECONDS if is_own else FLEET_TIMEOUT_SECONDS
        sample_count, cause = 0, None
        for block in read_channel(view, channel, self._query.start):
            if sample_count >= MAX_SAMPLES_PER_SOURCE:
                cause = f"a search reads about {MAX_SAMPLES_PER_SOURCE:,} samples of a source"
            elif self._has_elapsed(timeout_seconds):
                cause = f"reading stopped after {timeout_seconds:g} s"
            if cause:
                break
            if samples := select_channel([block], channel):
                sample_count += len(samples)
                yield samples
        if any(segment.damaged for segment in view.segments):
            cause = "a file was damaged, or was merged or deleted meanwhile"
        if cause:
            self._incomplete_sources.setdefault(cause, []).append(source)

    def read_ranges(self, source: str, ranges: Sequence[tuple[int, int]]) -> Iterator[Samples]:
        view, unread_from = self._proxy.get_history_view(source), NEVER
        for start, end in sorted(ranges):
            for block in view.read(max(start, unread_from), end + 1):
                if self._has_elapsed(RANGES_TIMEOUT_SECONDS):
                    raise TimeoutError(f"reading stopped after {RANGES_TIMEOUT_SECONDS:g} s")
                yield block
            unread_from = max(unread_from, end + 1)

    def get_annotations(self, source: str) -> Annotations:
        marks = {mark.episode_id: mark for mark in self._proxy.get_source_status(source).marks}
        return Annotations(self._proxy.search_episodes(SearchFilter(source=source)), marks, [])

    def _has_elapsed(self, seconds: float) -> bool:
        return time.monotonic() - self._started_at > seconds
