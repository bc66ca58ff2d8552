"""Checks each `recovered` against the raw samples, using none of the engine's alarm code.

The samples just before the announcement are compared with the month before the episode, cut into
pieces of the same length.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from midwatch.engine.message import EpisodeMessage
from midwatch.engine.offline import replay_blocks
from midwatch.engine.source import Source
from midwatch.engine.storage.memory_history import MemoryHistory
from midwatch.engine.telemetry.samples import Samples

REFERENCE_DURATION, RECENT_DURATION = pd.Timedelta(days=30), pd.Timedelta(hours=4)
MIN_SAMPLE_COUNT = 16
MAX_BEHAVIOUR_FACTOR = 1.5


class Announcement(NamedTuple):
    time: pd.Timestamp  # Of the newest sample that the engine had received.
    message: EpisodeMessage


def replay_announcements(samples, settings):
    """Return every message with its time. `samples` is fed one hour at a time."""
    history = MemoryHistory(settings.training.window)
    edges = [0, *(np.flatnonzero(np.diff(samples.time // (3600 * 10**9))) + 1), len(samples)]
    blocks = [samples[start:stop] for start, stop in pairwise(edges)]
    reports = replay_blocks(Source("craft", settings, history), history, blocks)
    return [
        Announcement(pd.Timestamp(block.time[-1], tz="UTC"), message)
        for block, report in zip([*blocks, blocks[-1]], reports, strict=True)
        for message in report.messages
    ]


def read_samples(archive):
    (source,) = archive.sources
    return Samples.from_blocks(list(archive.read_blocks(source)))


def find_false_recoveries(samples, announcements):
    """Return a description of each learned `recovered` that `samples` contradict."""
    values = samples.value
    if samples.category is not None:
        values = np.where(np.isnan(values), samples.category, values)
    table = pd.Series(values, pd.to_datetime(samples.time, utc=True))
    descriptions = []
    for time, message in announcements:
        if message.close_reason != "recovered" or message.score is None:
            continue
        start = pd.Timestamp(message.start)
        for channel in message.channels:
            series = table[samples.channel == samples.names.index(channel)].dropna().sort_index()
            series = series[~series.index.duplicated()][:time]
            reference = series[start - REFERENCE_DURATION : start].to_numpy()[:-1]
            after = series[series.index > pd.Timestamp(message.end)]
            count = max(len(after[time - RECENT_DURATION :]), MIN_SAMPLE_COUNT)
            if reason := find_contradiction(reference, after.to_numpy()[-count:]):
                descriptions.append(f"{time:%F %R} {channel} {reason}: {message.summary}")
    return descriptions


def find_contradiction(reference, recent):
    if not len(reference) or not len(recent):
        return "has no samples to compare"
    changes = np.diff(reference)
    if np.ptp(recent) == 0 and len(recent) >= MIN_SAMPLE_COUNT and np.mean(changes != 0) > 0.25:
        return f"is constant at {recent[0]:g}"
    if (changes > 0).sum() > 10 * max((changes < 0).sum(), 1):
        return None  # A counter's level is never as before.
    margin = 0.25 * np.ptp(reference)
    if not reference.min() - margin <= np.median(recent) <= reference.max() + margin:
        return f"is at {np.median(recent):g}, outside {reference.min():g} to {reference.max():g}"
    if len(reference) < 4 * len(recent) or len(recent) < MIN_SAMPLE_COUNT:
        return None
    pieces = np.lib.stride_tricks.sliding_window_view(reference, len(recent))
    means, margin = pieces.mean(axis=1), 0.5 * pieces.std(axis=1).max()
    if not means.min() - margin <= recent.mean() <= means.max() + margin:
        return f"has a mean of {recent.mean():g}"
    measures = {
        "amplitude": lambda values: values.std(axis=-1),
        "noise": lambda values: np.abs(np.diff(values)).mean(axis=-1),
    }
    for name, measure in measures.items():
        low, high = measure(pieces).min(), measure(pieces).max()
        if not low / MAX_BEHAVIOUR_FACTOR <= measure(recent) <= high * MAX_BEHAVIOUR_FACTOR:
            return f"has {name} {measure(recent):g}, outside {low:g} to {high:g}"
    return None
