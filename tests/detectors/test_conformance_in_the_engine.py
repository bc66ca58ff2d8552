"""Every detector in the registry, under every threshold method, from samples to episodes."""

from itertools import pairwise
from typing import get_args

import numpy as np
import pytest

from midwatch.detectors.options import ThresholdMethod
from midwatch.detectors.registry import DETECTORS
from midwatch.engine.models.schedule import ReplayOptions
from midwatch.engine.offline import replay_blocks
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.source import Source
from midwatch.engine.storage.memory_history import MemoryHistory
from midwatch.engine.telemetry.samples import Samples
from support.detector_streams import FAST_OPTIONS, START, STEP, generate_orbit

TRAINING, FAULT, LENGTH = 1200, 1400, 1600
NAMES = ["a", "b", "c", "d"]


def generate_samples():
    values = generate_orbit(LENGTH)
    values[FAULT : FAULT + 40, 2] += 30
    values[1300:1310, 1] = np.nan
    return Samples.from_table(NAMES, START + STEP * np.arange(LENGTH), values)


def replay_messages(name, blocks, method=None):
    settings = EngineSettings(
        detector=name, detectors={name: FAST_OPTIONS.get(name, {})}, threshold={"method": method}
    )
    history = MemoryHistory(None)
    source = Source("sat", settings, history, ReplayOptions(split_time=START + STEP * TRAINING))
    reports = list(replay_blocks(source, history, blocks))
    assert not [problem for report in reports for problem in report.fit_problems]
    return [message for report in reports for message in report.messages]


@pytest.mark.parametrize("name", DETECTORS)
def test_block_size_does_not_change_episodes(name):
    samples = generate_samples()
    # Blocks of 13 samples end inside rows. Only the scored interval is split that finely.
    cuts = [0, *range(4 * TRAINING - 100, len(samples), 13), len(samples)]
    small_blocks = [samples[start:end] for start, end in pairwise(cuts)]

    def get_message_fields(blocks):
        return [
            (
                message.message_id,
                message.state,
                message.severity,
                message.start,
                message.detected_at,
                message.end,
                message.channels,
                message.value,
            )
            for message in replay_messages(name, blocks)
        ]

    expected = get_message_fields([samples])
    assert expected
    assert get_message_fields(small_blocks) == expected


@pytest.mark.parametrize("method", get_args(ThresholdMethod))
@pytest.mark.parametrize("name", DETECTORS)
def test_every_threshold_method_detects_a_fault(name, method):
    last = {
        message.episode_id: message
        for message in replay_messages(name, [generate_samples()], method)
    }

    def to_row_index(timestamp):
        return (np.datetime64(timestamp.removesuffix("Z"), "ns").astype(int) - START) // STEP

    covering = [
        message
        for message in last.values()
        if to_row_index(message.detected_at) < FAULT + 20 and to_row_index(message.end) >= FAULT
    ]
    if method in ("evt", "highest", "percentile"):
        # These let nominal rows alarm by design, and another channel's alarms are its own episode.
        covering = [message for message in covering if message.channel == "c"]
    assert [(message.detector, message.channel) for message in covering] == [(name, "c")]
