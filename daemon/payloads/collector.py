"""Collects the names and values that readers parse from a batch of messages, unvalidated."""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import groupby

import msgspec

from midwatch.daemon.payloads.messages import RawMessage, RebirthRequest
from midwatch.daemon.payloads.rejects import MAX_EXCERPT_LENGTH, PayloadError, Reject, RejectReason
from midwatch.engine.settings.channel_schema import ChannelSettings
from midwatch.engine.telemetry.samples import NO_TIMESTAMP, QUEUED

MAX_VALUES = 100_000  # In one message.
MAX_DEPTH = 8  # Of objects and lists inside one value.


class CategoryText(str):
    """Text that stays categorical even if it can be parsed as a number."""

    __slots__ = ()


class RunHeader(msgspec.Struct, gc=False):
    """What the samples of one run share. See `SampleCollector.add_samples`."""

    source: str
    timestamp: int | None
    flags: int = 0
    relative: bool = False


class SourceColumns:
    """One source's samples. Those from one call of `add_samples` form a run."""

    __slots__ = (
        "names",
        "run_flags",
        "run_lengths",
        "run_message_indices",
        "run_timestamps",
        "units",
        "values",
    )

    def __init__(self) -> None:
        self.names: list[str] = []
        self.values: list[object] = []
        self.units: dict[str, str] = {}
        self.run_lengths: list[int] = []
        self.run_timestamps: list[int] = []
        self.run_flags: list[int] = []
        self.run_message_indices: list[int] = []


class SampleCollector:
    def __init__(
        self,
        messages: Sequence[RawMessage],
        max_name_length: int,
        get_channel_settings: Callable[[str, str], ChannelSettings],
    ) -> None:
        self.messages = messages
        self.max_name_length = max_name_length  # Also limits categories and units.
        self.get_channel_settings = get_channel_settings  # By source and channel.
        self.columns_by_source: dict[str, SourceColumns] = {}
        self.rebirth_requests: list[RebirthRequest] = []
        self._rejects: dict[tuple[int, RejectReason], Reject] = {}
        # The decoder sets these three before it reads each message.
        self.message_index = 0
        self.subscription_flags = 0
        self.remaining_value_count = MAX_VALUES

    @property
    def current_message(self) -> RawMessage:
        return self.messages[self.message_index]

    def add_samples(
        self,
        source: str,
        timestamp: int | None,
        flags: int,
        names: Iterable[str],
        values: Collection[object],
        *,
        relative: bool = False,
    ) -> None:
        """Add samples that share `timestamp` and `flags`.

        A `timestamp` of None is the message's receipt time. If `relative`, it is an offset from
        the receipt time.
        """
        self.remaining_value_count -= (value_count := len(values))
        if self.remaining_value_count < 0:
            raise PayloadError("too_large", f"more than {MAX_VALUES:,} values in one message")
        if timestamp is None or relative:
            message = self.messages[self.message_index]
            timestamp = message.received_at + (timestamp or 0)
            flags |= NO_TIMESTAMP | QUEUED if message.queued else NO_TIMESTAMP
        if (columns := self.columns_by_source.get(source)) is None:
            columns = self.columns_by_source[source] = SourceColumns()
        columns.names += names
        columns.values += values
        columns.run_lengths.append(value_count)
        columns.run_timestamps.append(timestamp)
        columns.run_flags.append(flags | self.subscription_flags)
        columns.run_message_indices.append(self.message_index)

    def add_runs[Key](
        self,
        keys: list[Key],
        parse_key: Callable[[Key], RunHeader],
        names: list[str],
        values: Sequence[object],
        units: Sequence[object] | None = None,
    ) -> None:
        """Add samples that each have a key: their unparsed source, timestamp and flags.

        Adjacent samples usually have equal keys, so `parse_key` is called once for each run.
        """
        end = 0
        for key, run in groupby(keys):
            start, end = end, end + len(list(run))
            try:
                header = parse_key(key)
            except PayloadError as error:
                self.add_reject(error.reason, error.detail)
                continue
            self.add_samples(
                header.source,
                header.timestamp,
                header.flags,
                names[start:end],
                values[start:end],
                relative=header.relative,
            )
            if units:
                for row in range(start, end):
                    self.add_unit(header.source, names[row], units[row])

    def add_unit(self, source: str, name: str, unit: object) -> None:
        """Set the unit of a channel that was just added. Ignore `unit` unless it is short text."""
        if (
            type(unit) is str
            and 0 < len(unit) <= self.max_name_length
            and source in self.columns_by_source
        ):
            self.columns_by_source[source].units[name] = unit

    def add_reject(
        self, reason: RejectReason, detail: str, message_index: int | None = None
    ) -> None:
        """Record the first reject of each `reason` for a message, by default the current one."""
        if message_index is None:
            message_index = self.message_index
        if (message_index, reason) not in self._rejects:
            message = self.messages[message_index]
            self._rejects[message_index, reason] = Reject(
                reason,
                detail[: 2 * MAX_EXCERPT_LENGTH],
                message.topic[:MAX_EXCERPT_LENGTH],
                message.payload[:MAX_EXCERPT_LENGTH],
                message.received_at,
            )

    def read_records[Record](
        self, records: Sequence[Record], read_record: Callable[[Record], None]
    ) -> None:
        """Call `read_record` on each record. An invalid record does not discard the others."""
        if not records:
            self.add_reject("no_values", "the message contains no records")
        if len(records) > MAX_VALUES:
            raise PayloadError("too_large", f"more than {MAX_VALUES:,} records in one message")
        for record in records:
            try:
                read_record(record)
            except PayloadError as error:
                self.add_reject(error.reason, error.detail)
                if self.remaining_value_count < 0:
                    return

    def list_rejects(self) -> list[Reject]:
        return [self._rejects[key] for key in sorted(self._rejects)]
