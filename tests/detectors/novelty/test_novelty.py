"""Behaviour of `novelty` beyond the conformance suite, at one sample a minute."""

from dataclasses import replace

import numpy as np
import pytest

from midwatch.detectors import novelty
from midwatch.detectors.protocol import ChangeType, ChannelKind, Layout, Rows
from support import naive_novelty
from support.detector_streams import START

MINUTE = 60 * 10**9
HOUR, DAY, ORBIT = 60, 1440, 95
ONSET = 6 * DAY
FAULT = slice(ONSET, ONSET + 5 * HOUR)


def generate_wave(length=8 * DAY, seed=0, period=ORBIT):
    noise = np.random.default_rng(seed).normal(0, 0.02, length)
    return 20 + np.sin(2 * np.pi * np.arange(length) / period) + noise


def score(*columns, kinds=None, inputs=(), received=None, step=MINUTE, state=None):
    values = np.column_stack(columns).astype(float)
    index = np.arange(len(values)) if received is None else np.flatnonzero(received)
    after_gap = np.diff(index, prepend=-9) > 1
    rows = Rows(START + index * step, values[index], ~np.isnan(values[index]), after_gap)
    width = np.arange(values.shape[1])
    column_kinds = np.array(
        [(kinds or {}).get(column, ChannelKind.NUMBER) for column in width], np.int8
    )
    model = novelty.Novelty(Layout(step, column_kinds, ~np.isin(width, inputs)))
    scores = model.score(rows, {} if state is None else state)
    total = np.zeros(len(values))
    total[index] = scores.total
    return replace(scores, total=total)


def find_onsets(scores, within=6 * HOUR):
    alarmed = np.flatnonzero(scores.total > novelty.FLOOR)
    return alarmed[np.diff(alarmed, prepend=-within) >= within].tolist()


def assert_alarms_once(scores, span=FAULT):
    (onset,) = find_onsets(scores)
    assert span.start <= onset < span.stop


FAULTS = {
    ChangeType.SPIKE: lambda part: part + 4 * (np.arange(len(part)) == 0),
    ChangeType.STEP: lambda part: part + 3,
    ChangeType.RAMP: lambda part: part + np.linspace(0, 4, len(part)),
    ChangeType.NOISE: lambda part: part + np.random.default_rng(1).normal(0, 0.25, len(part)),
    ChangeType.PERIOD: lambda part: generate_wave(ONSET + len(part), period=ORBIT / 3)[ONSET:],
    ChangeType.STUCK: lambda part: np.full(len(part), part[0]),
    ChangeType.QUIET: lambda part: generate_wave(len(part), period=np.inf),
}


@pytest.mark.parametrize("change", FAULTS, ids=lambda change: change.name)
def test_each_fault_type_alarms_once_and_is_classified(change):
    values = generate_wave()
    span = slice(65 * ORBIT, 68 * ORBIT)  # From one crossing of the mean to another.
    healthy = values[span].copy()
    values[span] = FAULTS[change](healthy)
    if change == ChangeType.PERIOD:
        values[span] = generate_wave(len(healthy), period=ORBIT / 3)
    scores = score(values)
    assert_alarms_once(scores, span)
    assert change in scores.change[scores.total > novelty.FLOOR, 0]


@pytest.mark.parametrize("frequency_ratio", [0, 0.4, 2.5])
@pytest.mark.parametrize("step", [10, 60, 300])
def test_an_orbit_that_is_lost_or_off_its_period_alarms_at_any_sample_rate(step, frequency_ratio):
    orbit = ORBIT * 60 / step
    frequency_ratios, span = np.ones(round(80 * orbit)), slice(round(70 * orbit), round(74 * orbit))
    frequency_ratios[span] = frequency_ratio
    values = np.sin(2 * np.pi * frequency_ratios.cumsum() / orbit) + generate_wave(
        len(frequency_ratios), period=np.inf
    )
    total = score(values, step=step * 10**9).total
    assert span.start <= np.argmax(total > novelty.FLOOR) < span.stop


def test_a_spike_stops_scoring_when_it_is_over():
    values = generate_wave()
    values[ONSET] += 100
    total = score(values).total
    assert total[ONSET] > 50
    assert total[ONSET + 2 :].max() < 5
    assert total[ONSET + 15 :].max() < novelty.FLOOR


def test_warmup_ends_within_hours():
    values, state = generate_wave(5 * HOUR), {}
    score(values[: 2 * HOUR], state=state)
    assert not novelty.get_warm_columns(state).any()
    values[4 * HOUR :] += 20
    state = {}
    assert find_onsets(score(values, state=state)) == [4 * HOUR]
    assert novelty.get_warm_columns(state).all()


def test_a_passing_fault_does_not_become_normal():
    values, starts = generate_wave(16 * DAY), [4 * DAY, 7 * DAY, 10 * DAY, 13 * DAY]
    for start in starts:
        values[start : start + HOUR] += 5
    assert find_onsets(score(values)) == starts


def test_a_huge_fault_does_not_hide_a_small_one_next_day():
    values = generate_wave()
    values[5 * DAY : 5 * DAY + HOUR] += 1e6
    values[FAULT] += 3
    assert find_onsets(score(values)) == [5 * DAY, ONSET]


@pytest.mark.parametrize(
    "change", [ChangeType.STEP, ChangeType.NOISE, ChangeType.STUCK, ChangeType.QUIET]
)
def test_lasting_change_alarms_once_and_monitoring_continues(change):
    values = generate_wave(30 * DAY)
    values[ONSET:] = FAULTS[change](values[ONSET:])
    values[25 * DAY] += 10
    first, second = find_onsets(score(values))
    assert ONSET <= first < ONSET + 5 * HOUR
    assert second == 25 * DAY


def test_the_end_of_a_long_fault_is_no_second_fault():
    values = generate_wave(12 * DAY)
    values[ONSET : ONSET + 2 * DAY] += 8
    assert_alarms_once(score(values))


def test_drift_is_followed():
    values = generate_wave(60 * DAY) + np.linspace(0, 6, 60 * DAY)
    values[59 * DAY] += 5
    assert find_onsets(score(values)) == [59 * DAY]


@pytest.mark.parametrize("modulus", [256, 1000, 65_536, 86_400])
def test_counter_wraparound_is_nominal_and_rate_change_alarms(modulus):
    rises = np.random.default_rng(0).integers(14, 17, 8 * DAY)
    assert not find_onsets(score(rises.cumsum() % modulus))
    rises[FAULT] *= 3
    scores = score(rises.cumsum() % modulus)
    assert_alarms_once(scores)
    assert scores.change[ONSET + 5, 0] == ChangeType.RATE
    expected_next = rises[:ONSET].sum() % modulus + 15
    assert scores.expected_low[ONSET, 0] <= expected_next <= scores.expected_high[ONSET, 0]


def test_a_counter_that_restarts_alarms():
    count = np.arange(8 * DAY) * 3
    count[ONSET:] -= count[ONSET]
    assert find_onsets(score(count + 5)) == [ONSET]


def test_a_rare_state_alarms_again_and_familiar_ones_never_do():
    mode = np.random.default_rng(0).integers(0, 3, 12 * DAY // 20).repeat(20)
    mode[FAULT] = mode[9 * DAY : 9 * DAY + HOUR] = 7
    scores = score(mode, kinds={0: ChannelKind.STATE})
    assert find_onsets(scores) == [ONSET, 9 * DAY]
    assert scores.change[ONSET, 0] == ChangeType.NEW_STATE


@pytest.mark.parametrize("kind", [ChannelKind.COMMAND, ChannelKind.STATE])
def test_input_suppresses_only_its_own_effect(kind):
    values, cause = generate_wave(14 * DAY), np.zeros(14 * DAY)
    for day, size, commanded in [(4, 9, 1), (6, 9, 1), (8, 9, 1), (10, 9, 0), (12, 90, 1)]:
        cause[day * DAY - 2 : day * DAY + (30 if kind == ChannelKind.STATE else -1)] = commanded
        values[day * DAY : day * DAY + 30] += size
    scores = score(values, cause, kinds={1: kind}, inputs=[1])
    assert find_onsets(scores) == [4 * DAY, 10 * DAY, 12 * DAY]


def test_routine_command_does_not_suppress_a_fault_that_it_once_preceded():
    values, command = generate_wave(), np.arange(8 * DAY) % 120 == 0
    values[[4 * DAY + 1, ONSET + 1]] += 9
    scores = score(values, command, kinds={1: ChannelKind.COMMAND}, inputs=[1])
    assert find_onsets(scores) == [4 * DAY + 1, ONSET + 1]


def test_one_gross_fault_among_a_thousand_quiet_channels():
    columns = [generate_wave(3 * DAY, seed, 60 + seed % 70) for seed in range(1000)]
    columns[400][2 * DAY : 2 * DAY + 5] += 10
    scores = score(*columns)
    assert find_onsets(scores) == [2 * DAY]
    assert scores.channels[2 * DAY].argmax() == 400


def score_small_offsets(columns, count):
    """The source's highest score when the first few channels rise a little, all at once."""
    for column in columns[:count]:
        column[FAULT] += 0.5
    return score(*columns).total[FAULT].max()


def test_agreement_counts_for_less_among_more_channels():
    def generate_independent(count):
        return [generate_wave(seed=seed, period=61 + 3.7 * seed % 90) for seed in range(count)]

    assert score_small_offsets(generate_independent(500), 6) < 0.65 * score_small_offsets(
        generate_independent(25), 6
    )


def test_short_passes_are_watched_and_their_edges_are_not_faults():
    values, received = generate_wave(40 * DAY), np.arange(40 * DAY) % 288 < 6
    values[30 * DAY + 3] += 8
    assert find_onsets(score(values, received=received)) == [30 * DAY + 3]


def test_source_with_short_passes_warms_up_within_days():
    values, received = generate_wave(6 * DAY), np.arange(6 * DAY) % 288 < 8
    values[4 * DAY + 3] += 20
    assert find_onsets(score(values, received=received)) == [4 * DAY + 3]


def test_lasting_change_across_passes_alarms_once():
    values, received = generate_wave(40 * DAY), np.arange(40 * DAY) % 480 < 10
    values[20 * DAY :] += 8
    assert find_onsets(score(values, received=received)) == [20 * DAY]


def test_a_channel_that_joins_later_leaves_the_others_as_they_were():
    first, state = generate_wave(2 * DAY), {}
    rows = Rows(START + np.arange(2 * DAY) * MINUTE, np.c_[first, first], *[None] * 2)
    rows = replace(rows, fresh=np.ones((2 * DAY, 2), bool), after_gap=np.arange(2 * DAY) == 0)
    layout = Layout(MINUTE, np.zeros(2, np.int8), np.ones(2, bool))
    narrow = np.array([0])
    novelty.Novelty(layout.select_columns(narrow)).score(rows[:DAY].select_columns(narrow), state)
    later = novelty.Novelty(layout).score(rows[DAY:], state)
    joined = score(first, np.where(np.arange(2 * DAY) < DAY, np.nan, first))
    np.testing.assert_array_equal(later.channels, joined.channels[DAY:])
    assert novelty.get_warm_columns(state).all()
    assert sum(array.nbytes for array in state.values()) < 2 * 11_000


def test_scores_match_the_naive_reference():
    generator = np.random.default_rng(3)
    columns = [generate_wave(1500, seed, 17 + 6.3 * seed) for seed in range(3)]
    columns[1] += generator.standard_t(3, 1500) / 8
    columns[2][1300:1304] = columns[2][1300]
    columns[0][-1] += 5
    values, step = np.column_stack(columns), 5 * MINUTE
    rows = Rows(START + np.arange(1500) * step, values, values > 0, np.arange(1500) == 0)
    layout, state = Layout(step, np.zeros(3, np.int8), np.ones(3, bool)), {}
    actual = novelty.Novelty(layout, naive_novelty.CONSTANTS).score(rows, state).total
    np.testing.assert_allclose(actual, naive_novelty.score_naively(values, step), 2e-3, 2e-3)
    assert actual[-1] > novelty.FLOOR
    assert state["source"]["routine_levels"].max() > 1


def test_glitches_become_routine_for_the_whole_source_and_a_sustained_fault_still_alarms():
    step, day = 15 * MINUTE, 96
    columns = [generate_wave(600 * day, seed, 37 + 1.3 * seed) for seed in range(9)]
    columns[8][580 * day] += 1
    columns[4][590 * day : 590 * day + 12] += 3
    assert find_onsets(score(*columns, step=step), day) == [580 * day, 590 * day]
    # Channel 8 has none of these glitches, and they end half a year before its own.
    for index, row in enumerate(range(30 * day, 400 * day, 5 * day)):
        columns[index % 8][row] += 3
    days = [onset // day for onset in find_onsets(score(*columns, step=step), day)]
    assert days[0] == 30
    assert [onset_day for onset_day in days if onset_day > 200] == [590]


def test_a_fault_that_recurs_every_three_days_alarms_every_time():
    values, starts = generate_wave(100 * DAY), range(40 * DAY, 100 * DAY, 3 * DAY + 190)
    for start in starts:
        values[start : start + 20] += 3
    others = [generate_wave(100 * DAY, seed, 61 + 7 * seed) for seed in range(1, 6)]
    onsets = find_onsets(score(values, *others))
    assert [onset // DAY for onset in onsets] == [s // DAY for s in starts]


def test_counters_and_an_uptime_are_recognised_across_passes_and_only_a_restart_alarms():
    minute, generator = np.arange(90 * DAY), np.random.default_rng(0)
    received = (minute % 290 < 8) & (minute // (9 * DAY) != 5)  # With an outage of nine days.
    restart = 290 * 400 + 100
    uptime = 60 * np.where(minute < restart, minute + 10**5, minute - restart)
    packets, clock = generator.poisson(3, len(minute)).cumsum(), 1.9e9 + 60.001 * minute
    state = {}
    temperature = np.rint(5 * generate_wave(len(minute)))
    scores = score(uptime, packets, clock, temperature, received=received, state=state)
    assert state["counters"]["is_counter"].tolist() == [True, True, True, False]
    assert find_onsets(scores) == [290 * 401]


def test_a_constant_channel_scores_nothing():
    assert not score(np.ones(30 * DAY)).total.any()


def test_routine_glitches_stay_routine_on_a_grid_with_another_step():
    step, day, state = 15 * MINUTE, 96, {}
    columns = [generate_wave(400 * day, seed, 37 + 1.3 * seed) for seed in range(8)]
    for index, row in enumerate(range(30 * day, 400 * day, 5 * day)):
        columns[index % 8][row] += 3
    score(*columns, step=step, state=state)
    values = generate_wave()
    values[ONSET] += 1
    assert find_onsets(score(values)) == [ONSET]
    assert find_onsets(score(values, state=novelty.extract_step_independent_state(state))) == []
