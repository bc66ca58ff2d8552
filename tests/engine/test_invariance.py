"""Messages do not depend on block sizes, restarts, duplicates, names or later samples."""

from dataclasses import replace
from functools import cache

import msgspec
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from midwatch.engine.telemetry.samples import INVALID, Samples
from midwatch.engine.times import format_time
from support.source_driver import (
    DAY,
    HOUR,
    SourceDriver,
    make_orbit_signal,
    make_samples,
    make_table,
    mask_interval,
)

LIMITS_BY_MODE = {
    "mode_channel": "mode",
    "modes": {"SAFE": {"high": 1}},
    "high": 6,
    "persistence": "2s",
}
LEARNED_SETTINGS = {"channels": {"temp": {"limits": {"high": 14}}}, "time": {"silent_after": "2h"}}


@cache
def make_mission_with_faults():
    seconds = np.arange(0, 5 * DAY, 120)
    seconds = seconds[~mask_interval(seconds, 2.6 * DAY, 3 * HOUR)]
    block = make_table(
        seconds,
        volts=make_orbit_signal(seconds)
        - 4 * mask_interval(seconds, 1.5 * DAY, 1800)
        + 3 * (seconds > 3.2 * DAY),
        temp=make_orbit_signal(seconds + 900, 1, 10) + 9 * mask_interval(seconds, 2.2 * DAY, 900),
        amps=np.where(
            mask_interval(seconds, 1.8 * DAY, 2 * HOUR), np.nan, make_orbit_signal(seconds, 2, 5)
        ),
        late=np.where(seconds > 1.3 * DAY, make_orbit_signal(seconds, 3), np.nan),
    )
    stray = make_samples((900 * DAY, "temp", 10.0))
    return Samples.from_blocks([block[:999], stray, block[999:]])


def get_comparable_messages(driver):
    """Return every message as a dict, with the score fields compared approximately."""
    approximate_keys = {"score", "threshold", "expected_low", "expected_high"}
    messages = sorted(
        driver.messages + driver.source.list_open_episodes(), key=lambda message: message.episode_id
    )
    return [
        {
            key: pytest.approx(value, rel=1e-4) if key in approximate_keys and value else value
            for key, value in msgspec.structs.asdict(message).items()
        }
        for message in messages
    ]


def run_source(block, configuration, cuts=(), restarts=(), duplicates=()):
    driver = SourceDriver(**configuration)
    edges = [0, *sorted(cuts), len(block)]
    for index in range(len(edges) - 1):
        driver.feed_samples(block[edges[max(index - (index in duplicates), 0)] : edges[index + 1]])
        if index in restarts:
            driver.restart_source()
    driver.finish_input()
    return driver


@cache
def run_single_block(detector):
    return run_source(make_mission_with_faults(), LEARNED_SETTINGS | {"detector": detector})


@pytest.mark.parametrize("detector", ["auto", "zscore"])
@pytest.mark.parametrize("seed", range(3))
def test_blocks_restarts_and_duplicates_change_no_message(detector, seed):
    random, block = np.random.default_rng(seed), make_mission_with_faults()
    cuts = random.integers(0, len(block), 150)
    restarts, duplicates = random.integers(0, 150, (2, 10))
    driver = run_source(
        block, LEARNED_SETTINGS | {"detector": detector}, cuts, restarts, duplicates
    )
    single_block = run_single_block(detector)
    assert {episode.change for episode in single_block.episodes} > {"limit", "stale", "silent"}
    assert (get_comparable_messages(driver), driver.activated_model_ids, driver.accepted_count) == (
        get_comparable_messages(single_block),
        single_block.activated_model_ids,
        len(block),
    )


def test_messages_do_not_depend_on_later_samples():
    block = make_mission_with_faults()
    cut = int(np.searchsorted(block.time[1000:], block.time[0] + int(2.5 * DAY * 1e9))) + 1000
    early = run_source(block[:cut], LEARNED_SETTINGS)
    opened = [message for message in run_single_block("auto").messages if message.state == "opened"]
    expected = [
        message
        for message in opened
        if message.detected_at <= format_time(int(block.time[cut - 1]))
    ]
    actual = [message for message in early.messages if message.state == "opened"]
    assert len(actual) >= 3
    assert sorted(episode.episode_id for episode in actual) == sorted(
        episode.episode_id for episode in expected
    )


def test_names_and_their_order_within_a_packet_change_nothing():
    block = make_mission_with_faults()
    block = block[block.time < block.time[-1] + 1]
    shuffled = block[np.lexsort((-block.channel, block.time))]
    renamed = replace(shuffled, names=[f"x{name[::-1]}" for name in block.names])
    first, second = (
        run_source(variant, {"detector": "cluster-lof"}).episodes for variant in (block, renamed)
    )
    assert first
    assert [
        (episode.detected_at, episode.end, f"x{episode.channel[::-1]}") for episode in first
    ] == [(episode.detected_at, episode.end, episode.channel) for episode in second]


GAPS = st.sampled_from([1, 1, 1, 1, 2, 30, -3, 400, 4000, -4000, 8 * HOUR, 90 * DAY, -90 * DAY])
PACKETS = st.tuples(
    GAPS,
    st.sampled_from([0.5, 4.0, 9.0, None]),
    st.sampled_from([28.0, 19.0, 40.0, "ERR", None]),
    st.sampled_from(["SAFE", "SCIENCE", None]),
    st.sampled_from([0, 0, 0, 0, INVALID]),
)


@settings(max_examples=60, phases=[Phase.generate])
@given(st.lists(PACKETS, min_size=20, max_size=60))
def test_any_stream_gives_the_same_episodes_in_one_block_or_per_packet(packets):
    channels = {"amps": {"limits": LIMITS_BY_MODE}, "volts": {"limits": {"low": 24, "high": 32}}}
    channels["volts"]["stale_after"] = "3s"
    configuration = {"channels": channels, "time": {"silent_after": "1h"}}
    rows, cuts, second, newest = [], [], 0, 0
    for number, (gap, *values, flags) in enumerate(packets):
        second += gap
        # A mode sent later for a past timestamp cannot be applied causally, so none is sent.
        values[2], newest = values[2] if second > newest else None, max(second, newest)
        sent = zip(("amps", "volts", "mode", "count"), (*values, float(number)), strict=True)
        rows += [
            (second + number / 1000, name, value, flags)
            for name, value in sent
            if value is not None
        ]
        cuts.append(len(rows))
    single_block, split_blocks = (
        run_source(make_samples(*rows), configuration),
        run_source(make_samples(*rows), configuration, cuts, cuts[::7]),
    )
    assert get_comparable_messages(split_blocks) == get_comparable_messages(single_block)
    assert split_blocks.outcomes == single_block.outcomes


@pytest.mark.parametrize("size", [60, 3000])
def test_expired_learned_episode_does_not_duplicate_a_later_limit_episode(size):
    seconds = np.arange(0, 3000 * 60, 60)
    volts = make_orbit_signal(seconds) + 3 * mask_interval(seconds, 30 * HOUR, 600)
    volts += 9 * mask_interval(seconds, 46 * HOUR, 600)
    driver = SourceDriver(
        detector="novelty",
        channels={"volts": {"limits": {"high": 34}}},
        training={"first_after": "26h"},
    )
    for start in range(0, len(seconds), size):
        driver.feed_samples(
            make_table(seconds[start : start + size], volts=volts[start : start + size])
        )
    assert [episode.detector for episode in driver.episodes] == ["novelty", "stated-limits"]
