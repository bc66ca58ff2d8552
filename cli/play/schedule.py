"""When each sample of an archive is due."""

import heapq
import time
from collections.abc import Iterator

import numpy as np

from midwatch.backtest.archives import Archive
from midwatch.backtest.archives.external_sort import get_arrival_times
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import LATEST, SECOND

_MAX_SAMPLES_PER_MESSAGE = 4000


def iterate_due_samples(archive: Archive, speed: float) -> Iterator[tuple[str, Samples]]:
    """Yield (source, samples) as they become due. At `speed` 0, yield one source after another."""
    if not speed:
        for source in archive.sources:
            for block in archive.read_blocks(source):
                while len(block):
                    due_samples, block = _split_due_samples(block, LATEST)
                    yield source, due_samples
        return
    streams = {source: archive.read_blocks(source) for source in archive.sources}
    blocks = {source: next(stream) for source, stream in streams.items()}
    queue = sorted((int(get_arrival_times(block)[0]), source) for source, block in blocks.items())
    origin, start_time = queue[0][0], time.monotonic()
    while queue:
        due, source = heapq.heappop(queue)
        while (now := origin + (time.monotonic() - start_time) * speed * SECOND) < due:
            time.sleep(min((due - now) / SECOND / speed, 60))
        due_samples, rest = _split_due_samples(blocks[source], max(due, int(min(now, LATEST))))
        yield source, due_samples
        if next_block := rest or next(streams[source], None):
            blocks[source] = next_block
            heapq.heappush(queue, (int(get_arrival_times(next_block)[0]), source))


def _split_due_samples(block: Samples, now: int) -> tuple[Samples, Samples]:
    """Split `block` into about one message of complete packets due at `now`, and the rest."""
    count = int(np.searchsorted(get_arrival_times(block), now, "right"))
    if count > _MAX_SAMPLES_PER_MESSAGE:
        earlier = np.flatnonzero(
            block.time[:_MAX_SAMPLES_PER_MESSAGE] != block.time[_MAX_SAMPLES_PER_MESSAGE]
        )
        count = int(earlier[-1]) + 1 if len(earlier) else _MAX_SAMPLES_PER_MESSAGE
    return block[:count], block[count:]
