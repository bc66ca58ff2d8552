"""Violations that are applied in bulk have the same outcome as when each is reported."""

from unittest.mock import patch

import numpy as np
import pytest

from midwatch.engine.actions import Shelve
from midwatch.engine.alarms import tracker
from midwatch.engine.episodes.registry import EpisodeRegistry
from midwatch.engine.times import NEVER, SECOND
from support.source_driver import HOUR, SourceDriver, make_orbit_signal, make_table, to_timestamp

STEP, FAULT_ROW, ROW_COUNT, BLOCK_ROWS = 300, 500, 800, 60
LEVELS = [{"low": 27, "high": 29, "severity": "WARNING"}, {"low": 24, "high": 32}]
SETTINGS = {
    "learned": {
        "detector": "limits",
        "training": {"first_after": "38h", "refit_on_change": False, "new_level_after": "5h"},
        "channels": {"b": {"subsystem": "power"}, "c": {"max_learned_severity": "WARNING"}},
    },
    "limit": {"channels": {"*": {"limits": LEVELS, "role": "excluded"}}},
}


def make_faulty_table(seed, fault_names):
    random, seconds = np.random.default_rng(seed), np.arange(ROW_COUNT) * STEP
    count = ROW_COUNT - FAULT_ROW
    faults = {
        "step": lambda: np.full(count, 5.0),
        "ramp": lambda: 2 + np.arange(count) * random.uniform(0.05, 0.5),
        "chatter": lambda: 5.0 * (random.random(count) < 0.6),
        "noise": lambda: random.normal(0, 4, count),
    }
    channels = {}
    for index, (channel, fault) in enumerate(zip("abcde", fault_names, strict=False)):
        channels[channel] = make_orbit_signal(seconds, seed + index)
        channels[channel][FAULT_ROW:] += faults[fault]()
    return make_table(seconds, **channels), len(channels)


def run_with_actions(kind, seed):
    table, width = make_faulty_table(seed, ["ramp", "noise", "ramp", "chatter", "step"])
    driver = SourceDriver(**SETTINGS[kind])
    driver.now = to_timestamp(0)
    if seed % 2:
        start = to_timestamp(FAULT_ROW * STEP + 6 * HOUR)
        driver.apply_action(Shelve, shelf_id="window", start=start, until=start + 7 * HOUR * SECOND)
    for start in range(0, len(table), BLOCK_ROWS * width):
        block = table[start : start + BLOCK_ROWS * width]
        driver.now = int(block.time[-1])
        if messages := driver.feed_samples(block):
            driver.acknowledge(messages[0])
    state = driver.source._state
    return driver.messages, state.registry.episodes, state.pipeline.episode_statistics


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", SETTINGS)
def test_bulk_violations_give_the_same_messages_and_state(kind, seed, monkeypatch):
    monkeypatch.setattr(tracker, "_MAX_CHUNK_CELLS", 100)
    actual = run_with_actions(kind, seed)
    monkeypatch.setattr(EpisodeRegistry, "find_extension_deadline", lambda *_: NEVER)
    expected = run_with_actions(kind, seed)
    assert max(message.notification for message in expected[0]) > 3
    assert any(message.shelved for message in expected[0]) == bool(seed % 2)
    assert actual == expected


@pytest.mark.parametrize("fault", ["step", "ramp", "chatter"])
@pytest.mark.parametrize("kind", SETTINGS)
def test_a_long_violation_is_reported_for_few_of_its_samples(kind, fault):
    driver, (table, _) = SourceDriver(**SETTINGS[kind]), make_faulty_table(0, [fault])
    report = EpisodeRegistry.report_violation
    with patch.object(EpisodeRegistry, "report_violation", autospec=True) as spy:
        spy.side_effect = report
        driver.feed_samples(table)
    [episode] = driver.source._state.registry.episodes.values()
    assert episode.end >= to_timestamp((ROW_COUNT - 10) * STEP)
    assert spy.call_count < (ROW_COUNT - FAULT_ROW) / 5
