"""Buffers the input of the scoring pipeline, in order, while the pipeline waits for a model."""

import msgspec

from midwatch.engine.pipeline.scoring_pipeline import ScoringPipeline
from midwatch.engine.telemetry.clock import ClockReset, PlaybackDump
from midwatch.engine.telemetry.encoded_batch import EncodedBatch


class LiveSamples(msgspec.Struct, frozen=True, tag="live"):
    batch: EncodedBatch


class EndOfInput(msgspec.Struct, frozen=True, tag="end"):
    """The end of an archive."""


class Pause(msgspec.Struct, frozen=True, tag="pause"):
    """Blocks the queue until it is removed. It is only ever the first item."""


QueueItem = LiveSamples | PlaybackDump | ClockReset | EndOfInput | Pause


class ScoringQueue:
    def __init__(self, pipeline: ScoringPipeline, items: list[QueueItem]) -> None:
        self._pipeline = pipeline
        self._items = items
        self.sample_count = sum(map(_count_samples, items))

    @property
    def is_blocked(self) -> bool:
        return bool(self._items)

    @property
    def is_paused(self) -> bool:
        return self.is_blocked and isinstance(self._items[0], Pause)

    def pause_processing(self) -> None:
        if not self.is_paused:
            self._items.insert(0, Pause())

    def resume_processing(self) -> None:
        if self.is_paused:
            del self._items[0]
            self.process_items()

    def put(self, item: QueueItem) -> None:
        """Append `item`, and process it immediately unless the queue is blocked."""
        self._items.append(item)
        self.sample_count += _count_samples(item)
        if len(self._items) == 1:
            self.process_items()

    def process_items(self) -> None:
        """Process items until the queue is empty or the pipeline needs an undelivered model.

        An item that raises is discarded, since it would block the queue forever. The first
        exception is raised after the other items have been processed.
        """
        items, index = self._items, 0
        first_error: Exception | None = None
        while index < len(items):
            try:
                remainder = self._process_item(items[index])
            except Exception as error:
                remainder, first_error = None, first_error or error
            self.sample_count -= _count_samples(items[index]) - _count_samples(remainder)
            if remainder is not None:
                items[index] = remainder
                break
            index += 1
        del items[:index]
        if first_error:
            raise first_error

    def _process_item(self, item: QueueItem) -> QueueItem | None:
        """Return the unprocessed remainder of `item`, or None if it was processed completely."""
        match item:
            case LiveSamples():
                remainder = self._pipeline.score_live(item.batch)
                return None if remainder is None else LiveSamples(remainder)
            case ClockReset():
                return None if self._pipeline.apply_clock_reset(item.epoch) else item
            case PlaybackDump():
                self._pipeline.score_dump(item)
            case EndOfInput():
                self._pipeline.close_cell()
            case Pause():
                return item
        return None


def _count_samples(item: QueueItem | None) -> int:
    if isinstance(item, LiveSamples | PlaybackDump) and item.batch is not None:
        return len(item.batch)
    return 0
