"""Drives a `Source` as the daemon does, and builds test telemetry for it."""

from collections import Counter

import numpy as np

from midwatch.engine.actions import Acknowledge, Mark
from midwatch.engine.models.bundle import Bundle
from midwatch.engine.models.schedule import ReplayOptions
from midwatch.engine.models.training import fit_bundle
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.source import Source
from midwatch.engine.storage.memory_history import MemoryHistory
from midwatch.engine.telemetry.samples import NO_CATEGORY, Samples
from midwatch.engine.times import SECOND, format_time

START = 1_900_000_800 * SECOND  # On the hour.
WALL_CLOCK_START = 1_800_000_000 * SECOND
HOUR, DAY = 3600, 86400


def to_timestamp(seconds):
    return START + round(seconds * SECOND)


def to_iso_time(seconds):
    return format_time(to_timestamp(seconds))


def make_samples(*rows):
    """Build samples from rows of (seconds, channel, number or category), with optional flags."""
    names = {name: code for code, name in enumerate(dict.fromkeys(row[1] for row in rows))}
    categories = list(dict.fromkeys(row[2] for row in rows if isinstance(row[2], str)))
    category_codes = [
        categories.index(row[2]) if isinstance(row[2], str) else NO_CATEGORY for row in rows
    ]
    return Samples(
        list(names),
        np.array([names[row[1]] for row in rows], np.int32),
        np.array([to_timestamp(row[0]) for row in rows], np.int64),
        np.array([np.nan if isinstance(row[2], str) else row[2] for row in rows], float),
        np.array([row[3] if len(row) > 3 else 0 for row in rows], np.uint8),
        categories,
        np.array(category_codes, np.int32) if categories else None,
    )


def make_table(seconds, **channels):
    values = np.column_stack(
        [np.broadcast_to(column, len(seconds)) for column in channels.values()]
    )
    time = START + np.rint(np.asarray(seconds) * SECOND).astype(np.int64)
    return Samples.from_table(list(channels), time, values.astype(float))


def make_orbit_signal(seconds, seed=0, level=28.0):
    noise = np.random.default_rng(seed).normal(0, 0.02, len(seconds))
    return level + 0.5 * np.sin(2 * np.pi * np.asarray(seconds) / 5400) + noise


def mask_interval(seconds, start, duration):
    return (seconds >= start) & (seconds < start + duration)


class SourceDriver:
    def __init__(self, *, auto_fit=True, trace_scores=False, **settings):
        self.settings = EngineSettings.model_validate(settings)
        self.history = MemoryHistory()
        self.replay_options = ReplayOptions(trace_scores=trace_scores)
        self.source = Source("craft", self.settings, self.history, self.replay_options)
        self.auto_fit = auto_fit
        self.now = WALL_CLOCK_START
        self.stored_bundles = {}
        (
            self.messages,
            self.activated_model_ids,
            self.fit_problems,
            self.fit_requests,
            self.traces,
        ) = [], [], [], [], []
        self.accepted_count, self.outcomes = 0, Counter()

    def send(self, *rows):
        return self.feed_samples(make_samples(*rows))

    def feed_samples(self, block):
        self.source.feed_samples(block, self.now)
        return self.collect_messages()

    def advance_wall_clock(self, seconds):
        self.now += round(seconds * SECOND)
        self.source.advance_wall_clock(self.now)
        return self.collect_messages()

    def finish_input(self):
        self.source.finish_input()
        return self.collect_messages()

    def apply_action(self, action_type, **fields):
        self.source.apply_action(action_type(who="console 2", at=self.now, **fields))
        return self.collect_messages()

    def acknowledge(self, message):
        return self.apply_action(Acknowledge, episode_id=message.episode_id)

    def mark_episode(self, message, verdict, name=""):
        return self.apply_action(Mark, episode_id=message.episode_id, verdict=verdict, name=name)

    def fit(self):
        request = self.source.pending_fit
        self.fit_requests.append(request)
        result = fit_bundle(request, self.history)
        if isinstance(result, Bundle):
            self.stored_bundles[request.model_id] = result.to_bytes()
            result = self.load_bundle(request.model_id)
        self.source.deliver_fit_result(result)

    def load_bundle(self, model_id):
        return Bundle.from_bytes(self.stored_bundles[model_id])

    def restart_source(self, **settings):
        self.settings = EngineSettings.model_validate(settings) if settings else self.settings
        snapshot = self.source.to_snapshot()
        self.source = Source.from_snapshot(
            snapshot, self.settings, self.history, self.load_bundle, self.replay_options
        )
        return self.collect_messages()

    def collect_messages(self):
        """Run any pending fits if `auto_fit` is set, drain the source, and return its messages."""
        while self.auto_fit and self.source.pending_fit:
            self.fit()
        report = self.source.drain()
        self.messages += report.messages
        self.activated_model_ids += report.activated_model_ids
        self.fit_problems += report.fit_problems
        self.traces += report.traces
        self.accepted_count += report.accepted_count
        self.outcomes += report.outcomes
        return report.messages

    @property
    def episodes(self):
        """The latest message of each episode, in order of detection."""
        latest = {
            message.episode_id: message
            for message in self.messages + self.source.list_open_episodes()
        }
        return sorted(
            latest.values(), key=lambda message: (message.detected_at, message.episode_id)
        )

    def get_channel_status(self, name):
        return next(
            status
            for status in self.source.get_status(include_channels=True).channels
            if status.name == name
        )
