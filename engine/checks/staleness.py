"""Tracks each channel's newest sample, and raises episodes for stale channels and silent sources.

Gaps are measured in contact time, which excludes loss of signal, so the end of a pass makes no
channel stale. Without `stale_after`, a channel's timeout is ten of its mean gaps, and exceeding
it raises an episode only if the channel has been regular for long enough.

A channel that sends both numbers and text has two columns. A sample of either counts as an arrival
for both, except for text on a numeric channel, which is not a valid sample.

Silence is measured on the wall clock. Without `time.silent_after`, its timeout is learned from the
source's contact pattern, and a gap that has already ended raises nothing.
"""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.protocol import Bools, Floats, Ints
from midwatch.engine.checks.contact_pattern import ContactPattern
from midwatch.engine.episodes.episode import Episode, Reading
from midwatch.engine.episodes.registry import EpisodeRegistry
from midwatch.engine.message import SILENCE, STALENESS
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.telemetry.channels import Channels
from midwatch.engine.telemetry.clock import LiveBatch
from midwatch.engine.telemetry.encoded_batch import EncodedBatch, Records, extend_records
from midwatch.engine.telemetry.samples import ON_CHANGE, STALE, Codes
from midwatch.engine.times import DAY, EARLIEST, FOREVER, HOUR, MINUTE, NEVER, format_duration

_TIMEOUT_MEAN_GAPS = 10
_MIN_TIMEOUT = 5 * MINUTE
# A channel is regular after this many gaps and this much contact time, if few gaps exceed three
# times the mean. With random (Poisson) arrivals, 5% do.
_REGULAR_MIN_GAPS = 100
_REGULAR_MIN_DURATION = HOUR
_REGULAR_MAX_LONG_GAP_FRACTION = 0.02
_NO_DATA_AFTER = DAY  # An outage that lasts this much longer than its timeout closes as no_data.
_REPORTS_PER_TIMEOUT = 5  # Successive reports are at least timeout / this value apart.
_NO_COLUMN = -1
_SETTINGS_TRAITS = ["stale_after", "monitored", "on_change"]  # These determine a timeout.

_LATEST_DTYPE = np.dtype(
    [
        ("value", np.float64),
        ("time", np.int64),  # Timestamp of the newest valid sample.
        ("first_seen", np.int64),  # Contact time.
        ("last_seen", np.int64),  # Contact time.
        ("longest_gap", np.int64),
        ("second_longest_gap", np.int64),
        ("timeout", np.int64),
        ("deadline", np.int64),  # Contact time after which the channel is reported stale.
        ("resumed_at", np.int64),  # Contact time of the first sample after a report.
        ("gap_count", np.int64),
        ("long_gap_count", np.int64),
        ("expired", np.bool_),  # The sender flagged the channel stale.
        ("reported", np.bool_),
    ],
    align=True,
)
_LINK_DTYPE = np.dtype(
    [
        ("column", np.int64),  # The channel's other column, or _NO_COLUMN.
        ("is_valid", np.bool_),  # False for the text column of a numeric channel.
    ],
    align=True,
)


class Outage(msgspec.Struct):
    """The channels of one open episode, which went stale together."""

    columns: list[int]
    contact_time: int
    timeout: int


class StalenessState(msgspec.Struct):
    epoch: int = 0
    latest: Records = msgspec.field(default_factory=lambda: np.zeros(0, _LATEST_DTYPE))
    earliest_deadline: int = FOREVER  # A lower bound on the channels' deadlines.
    clock: int = NEVER
    contact_time: int = 0
    last_received: int = 0  # Wall-clock time.
    outages: dict[str, Outage] = {}
    silence_episode_id: str | None = None
    contact_pattern: ContactPattern | None = None
    applied_settings: list[tuple[int, bool, int]] | None = None  # By column: _SETTINGS_TRAITS.


class StalenessCheck:
    def __init__(
        self,
        settings: EngineSettings,
        channels: Channels,
        registry: EpisodeRegistry,
        state: StalenessState,
    ) -> None:
        self._settings = settings
        self._channels = channels
        self._registry = registry
        self._state = state
        self._pattern = state.contact_pattern = state.contact_pattern or ContactPattern()
        self._links: Records = np.zeros(0, _LINK_DTYPE)  # By column.
        self._apply_settings()

    @property
    def is_silent(self) -> bool:
        return self._state.silence_episode_id is not None

    @property
    def silence_timeout(self) -> int:
        return self._settings.time.silent_after or self._pattern.get_timeout()

    def prepare_snapshot(self) -> None:
        self._state.applied_settings = self._list_settings()

    @property
    def last_received(self) -> int:
        return self._state.last_received

    @property
    def latest(self) -> Records:
        state = self._state
        state.latest = extend_records(
            state.latest, len(self._channels), time=NEVER, deadline=FOREVER
        )
        return state.latest

    def get_latest_samples(self) -> EncodedBatch:
        """Return the newest valid sample of each column that has one in this epoch."""
        latest = self.latest
        columns = np.flatnonzero((latest["time"] >= EARLIEST) & ~latest["expired"])
        flags, latest = np.zeros(len(columns), np.uint8), latest[columns]
        time = latest["time"].copy()
        return EncodedBatch(columns.astype(np.int32), time, latest["value"].copy(), flags, time)

    def get_stale_mask(self) -> Bools:
        latest = self.latest
        overdue = (latest["timeout"] > 0) & (
            self._state.contact_time - latest["last_seen"] > latest["timeout"]
        )
        return np.asarray(overdue | latest["expired"] | latest["reported"])

    def record_arrival(self, now: int) -> None:
        self._state.last_received = max(now, self._state.last_received)

    def check_samples(self, live: LiveBatch) -> None:
        state, batch, latest = self._state, live.batch, self.latest
        self._detect_silences(live.clock)
        previous_clock = int(live.clock[0]) if state.clock == NEVER else state.clock
        self._pattern.record_samples(previous_clock, live.clock, batch.received)
        self._link_columns()
        start = 0
        while start < len(batch):
            end, state.earliest_deadline = _update_latest(
                batch.column,
                batch.time,
                batch.value,
                batch.flags,
                live.contact_time,
                start,
                state.contact_time,
                state.earliest_deadline,
                latest,
                self._channels.traits,
                self._links,
            )
            if end > start:
                state.clock = int(live.clock[end - 1])
                state.contact_time = int(live.contact_time[end - 1])
            self._close_outages()
            if (
                end < len(batch)
                and state.earliest_deadline < state.contact_time < live.contact_time[end]
            ):
                self._report_stale(
                    np.flatnonzero(latest["deadline"] < state.contact_time), state.clock
                )
                # Separately timestamped channels that failed together time out one by one.
                next_report = state.contact_time + latest["timeout"] // _REPORTS_PER_TIMEOUT
                state.earliest_deadline = int(np.maximum(latest["deadline"], next_report).min())
            start = end

    def handle_tick(self, now: int) -> bool:
        state, message_count = self._state, len(self._registry.messages)
        if state.clock == NEVER or not state.last_received:
            return False
        timeout = self.silence_timeout
        if state.silence_episode_id is None:
            if now - state.last_received > timeout:
                state.silence_episode_id = self._open_silence(state.clock).id
        elif now - self._pattern.last_received <= timeout:  # `silent_after` has changed.
            episode = self._registry.episodes[state.silence_episode_id]
            self._registry.close_episode(episode, "no_data")
            state.silence_episode_id = None
        return len(self._registry.messages) > message_count

    def reset(self, epoch: int) -> None:
        self._state.epoch, self._state.clock = epoch, NEVER
        self.latest["time"] = np.minimum(self.latest["time"], NEVER + 1)

    def _link_columns(self) -> None:
        channels, known_count = self._channels, len(self._links)
        links = self._links = extend_records(self._links, len(channels), column=_NO_COLUMN)
        for name in channels.names[known_count:]:
            if len(columns := channels.get_columns(name)) == 2:
                numeric, categorical = columns
                entry = channels.configured[numeric]
                is_state = entry.kind == "state" or (
                    entry.kind is None and (bool(entry.enumeration) or categorical < numeric)
                )
                links[numeric], links[categorical] = (categorical, True), (numeric, is_state)

    def _list_settings(self) -> list[tuple[int, bool, int]]:
        traits = self._channels.traits
        return list(zip(*(traits[name].tolist() for name in _SETTINGS_TRAITS), strict=True))

    def _apply_settings(self) -> None:
        """Re-evaluate the channels whose settings differ from those of the snapshot."""
        state, latest, traits = self._state, self.latest, self._channels.traits
        applied, current = state.applied_settings, self._list_settings()
        changed = [
            column
            for column, settings in enumerate(current)
            if (latest["time"][column] != NEVER or latest["timeout"][column])
            and (applied is None or applied[column] != settings)
        ]
        if not changed:
            return
        _update_timeouts(np.array(changed), latest, traits)
        is_overdue = latest["deadline"] < state.contact_time
        withdrawn = {
            column for column in changed if latest["reported"][column] and not is_overdue[column]
        }
        latest["reported"][list(withdrawn)] = False
        for episode_id, outage in list(state.outages.items()):
            episode = self._registry.episodes[episode_id]
            remaining = [column for column in outage.columns if column not in withdrawn]
            if not remaining:
                self._registry.close_episode(episode, "no_data")
                del state.outages[episode_id]
                continue
            for column in withdrawn.intersection(outage.columns):
                episode.readings.pop(self._channels.names[column], None)
            outage.columns = remaining
        latest["deadline"][latest["reported"]] = FOREVER
        overdue = np.flatnonzero(is_overdue & ~latest["reported"])
        if len(overdue) and state.clock != NEVER:
            self._report_stale(overdue, state.clock)
        state.earliest_deadline = int(latest["deadline"].min())

    def _detect_silences(self, clock: Ints) -> None:
        state, silent_after = self._state, self._settings.time.silent_after
        already_notified = state.silence_episode_id is not None
        if state.silence_episode_id is not None:
            self._end_silence(self._registry.episodes[state.silence_episode_id], int(clock[0]))
            state.silence_episode_id = None
        if silent_after:
            previous = np.append(
                clock[0] if already_notified or state.clock == NEVER else state.clock, clock[:-1]
            )
            for index in np.flatnonzero(clock - previous > silent_after):
                self._end_silence(self._open_silence(int(previous[index])), int(clock[index]))

    def _open_silence(self, since: int) -> Episode:
        silent_after = self.silence_timeout
        sentence = f"Nothing has been heard for over {format_duration(silent_after)}"
        reading = Reading(channel=None, detector=SILENCE, change="silent", sentence=sentence)
        epoch = self._state.epoch
        return self._registry.open_episode(
            "silent",
            [reading],
            "WARNING",
            epoch=epoch,
            start=since,
            detected_at=since + silent_after,
        )

    def _end_silence(self, episode: Episode, time: int) -> None:
        episode.end = max(episode.end, time)
        self._registry.close_episode(episode, "recovered")

    def _report_stale(self, overdue: Ints, time: int) -> None:
        state, latest = self._state, self.latest
        latest["deadline"][overdue], latest["reported"][overdue] = FOREVER, True
        # A channel that goes stale again before its episode has closed stays in that episode.
        for episode_id, outage in state.outages.items():
            if len(repeated := np.intersect1d(outage.columns, overdue)):
                episode = self._registry.episodes[episode_id]
                # Alone, these would have recovered, so they notify as a new episode would.
                quiet_duration = state.contact_time - latest["resumed_at"][repeated]
                recovered = repeated[(quiet_duration >= outage.timeout) & episode.in_alarm]
                readings = list(map(self._build_reading, recovered.tolist()))
                for reading in readings:
                    episode.notified_magnitudes.pop(reading.channel or "", None)
                self._registry.report_violation(episode, time, readings)
        in_outage = {column for outage in state.outages.values() for column in outage.columns}
        if not (columns := [column for column in overdue.tolist() if column not in in_outage]):
            return
        readings = [self._build_reading(column) for column in columns]
        for episode_id, outage in state.outages.items():
            if state.contact_time - outage.contact_time < outage.timeout:
                outage.columns += columns
                episode = self._registry.episodes[episode_id]
                self._registry.report_violation(episode, time, readings)
                return
        has_timeout = self._channels.traits["stale_after"][columns].any()
        start = int(latest["time"][columns].min())
        episode = self._registry.open_episode(
            "stale",
            readings,
            "WARNING" if has_timeout else "WATCH",
            epoch=state.epoch,
            start=start if NEVER + 1 < start < time else time,
            detected_at=time,
        )
        timeout = int(latest["timeout"][columns].max())
        state.outages[episode.id] = Outage(columns, state.contact_time, timeout)

    def _close_outages(self) -> None:
        state = self._state
        for episode_id, outage in list(state.outages.items()):
            members = self.latest[outage.columns]
            missing = members["reported"]
            episode = self._registry.episodes[episode_id]
            if missing.any():
                missing_duration = state.contact_time - members["last_seen"][missing].max()
                if missing_duration >= _NO_DATA_AFTER + outage.timeout:
                    self._registry.expire_episode(episode)
            else:
                quiet_duration = int(state.contact_time - members["resumed_at"].max())
                self._registry.report_normal(episode, quiet_duration)
                if quiet_duration >= outage.timeout:
                    self._registry.close_episode(episode, "recovered")
            if not episode.is_open:
                del state.outages[episode_id]

    def _build_reading(self, column: int) -> Reading:
        name, latest = self._channels.names[column], self.latest[column]
        has_sample = latest["time"] != NEVER
        text = self._channels.get_category(column, latest["value"]) if has_sample else None
        timeout = format_duration(int(latest["timeout"]))
        return Reading(
            channel=name,
            detector=STALENESS,
            change="stale",
            sentence=f"{name} has sent no valid sample for over {timeout}",
            value=float(latest["value"]) if has_sample and text is None else None,
            text=text,
            unit=self._channels.get_unit(column),
            subsystem=self._channels.configured[column].subsystem,
        )


@compile_kernel(cache=True)
def _update_latest(
    column: Codes,
    time: Ints,
    value: Floats,
    flags: NDArray[np.uint8],
    contact_time: Ints,
    start: int,
    current_contact_time: int,
    earliest_deadline: int,
    latest: Records,
    traits: Records,
    links: Records,
) -> tuple[int, int]:
    """Update `latest`; return the next sample's index and the new `earliest_deadline`.

    Stops early at a missed deadline, which is tested after the last sample of each timestamp.
    """
    start_contact_time = contact_time[start]
    for index in range(start, len(time)):
        link = links[column[index]]
        linked = link.column
        # Stop before a reported channel resumes, so that the caller updates its episode first.
        if contact_time[index] > start_contact_time and (
            latest[column[index]].reported or (linked != _NO_COLUMN and latest[linked].reported)
        ):
            return index, earliest_deadline
        if contact_time[index] > current_contact_time:
            if earliest_deadline < current_contact_time:
                earliest_deadline = latest["deadline"].min()
            if earliest_deadline < current_contact_time:
                return index, earliest_deadline
            if earliest_deadline < contact_time[index]:
                _discount_dropout(latest, contact_time[index] - current_contact_time)
            current_contact_time = contact_time[index]
        record = latest[column[index]]
        if time[index] < record.time:
            continue
        has_link = linked != _NO_COLUMN and (
            (link.is_valid and NEVER < latest[linked].time <= time[index])
            or (latest[linked].time == NEVER and latest[linked].timeout > 0)
        )
        if value[index] != value[index]:
            if record.time == NEVER and not record.timeout:
                # `stale_after` counts from the first sample, even if that is not valid.
                _record_arrival(record, traits[column[index]], current_contact_time, False)
                earliest_deadline = min(earliest_deadline, record.deadline)
            if flags[index] & STALE:
                _record_expiry(record, traits[column[index]])
                earliest_deadline = min(earliest_deadline, record.deadline)
                if has_link:
                    _record_expiry(latest[linked], traits[linked])
                    earliest_deadline = min(earliest_deadline, latest[linked].deadline)
            continue
        on_change = flags[index] & ON_CHANGE != 0
        _record_arrival(record, traits[column[index]], current_contact_time, on_change)
        record.time, record.value, record.expired = time[index], value[index], False
        earliest_deadline = min(earliest_deadline, record.deadline)
        if has_link:
            _record_arrival(latest[linked], traits[linked], current_contact_time, on_change)
            earliest_deadline = min(earliest_deadline, latest[linked].deadline)
    return len(time), earliest_deadline


@compile_kernel(cache=True, inline="always")
def _record_arrival(record: Any, trait: Any, contact_time: int, on_change: bool) -> None:
    gap = contact_time - record.last_seen
    if record.time == NEVER:
        record.first_seen = contact_time
    elif gap > 0:
        gap_sum = record.last_seen - record.first_seen
        record.long_gap_count += gap * float(record.gap_count) > 3.0 * gap_sum
        record.gap_count += 1
        record.second_longest_gap = max(record.second_longest_gap, min(gap, record.longest_gap))
        record.longest_gap = max(record.longest_gap, gap)
    if record.reported:
        record.reported, record.resumed_at = False, contact_time
    record.last_seen = contact_time
    _update_timeout(record, trait, on_change)


@compile_kernel(cache=True, inline="always")
def _record_expiry(record: Any, trait: Any) -> None:
    """A stale notice ends the validity of a value sent on change, so its timeout applies."""
    if not (record.timeout or record.reported):
        _update_timeout(record, trait, False)
    record.expired = True


@compile_kernel(cache=True)
def _discount_dropout(latest: Records, dropout: int) -> None:
    """Postpone, once per sample, the deadlines that a `dropout` of the whole source would miss."""
    for column in range(len(latest)):
        record = latest[column]
        if record.timeout < dropout and record.deadline == record.last_seen + record.timeout:
            record.deadline += dropout


@compile_kernel(cache=True)
def _update_timeouts(columns: Ints, latest: Records, traits: Records) -> None:
    for column in columns:
        _update_timeout(latest[column], traits[column], False)


@compile_kernel(cache=True, inline="always")
def _update_timeout(record: Any, trait: Any, on_change: bool) -> None:
    """`on_change` is the sample's flag, which the channel's setting overrides."""
    record.timeout, record.deadline = trait.stale_after, FOREVER
    if record.timeout:
        record.deadline = record.last_seen + record.timeout
    elif (
        record.gap_count
        and (trait.on_change == 0 or (trait.on_change < 0 and not on_change))
        and record.long_gap_count <= _REGULAR_MAX_LONG_GAP_FRACTION * record.gap_count
    ):
        observed_duration = record.last_seen - record.first_seen
        mean_gap_timeout = int(
            _TIMEOUT_MEAN_GAPS * min(observed_duration / record.gap_count, 400.0 * DAY)
        )
        # The longest gap is ignored, because it may have been an outage.
        record.timeout = max(mean_gap_timeout, 3 * record.second_longest_gap, _MIN_TIMEOUT)
        if (
            trait.monitored
            and record.gap_count >= _REGULAR_MIN_GAPS
            and observed_duration >= _REGULAR_MIN_DURATION
        ):
            record.deadline = record.last_seen + record.timeout
