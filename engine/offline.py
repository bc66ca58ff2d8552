"""Replays an archive through a source, and runs its fits synchronously."""

from collections.abc import Callable, Iterable, Iterator

from midwatch.engine.models.bundle import Bundle, FitFailure
from midwatch.engine.models.schedule import FitRequest
from midwatch.engine.models.training import fit_bundle
from midwatch.engine.source import Source, SourceReport
from midwatch.engine.storage.memory_history import MemoryHistory
from midwatch.engine.telemetry.samples import History, Samples

type FitFunction = Callable[[FitRequest, History], Bundle | FitFailure]


def replay_blocks(
    source: Source, history: History, blocks: Iterable[Samples], fit: FitFunction = fit_bundle
) -> Iterator[SourceReport]:
    """Yield a report after each block, before reading the next block, and one at the end."""

    def fit_and_drain() -> SourceReport:
        while request := source.pending_fit:
            source.deliver_fit_result(fit(request, history))
        if isinstance(history, MemoryHistory) and source.history_needed_from is not None:
            history.drop_expired(source.history_needed_from)
        return source.drain()

    for block in blocks:
        source.feed_samples(block)
        yield fit_and_drain()
    source.finish_input()
    yield fit_and_drain()
