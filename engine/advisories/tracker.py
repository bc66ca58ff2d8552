"""A source's advisories: live samples in, advisory messages out."""

from collections.abc import Hashable, Iterator

import msgspec
import numpy as np

from midwatch.detectors.protocol import Floats
from midwatch.detectors.trends.accumulator import STATISTIC_COUNT
from midwatch.detectors.trends.monitor import TrendMonitor
from midwatch.engine.actions import AcceptAdvisory, AdvisoryAction
from midwatch.engine.advisories.advisory import Advisory, Finding
from midwatch.engine.advisories.changes import ChangeAdvisories, ChangeAdvisory
from midwatch.engine.advisories.divergences import (
    DivergenceAdvisories,
    DivergenceAdvisory,
    DivergenceState,
    FleetResult,
    FleetSample,
)
from midwatch.engine.advisories.message import AdvisoryCloseReason, AdvisoryMessage, AdvisorySeries
from midwatch.engine.advisories.subjects import get_column_traits
from midwatch.engine.errors import InputError
from midwatch.engine.telemetry.channels import REJECTED, Channels
from midwatch.engine.telemetry.encoded_batch import EncodedBatch
from midwatch.engine.telemetry.samples import PLAYBACK, History
from midwatch.engine.times import DAY

FLEET_INTERVAL_DAYS = 7
# Bounds on the history that is read to build missing statistics, since the daemon waits for it.
_MAX_BACKFILL_DAYS = 800
_MAX_BACKFILL_SAMPLES = 20_000_000


class AdvisoryState(msgspec.Struct):
    monitor: TrendMonitor = msgspec.field(default_factory=TrendMonitor)
    changes: list[ChangeAdvisory] = []
    divergences: DivergenceState = msgspec.field(default_factory=DivergenceState)
    last_day: int | None = None  # The last day that was evaluated.
    message_count: int = 0


class AdvisoryTracker:
    def __init__(
        self, source: str, design: str | None, channels: Channels, state: AdvisoryState
    ) -> None:
        self.source, self.table = source, state.monitor.table
        self._design, self._channels, self._state = design, channels, state
        self._messages: list[AdvisoryMessage] = []
        self._changes = ChangeAdvisories(
            source, channels, state.monitor, state.changes, self._publish
        )
        self._divergences = DivergenceAdvisories(
            source, channels, self.table, state.divergences, self._publish
        )

    @property
    def last_day(self) -> int | None:
        return self._state.last_day

    @property
    def message_count(self) -> int:
        """The number of messages in the source's life, the undrained ones included."""
        return self._state.message_count

    def add_samples(self, batch: EncodedBatch) -> None:
        for day, timestamp in self._accumulate_days(batch):
            self._changes.evaluate_day(day, timestamp)
            previous_day, self._state.last_day = self._state.last_day, day
            fleet_day = day - day % FLEET_INTERVAL_DAYS
            if previous_day is not None and previous_day < fleet_day:
                self._add_fleet_sample(fleet_day, timestamp)

    def backfill_statistics(self, history: History, end: int) -> None:
        """Build the statistics from the history before `end`, without raising advisories."""
        daily_count = sum(map(len, history.read(end - DAY, end)))
        day_count = min(_MAX_BACKFILL_SAMPLES // max(daily_count, 1), _MAX_BACKFILL_DAYS)
        for block in history.read(end - day_count * DAY, end):
            batch = self._channels.encode(block)
            is_live = (batch.column != REJECTED) & (batch.flags & PLAYBACK == 0)
            for day, _ in self._accumulate_days(batch.select_samples(is_live)):
                self._state.last_day = day

    def drain_messages(self) -> list[AdvisoryMessage]:
        messages, self._messages = self._messages, []
        return messages

    def list_messages(self) -> list[AdvisoryMessage]:
        """Return the open advisories as they are now, and the closed ones, oldest first."""
        advisories = sorted(self._list_advisories(), key=lambda entry: entry.detected_at)
        return list(map(self._build_message, advisories))

    def list_open(self) -> list[Advisory]:
        return [advisory for advisory in self._list_advisories() if not advisory.final_message]

    def find_message(self, advisory_id: str) -> AdvisoryMessage | None:
        matches = (entry for entry in self._list_advisories() if entry.id == advisory_id)
        return next(map(self._build_message, matches), None)

    def read_series(self, advisory_id: str) -> AdvisorySeries:
        advisory = self._get_advisory(advisory_id)
        if isinstance(advisory, ChangeAdvisory):
            return self._changes.read_series(advisory)
        return self._divergences.read_series(advisory)

    def apply_action(self, action: AdvisoryAction) -> None:
        """Raise InputError, with nothing changed, if the advisory is unknown or closed."""
        advisory = self._get_advisory(action.advisory_id)
        if advisory.final_message:
            raise InputError(f"the advisory {advisory.id} is already closed")
        was_acknowledged, advisory.acknowledged = advisory.acknowledged, True
        if not isinstance(action, AcceptAdvisory):
            if not was_acknowledged:
                self._publish(advisory, self._build_finding(advisory), None)
        elif isinstance(advisory, ChangeAdvisory):
            self._changes.accept_advisory(advisory)
        else:
            self._divergences.accept_advisory(advisory)

    def list_fleet_days(self) -> list[int]:
        """Return the days that await `apply_fleet_result`."""
        return [sample.day for sample in self._state.divergences.samples]

    def get_fleet_sample(self, day: int) -> FleetSample:
        for sample in self._state.divergences.samples:
            if sample.day == day:
                return sample
        raise InputError(f"no fleet comparison is pending for day {day}")

    def get_design(self, day: int) -> Hashable:
        """Return the configured design or, without one, the channel names up to `day`."""
        return self._design or frozenset(self._channels.names[: self.get_fleet_sample(day).width])

    def list_keys(self, sample: FleetSample) -> list[Hashable]:
        """Return a key for each series that is the same in every source of the design."""
        columns, statistics = np.divmod(sample.series, STATISTIC_COUNT)
        return [
            (self._channels.names[column], self._channels.get_category(column, statistic), quantity)
            for column, statistic, quantity in zip(
                columns.tolist(), statistics.tolist(), sample.quantity.tolist(), strict=True
            )
        ]

    def list_fleet_leaders(self) -> list[int]:
        return [advisory.members[0].series for advisory in self._divergences.list_open()]

    def apply_fleet_result(self, result: FleetResult) -> None:
        sample, state = self.get_fleet_sample(result.day), self._state.divergences
        state.samples = [entry for entry in state.samples if entry.day != result.day]
        self._divergences.apply_result(sample, result)

    def _accumulate_days(self, batch: EncodedBatch) -> Iterator[tuple[int, int]]:
        """Yield each completed day, with the timestamp that completed it, once it has its row."""
        accumulator, width = self._state.monitor.accumulator, len(self._channels)
        column, time, value = map(np.ascontiguousarray, (batch.column, batch.time, batch.value))
        start = 0
        while start < len(time):
            start += accumulator.add_samples(column[start:], time[start:], value[start:], width)
            if start < len(time) and (day := accumulator.day) is not None:
                timestamp, is_categorical = int(time[start]), self._channels.traits["categorical"]
                self.table.set_row(day, accumulator.finish_day(timestamp, is_categorical))
                yield day, timestamp

    def _add_fleet_sample(self, day: int, timestamp: int) -> None:
        monitor = self._state.monitor
        baselines = monitor.list_baselines(
            self._state.last_day or day, get_column_traits(self._channels)
        )
        if not baselines:
            return
        series = np.concatenate([baseline.series for baseline in baselines])
        is_changing = np.isin(series // STATISTIC_COUNT, self._changes.list_open_columns())
        noise_floor: Floats = np.concatenate([baseline.noise_floor for baseline in baselines])
        is_monitored = np.concatenate([baseline.is_monitored for baseline in baselines])
        self._state.divergences.samples.append(
            FleetSample(
                day=day,
                timestamp=timestamp,
                width=self.table.values.shape[1] // STATISTIC_COUNT,
                series=series,
                quantity=np.concatenate([baseline.quantity for baseline in baselines]),
                noise_floor=noise_floor,
                can_open=is_monitored & ~is_changing,
            )
        )

    def _list_advisories(self) -> list[ChangeAdvisory | DivergenceAdvisory]:
        return [*self._state.changes, *self._state.divergences.advisories]

    def _get_advisory(self, advisory_id: str) -> ChangeAdvisory | DivergenceAdvisory:
        for advisory in self._list_advisories():
            if advisory.id == advisory_id:
                return advisory
        raise InputError(f"there is no advisory {advisory_id!r}")

    def _build_message(self, advisory: ChangeAdvisory | DivergenceAdvisory) -> AdvisoryMessage:
        return advisory.final_message or advisory.build_message(
            self.source, self._build_finding(advisory)
        )

    def _build_finding(self, advisory: ChangeAdvisory | DivergenceAdvisory) -> Finding:
        if isinstance(advisory, ChangeAdvisory):
            return self._changes.build_finding(advisory)
        return self._divergences.build_finding(advisory)

    def _publish(
        self, advisory: Advisory, finding: Finding, close_reason: AdvisoryCloseReason | None
    ) -> None:
        advisory.revision += 1
        self._state.message_count += 1
        self._messages.append(advisory.build_message(self.source, finding, close_reason))
        if close_reason:
            advisory.final_message = self._messages[-1]
