"""Configured limits, checked on every raw sample. Each channel has its own episodes.

`limit_kernel` decides when a channel is in violation. This module feeds it, and reports its events
to the episode registry.
"""

from collections.abc import Callable

import msgspec
import numpy as np

from midwatch.detectors.protocol import Bools, Ints
from midwatch.engine.checks import limit_kernel as kernel
from midwatch.engine.checks.limit_readings import build_reading
from midwatch.engine.checks.limit_rules import NO_SELECTOR, LimitRules
from midwatch.engine.checks.limit_runs import RunFilter
from midwatch.engine.episodes.episode import Episode, Reading
from midwatch.engine.episodes.registry import EpisodeRegistry
from midwatch.engine.episodes.state_machine import Condition
from midwatch.engine.message import SEVERITIES, CloseReason, Severity
from midwatch.engine.telemetry.clock import LiveBatch
from midwatch.engine.telemetry.encoded_batch import EncodedBatch, Records, extend_records
from midwatch.engine.telemetry.samples import ON_CHANGE
from midwatch.engine.times import FOREVER, NEVER

_EVENT_BUFFER_SIZE = 4096
_ANY_SLOT = -1  # The key of a slot upgraded from format 1, where a channel had one rule.
_NO_VARIANTS = np.zeros(0, np.int64)
_NO_CHANGES = np.zeros((0, 3), np.int64)


def _create_source_record() -> Records:
    records = np.zeros(0, kernel.SOURCE_DTYPE)
    return extend_records(records, 1, clock=NEVER, earliest_deadline=FOREVER)


class LimitState(msgspec.Struct):
    epoch: int = 0
    source: Records = msgspec.field(default_factory=_create_source_record)
    channels: Records = msgspec.field(default_factory=lambda: np.zeros(0, kernel.CHANNEL_DTYPE))
    deadlines: Ints = msgspec.field(default_factory=lambda: np.zeros(0, np.int64))
    slots: Records = msgspec.field(default_factory=lambda: np.zeros(0, kernel.SLOT_DTYPE))
    episodes: dict[int, str] = {}  # By owner column.
    # By owner column: the id of an episode opened by a quarantined sample, and the contact time of
    # its last violation.
    quarantine_episodes: dict[int, tuple[str, int]] = {}
    # Deferred samples, with clock and contact times, whose mode report usually has the same
    # timestamp but has not arrived yet.
    awaiting_mode: tuple[EncodedBatch, Ints, Ints] | None = None


class LimitCheck:
    def __init__(
        self,
        rules: LimitRules,
        registry: EpisodeRegistry,
        state: LimitState,
        group_within: int,
        *,
        playback: bool = False,
    ) -> None:
        self._rules, self._modes = rules, rules.modes
        self._registry = registry
        self._state = state
        self._group_within = group_within
        self._playback = playback
        self._run_filter = RunFilter(rules, registry, state.episodes)

    @property
    def epoch(self) -> int:
        return self._state.epoch

    def apply_settings(self, latest: EncodedBatch, clock: int | None, contact_time: int) -> None:
        """Re-evaluate the channels whose rules differ from those in the restored state.

        `latest` has the newest sample of each column, for those that had no rules. `clock` and
        `contact_time` are those of the source, which this check follows only while it has rules.
        """
        state, rules = self._state, self._rules
        if not len(state.channels):  # A migration leaves it without fields.
            state.channels, state.source = LimitState().channels, _create_source_record()
        if not (rules.is_configured or state.episodes or state.quarantine_episodes):
            state.slots, state.awaiting_mode = LimitState().slots, None
            state.channels["digest"], state.deadlines[:] = 0, FOREVER
            return
        # The stored slots are in the order of the previous settings.
        stored_slots, state.slots = state.slots, np.zeros(0, kernel.SLOT_DTYPE)
        stored_digests = state.channels["digest"].copy()
        self._extend_state()
        slot_indices = {key: index for index, key in enumerate(rules.slot_keys)}
        for slot in stored_slots:
            owner, key = int(slot["owner"]), int(slot["key"])
            if key == _ANY_SLOT and rules.columns["slot_count"][owner]:
                key = slot["key"] = rules.slot_keys[rules.columns["first_slot"][owner]][1]
            if (index := slot_indices.get((owner, key))) is not None:
                state.slots[index] = slot
        digests = rules.columns["digest"]
        changed = np.pad(stored_digests, (0, len(digests) - len(stored_digests))) != digests
        changed &= rules.columns["owner"] == np.arange(len(digests))
        state.channels["digest"] = digests
        for owner in {*state.episodes, *state.quarantine_episodes}:
            if not digests[owner]:
                self._close_channel_episodes(owner, "no_data")
        if changed.any():
            if clock is not None and state.awaiting_mode is None:
                state.source["clock"], state.source["contact_time"] = clock, contact_time
            self._reevaluate_channels(np.flatnonzero(changed), latest)

    def check_samples(self, live: LiveBatch) -> None:
        # Without limits, only the ON_CHANGE flags are needed, in case a reload adds some.
        if not (self._rules.is_configured or (live.batch.flags & ON_CHANGE).any()):
            return
        self._extend_state()
        self._process_samples(self._defer_awaiting_mode(live))
        for owner, (key, last_violation) in list(self._state.quarantine_episodes.items()):
            if live.contact_time[-1] - last_violation >= self._group_within:
                self._registry.close_episode(self._registry.episodes[key], "no_data")
                del self._state.quarantine_episodes[owner]

    def check_quarantined(self, batch: EncodedBatch, contact_time: int) -> None:
        """Alarm immediately. A quarantined sample never closes an episode or ends an alarm."""
        if not self._rules.is_configured:
            return
        self._extend_state()
        state, arrays = self._state, self._create_kernel_state(len(batch))
        variants = self._select_variants(batch)
        kernel.check_isolated_samples(
            arrays, batch.column, batch.time, batch.value, batch.flags, variants
        )
        for event in arrays.events[: arrays.event_count[0]]:
            owner = int(event["owner"])
            if owner in state.episodes:
                episode = self._registry.episodes[state.episodes[owner]]
                state.channels["in_alarm"][owner] = True
            elif owner in state.quarantine_episodes:
                episode = self._registry.episodes[state.quarantine_episodes[owner][0]]
            else:
                episode = self._open_episode(event)
            if owner not in state.episodes:
                state.quarantine_episodes[owner] = (episode.id, contact_time)
            confirmed_end = episode.end, episode.clock_offset
            readings, severity = [build_reading(self._rules, event)], self._get_severity(event)
            self._registry.report_violation(episode, int(event["time"]), readings, severity)
            episode.end, episode.clock_offset = confirmed_end  # The timestamp is not confirmed.

    def handle_idle_time(self, idle_time: int) -> bool:
        """Stop waiting for samples, after `idle_time` without any. Return True on any change."""
        state = self._state
        if awaiting := state.awaiting_mode:
            state.awaiting_mode = None
            self._process_samples(LiveBatch(*awaiting))
        source = state.source[0]
        until = int(source["elapsed"]) + idle_time + 1
        if source["earliest_deadline"] >= until or source["clock"] == NEVER:
            return awaiting is not None
        deadlines = state.deadlines.copy()
        self._run_kernel(lambda arrays: kernel.run_deadlines(arrays, until, True))
        return awaiting is not None or not np.array_equal(deadlines, state.deadlines)

    def start_epoch(self, epoch: int) -> None:
        """Continue after a clock reset. Episodes stay open, since the values are unaffected."""
        self.handle_idle_time(0)
        state = self._state
        state.epoch, state.source["clock"], state.channels["time"] = epoch, NEVER, NEVER
        state.slots["since"] = state.channels["unusable_since"] = FOREVER

    def reset(self, epoch: int) -> None:
        """Close all episodes, because later samples do not continue the earlier ones."""
        self.handle_idle_time(0)
        state = self._state
        for owner in [*state.episodes, *state.quarantine_episodes]:
            in_alarm = state.channels["in_alarm"][owner]
            self._close_channel_episodes(owner, "no_data" if in_alarm else "recovered")
        state.epoch, state.source = epoch, _create_source_record()
        state.channels, state.slots = state.channels[:0], state.slots[:0]
        state.deadlines = state.deadlines[:0]

    def get_checked_mask(self) -> Bools:
        """Return, by column, whether the channel has a rule that applies to its values."""
        if not self._rules.is_configured:
            return np.zeros(len(self._rules.channels), bool)
        self._extend_state()
        rules = self._rules
        columns, owners = rules.columns, rules.columns["owner"]
        is_numeric = ~rules.channels.traits["categorical"]
        has_names, has_numbers = np.zeros((2, len(columns)), bool)
        has_names[owners[~is_numeric]] = has_numbers[owners[is_numeric]] = True
        has_numbers |= self._state.channels["has_number"]
        has_numbers |= columns["expects_number"] & ~columns["is_state"]
        checked: Bools = (columns["accepts_names"] & has_names[owners]) | (
            columns["accepts_numbers"] & has_numbers[owners]
        )
        return checked

    def list_unchecked_channels(self) -> list[str]:
        """Return the channels that are configured by name with rules that cannot apply to them."""
        if not self._rules.is_configured:
            return []
        channels, unchecked = self._rules.channels, ~self.get_checked_mask()
        columns = np.flatnonzero(unchecked & (self._rules.columns["slot_count"] > 0)).tolist()
        names = dict.fromkeys(channels.names[column] for column in columns)
        return list(filter(channels.resolve_settings.has_exact_checks, names))

    def _extend_state(self) -> None:
        state, rules = self._state, self._rules
        rules.update_rules()
        if (known_count := len(state.channels)) < len(rules.columns):
            state.channels = extend_records(
                state.channels,
                len(rules.columns),
                time=NEVER,
                value=np.nan,
                delta=np.nan,
                rate=np.nan,
                current_variant=kernel.NO_VARIANT,
                reevaluate_at=FOREVER,
            )
            state.channels["digest"][known_count:] = rules.columns["digest"][known_count:]
            added = np.full(len(rules.columns) - known_count, FOREVER)
            state.deadlines = np.append(state.deadlines, added)
        if (known_count := len(state.slots)) < len(rules.slot_keys):
            state.slots = extend_records(state.slots, len(rules.slot_keys))
            added_slots = state.slots[known_count:]
            added_slots["owner"], added_slots["key"] = np.array(rules.slot_keys[known_count:]).T

    def _reevaluate_channels(self, owners: Ints, latest: EncodedBatch) -> None:
        state, rules = self._state, self._rules
        channels, source = state.channels, state.source[0]
        channels["variant"][owners], channels["current_variant"][owners] = 0, kernel.NO_VARIANT
        channels["is_idle"][owners], channels["reevaluate_at"][owners] = False, FOREVER
        state.deadlines[owners] = FOREVER
        latest = latest.sort_by_time()
        latest_owners = rules.columns["owner"][latest.column]
        is_newer = np.isin(latest_owners, owners) & (latest.time > channels["time"][latest_owners])
        seeded, latest = latest_owners[is_newer], latest[is_newer]
        channels["column"][seeded], channels["time"][seeded] = latest.column, latest.time
        channels["value"][seeded], channels["has_value"][seeded] = latest.value, True
        channels["last_seen"][seeded] = channels["advanced_to"][seeded] = source["elapsed"]
        owners = owners[rules.columns["slot_count"][owners] > 0]
        for owner in state.episodes.keys() & owners.tolist():
            self._resume_episode(owner)
        if source["clock"] == NEVER:
            return
        owners = owners[channels["has_value"][owners]]
        selectors = rules.columns["selector"][owners]
        selected = selectors != NO_SELECTOR
        channels["current_variant"][owners] = 0
        channels["current_variant"][owners[selected]] = self._modes.select_variants(
            selectors[selected], np.full(np.count_nonzero(selected), source["clock"])
        )
        self._run_kernel(
            lambda arrays: kernel.reevaluate_channels(arrays, owners),
            kernel.MAX_EVENTS_PER_STEP * len(owners),
        )

    def _resume_episode(self, owner: int) -> None:
        """Carry an open episode over to new rules, without waiting for their persistence."""
        state, config = self._state, self._rules.columns[owner]
        episode, channel = self._registry.episodes[state.episodes[owner]], state.channels[owner]
        in_alarm = episode.condition is Condition.VIOLATING
        if not channel["has_episode"]:  # The state was upgraded from format 1.
            channel["has_episode"], channel["in_alarm"] = True, in_alarm
            channel["quiet_duration"] = max(channel["time"] - episode.end, 0)
        slots = state.slots[config["first_slot"] :][: config["slot_count"]]
        if in_alarm and not slots["is_active"].any():
            slots["is_active"], slots["since"] = True, episode.start

    def _select_variants(self, batch: EncodedBatch) -> Ints:
        if not self._rules.owners_by_selector:
            return _NO_VARIANTS
        selectors = self._rules.columns["selector"][batch.column]
        variants, selected = np.zeros(len(batch), np.int64), selectors != NO_SELECTOR
        variants[selected] = self._modes.select_variants(selectors[selected], batch.time[selected])
        return variants

    def _list_variant_changes(self, live: LiveBatch) -> Ints:
        if not self._rules.owners_by_selector:
            return _NO_CHANGES
        parts = [_NO_CHANGES]
        for selector, indices, variants in self._modes.find_variant_changes(live):
            owners = np.array(self._rules.owners_by_selector[selector])
            rows = np.broadcast_arrays(indices[:, None], owners, variants[:, None])
            parts.append(np.stack(rows, axis=-1).reshape(-1, 3))
        changes = np.concatenate(parts)
        return changes[np.argsort(changes[:, 0], kind="stable")]

    def _defer_awaiting_mode(self, live: LiveBatch) -> LiveBatch:
        """Defer samples whose mode report, with the same timestamp, may still arrive."""
        state, rules, clock = self._state, self._rules, int(live.clock[-1])
        if awaiting := state.awaiting_mode:
            times = (np.append(awaiting[1], live.clock), np.append(awaiting[2], live.contact_time))
            live = LiveBatch(EncodedBatch.from_batches([awaiting[0], live.batch]), *times)
            state.awaiting_mode = None
        if self._playback or not rules.owners_by_selector:
            return live
        batch, owners = live.batch, rules.columns["owner"][live.batch.column]
        selectors = rules.columns["selector"][batch.column]
        newest = np.flatnonzero((selectors != NO_SELECTOR) & (batch.time == clock))
        if not len(newest):
            return live
        previous_time = state.channels["time"].copy()
        earlier = (selectors != NO_SELECTOR) & (batch.time < clock)
        np.maximum.at(previous_time, owners[earlier], batch.time[earlier])
        previous = previous_time[owners[newest]]
        reports = self._modes.find_last_reports(clock)[rules.selector_inputs[selectors[newest]]]
        is_awaiting = (reports == previous[:, None]).any(axis=1)
        if not len(deferred := newest[is_awaiting & (previous > NEVER) & (previous < clock)]):
            return live
        state.awaiting_mode = (batch[deferred], live.clock[deferred], live.contact_time[deferred])
        return live[np.delete(np.arange(len(batch)), deferred)]

    def _process_samples(self, live: LiveBatch) -> None:
        batch, start = live.batch, 0
        variants, changes = self._select_variants(batch), self._list_variant_changes(live)
        samples = (batch.column, batch.time, batch.value, batch.flags)

        def process_remaining(arrays: kernel.KernelState) -> bool:
            nonlocal start
            start = kernel.process_samples(
                arrays, *samples, live.clock, live.contact_time, variants, changes, start
            )
            return start == len(batch)

        self._run_kernel(process_remaining, len(batch))

    def _create_kernel_state(self, event_capacity: int) -> kernel.KernelState:
        state, rules, categories = self._state, self._rules, self._modes.categories
        return kernel.KernelState(
            state.source,
            state.channels,
            state.deadlines,
            state.slots,
            rules.columns,
            rules.rules,
            rules.states,
            categories.offsets,
            categories.states,
            self._group_within,
            np.empty(event_capacity, kernel.EVENT_DTYPE),
            np.zeros(1, np.int64),
        )

    def _run_kernel(
        self, function: Callable[[kernel.KernelState], bool], extra_capacity: int = 0
    ) -> None:
        """Call `function` and report its events, until it returns True."""
        capacity = _EVENT_BUFFER_SIZE + extra_capacity
        arrays, is_finished = self._create_kernel_state(capacity), False
        while not is_finished:
            arrays.event_count[0] = 0
            is_finished = function(arrays)
            if event_count := arrays.event_count[0]:
                self._report_events(arrays.events[:event_count])

    def _report_events(self, events: Records) -> None:
        for run in self._run_filter.select_runs(events):
            first = run[0]
            owner, kind = int(first["owner"]), int(first["kind"])
            if kind == kernel.NORMAL:
                if episode := self._registry.episodes.get(self._state.episodes.get(owner, "")):
                    self._registry.report_normal(episode, int(run[-1]["since"]))
            elif kind in (kernel.RECOVERED, kernel.NO_DATA):
                self._close_episode(owner, "recovered" if kind == kernel.RECOVERED else "no_data")
            else:
                reading = build_reading(self._rules, first)
                self._run_filter.record_reading(first, reading)
                self._report_violations(owner, run, reading)

    def _report_violations(self, owner: int, run: Records, first_reading: Reading) -> None:
        state, episodes = self._state, self._registry.episodes
        if owner not in state.episodes:
            if self._playback:
                if not len(run := self._drop_notified(run, first_reading)):
                    return
                first_reading = build_reading(self._rules, run[0])
            adopted = episodes.get(state.quarantine_episodes.get(owner, ("", 0))[0])
            if adopted and abs(adopted.detected_at - int(run[0]["time"])) < self._group_within:
                state.episodes[owner] = state.quarantine_episodes.pop(owner)[0]
            else:
                state.episodes[owner] = self._open_episode(run[0]).id
        episode = episodes[state.episodes[owner]]
        if episode.epoch == state.epoch:
            episode.start = min(episode.start, int(run[0]["since"]))
        self._registry.report_violations(
            episode,
            run["time"],
            run["magnitude"],
            lambda index: build_reading(self._rules, run[index]) if index else first_reading,
            self._get_severity(run[0]),
        )

    def _drop_notified(self, run: Records, reading: Reading) -> Records:
        """Return `run` from its first violation that no published episode covers."""
        time = run["time"]
        severity, is_covered = (
            SEVERITIES.index(self._get_severity(run[0])),
            np.zeros(len(run), bool),
        )
        for known in self._registry.get_episodes("limit", reading.channel or ""):
            is_current = known.epoch == self._state.epoch or known.is_open
            if is_current and SEVERITIES.index(known.severity) >= severity:
                # An acknowledgement does not cover a violation that began after the episode's.
                is_new = known.acknowledged and run[0]["since"] > known.end
                end = known.end + (0 if is_new else self._group_within)
                is_covered |= (
                    (known.start - self._group_within < time)
                    & (time < end)
                    & (run["magnitude"] <= known.get_escalation_threshold(reading))
                )
        return run[:0] if is_covered.all() else run[is_covered.argmin() :]

    def _get_severity(self, event: Records) -> Severity:
        return SEVERITIES[self._rules.rule_list[event["rule"]].severity]

    def _open_episode(self, event: Records) -> Episode:
        return self._registry.open_episode(
            "limit",
            [build_reading(self._rules, event)],
            self._get_severity(event),
            epoch=self._state.epoch,
            start=min(int(event["since"]), int(event["time"])),
            detected_at=int(event["time"]),
            playback=self._playback,
        )

    def _close_episode(self, owner: int, reason: CloseReason) -> None:
        if key := self._state.episodes.pop(owner, None):
            self._registry.close_episode(self._registry.episodes[key], reason)

    def _close_channel_episodes(self, owner: int, reason: CloseReason) -> None:
        state = self._state
        self._close_episode(owner, reason)
        state.channels["has_episode"][owner] = state.channels["in_alarm"][owner] = False
        if quarantined := state.quarantine_episodes.pop(owner, None):
            self._registry.close_episode(self._registry.episodes[quarantined[0]], "no_data")
