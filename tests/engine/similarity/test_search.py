from dataclasses import replace

import numpy as np
import pytest

from midwatch.engine.errors import InputError
from midwatch.engine.settings.channel_schema import ChannelSettings
from midwatch.engine.similarity import matching
from midwatch.engine.similarity.result import Query
from midwatch.engine.telemetry.samples import INVALID, Samples
from midwatch.engine.times import HOUR, MINUTE, format_time, parse_time
from support.similarity import MemoryCorpus

ROW_COUNT = 20_000
TIME = np.arange(ROW_COUNT) * MINUTE
QUERY_ROW = 18_001
PULSE = np.sin(np.linspace(0.1, 3, 40))


def make_values(events=(), seed=0, orbit_amplitude=0.0, noise=0.02):
    """`events` maps a row to the shape that is added from there on."""
    values = 28 + orbit_amplitude * np.sin(2 * np.pi * np.arange(ROW_COUNT) / 95)
    values += np.random.default_rng(seed).normal(0, noise, ROW_COUNT)
    for row, shape in dict(events).items():
        values[row : row + len(shape)] += shape
    return values


def make_samples(time=TIME, **columns):
    return Samples.from_table(list(columns), time, np.column_stack(list(columns.values())))


def make_corpus(samples, length=40, time=TIME, **other_sources):
    query = Query("K7", "x", int(time[QUERY_ROW]), int(time[QUERY_ROW + length - 1]))
    return MemoryCorpus(query, {"K7": samples} | other_sources)


def get_rows(result, time=TIME):
    return [int(time.searchsorted(parse_time(match.start))) for match in result.matches]


def test_shape_and_size_both_count_and_the_level_does_not():
    values = make_values(
        {2000: 3 * PULSE, 5003: PULSE, 8000: -PULSE, 11_000: PULSE / 2, QUERY_ROW: PULSE}
    )
    values[4000:6000] -= 10
    result = make_corpus(make_samples(x=values)).find_similar(count=3)
    assert get_rows(result) == pytest.approx([5003, 11_000, 2000], abs=3)
    assert [match.size_ratio for match in result.matches] == pytest.approx([1, 0.5, 3], rel=0.1)
    similarities = [match.similarity for match in result.matches]
    assert similarities == pytest.approx([1, 0.8, 0.6], abs=0.07)  # 2k / (1 + k²) for size k.


@pytest.mark.parametrize("length", [1, 2, 7, 40, 333])
def test_an_exact_repeat_is_found_at_any_alignment(length):
    shape = np.random.default_rng(length).uniform(1, 2, length)
    rows = [2000, 4001, 6002, 8003]
    values = make_values(dict.fromkeys([*rows, QUERY_ROW], shape), noise=0)
    result = make_corpus(make_samples(x=values), length).find_similar()
    assert sorted(get_rows(result)) == pytest.approx(rows, abs=length // 20 + 3)
    assert min(match.similarity for match in result.matches) > 0.97


def test_the_shortlist_gives_the_same_matches_as_scoring_every_position(monkeypatch):
    random = np.random.default_rng(3)
    events = {row: random.uniform(0.3, 3) * PULSE for row in range(500, 17_000, 701)}
    corpus = make_corpus(make_samples(x=make_values(events | {QUERY_ROW: PULSE}, noise=0.2)))
    result = corpus.find_similar()
    monkeypatch.setattr(matching, "_CANDIDATES_PER_MATCH", ROW_COUNT)
    assert len(result.matches) == 5
    assert result == corpus.find_similar()


def test_a_spike_is_found_at_another_phase_of_a_larger_cycle():
    row = QUERY_ROW - 95 * 100 - 47
    values = make_values({row: [1.5], QUERY_ROW: [1.5]}, orbit_amplitude=2)
    assert get_rows(make_corpus(make_samples(x=values), 1).find_similar())[0] == pytest.approx(
        row, abs=3
    )


@pytest.mark.parametrize("fault", ["noise", "flatline", "drift", "pulse"])
def test_other_kinds_of_fault_are_found(fault):
    values, row = make_values(orbit_amplitude=0.5, noise=0.05), 7000
    for start in (row, QUERY_ROW):
        values[start : start + 400] = {
            "noise": values[start : start + 400] + np.random.default_rng(start).normal(0, 1, 400),
            "flatline": 28,
            "drift": values[start : start + 400] + np.linspace(0, 2, 400),
            "pulse": values[start : start + 400] + 2,
        }[fault]
    result = make_corpus(make_samples(x=values), 400).find_similar()
    assert get_rows(result)[0] == pytest.approx(row, abs=40)
    assert result.matches[0].similarity > 0.7


def test_only_earlier_intervals_match_unless_later_ones_are_requested():
    corpus = make_corpus(make_samples(x=make_values({QUERY_ROW: PULSE, 19_000: PULSE})))
    assert corpus.find_similar().matches == []
    assert get_rows(corpus.find_similar(include_later=True)) == pytest.approx([19_000], abs=3)


def test_an_event_in_progress_matches_the_beginning_of_an_earlier_one():
    values = make_values({3000: PULSE, QUERY_ROW: PULSE})
    samples = make_samples(x=values)[: QUERY_ROW + 20]
    result = make_corpus(samples, 20).find_similar()
    assert get_rows(result) == pytest.approx([3000], abs=3)
    assert result.matches[0].similarity > 0.9


def test_gaps_and_invalid_samples_are_no_evidence():
    step = np.ones(1000)
    values = make_values({3000: step, 6000: step, 9000: step, QUERY_ROW: step})
    samples = make_samples(x=values)
    samples.flags[9000:10_000] = INVALID
    time = TIME + 1000 * HOUR * (np.arange(ROW_COUNT) >= 3000)  # The step is across an outage.
    result = make_corpus(replace(samples, time=time), time=time).find_similar()
    assert get_rows(result, time) == pytest.approx([6000], abs=3)


def test_passes_at_irregular_times_are_compared_in_contact_time():
    gaps = np.random.default_rng(0).integers(2, 14, ROW_COUNT // 10) * HOUR
    time = TIME + gaps.cumsum().repeat(10)
    values = make_values({4001: PULSE, QUERY_ROW: PULSE})
    result = make_corpus(make_samples(time, x=values), time=time).find_similar()
    assert get_rows(result, time) == pytest.approx([4001], abs=3)
    assert result.matches[0].similarity > 0.9
    assert "passes" in result.notes[0]


def test_another_source_matches_at_its_own_rate_and_level():
    sibling = make_samples(x=make_values({6000: PULSE}, seed=1) + 5)[::2]
    own, unrelated = make_samples(x=make_values({QUERY_ROW: PULSE})), make_samples(y=make_values())
    result = make_corpus(own, K8=sibling, K9=unrelated, slow=sibling[::60]).find_similar()
    assert result.notes == ["Not searched, being sampled too slowly for this pattern: slow."]
    assert [match.source for match in result.matches] == ["K8"]
    assert get_rows(result) == pytest.approx([6000], abs=3)
    assert [item.source for item in result.searched] == ["K7", "K8"]


def make_modes(events, states):
    codes = np.full(ROW_COUNT, states.index("NOMINAL"), np.int32)
    for row, state in events.items():
        codes[row : row + 40] = states.index(state)
    return replace(make_samples(x=codes * 1.0), categories=states, category=codes)


def test_states_are_compared_by_name():
    own = make_modes({3000: "SLEW", QUERY_ROW: "SAFE"}, ["NOMINAL", "SAFE", "SLEW"])
    sibling = make_modes({5000: "SAFE", 9000: "SLEW"}, ["SAFE", "NOMINAL", "SLEW"])
    result = make_corpus(own, K8=sibling).find_similar()
    assert get_rows(result) == pytest.approx([5000], abs=3)
    assert (result.matches[0].similarity, result.matches[0].size_ratio) == (1, None)
    assert result.matches[0].series.categories == ["NOMINAL", "SAFE"]


def test_configured_state_codes_are_not_quantities():
    values = make_values({3000: np.full(40, 6), 9000: np.full(40, 7)}, noise=0)
    values[QUERY_ROW : QUERY_ROW + 40] += 7
    corpus = make_corpus(make_samples(x=values))
    assert len(corpus.find_similar().matches) == 2
    corpus.settings = ChannelSettings(kind="state")
    assert get_rows(corpus.find_similar()) == pytest.approx([9000], abs=3)


def test_only_channels_that_changed_are_listed():
    both, frozen = {5000: PULSE, QUERY_ROW: PULSE}, make_values(seed=5)
    frozen[QUERY_ROW - 5 :] = 28
    samples = make_samples(
        x=make_values(both),
        current=make_values(dict.fromkeys(both, -3 * PULSE), seed=1),
        only_earlier=make_values({5000: 9 * PULSE}, seed=2),
        orbital=make_values(seed=3, orbit_amplitude=20),
        noisy=make_values(seed=4, noise=3),
        counter=np.arange(ROW_COUNT) * 1.0,
        constant=np.full(ROW_COUNT, 0.1),
        frozen=frozen,
    )
    modes = replace(make_modes({5000: "SAFE"}, ["NOMINAL", "SAFE"]), names=["mode"])
    result = make_corpus(Samples.from_blocks([samples, modes])).find_similar()
    summaries = {change.channel: change.summary for change in result.query.changed_channels}
    assert summaries.keys() == {"current", "frozen"}
    assert summaries["frozen"] == "stopped varying, at 28"
    changes = result.matches[0].changed_channels
    assert [(change.channel, change.in_query) for change in changes] == [
        ("current", True),
        ("mode", False),
        ("only_earlier", False),
    ]
    assert changes[1].summary == "was SAFE"


def test_a_sudden_change_inside_the_daily_range_is_listed():
    daily = 5 * np.sin(2 * np.pi * (np.arange(ROW_COUNT) - QUERY_ROW + 360) / 1440)
    load = make_values({QUERY_ROW: np.full(40, -5)}, seed=1) + daily
    samples = make_samples(x=make_values({QUERY_ROW: PULSE}), load=load, daily=daily)
    (change,) = make_corpus(samples).find_similar().query.changed_channels
    assert change.channel == "load"
    assert change.summary.startswith("fell to 27.")


def test_a_routine_pattern_is_reported_as_such():
    result = make_corpus(make_samples(x=make_values(orbit_amplitude=1))).find_similar()
    assert "routine" in result.notes[0]


@pytest.mark.parametrize("row_count", [2, 3, 10, 60])
def test_a_very_short_history_has_no_match(row_count):
    values = np.r_[np.zeros(row_count - 1), 1]
    query = Query("K7", "x", *[int(TIME[row_count - 1])] * 2)
    result = MemoryCorpus(query, {"K7": make_samples(TIME[:row_count], x=values)}).find_similar()
    assert result.matches == []


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (Query("K7", "X", 0, HOUR), r"no channel 'X' \(nearest: 'x'\)"),
        (Query("K7", "x", -2 * HOUR, -HOUR), "has no valid sample .its history is from 1970-01-01"),
        (Query("K7", "x", 0, HOUR), "is constant at 28"),
    ],
)
def test_an_unusable_query_names_its_cause(query, message):
    with pytest.raises(InputError, match=message):
        MemoryCorpus(query, {"K7": make_samples(x=make_values(noise=0))}).find_similar()


def test_times_keep_their_nanoseconds():
    for timestamp in (1_900_000_000_123_456_789, -1, 120):
        assert parse_time(format_time(timestamp)) == timestamp
    assert parse_time(" 1970-01-01 03:00+02:00") == parse_time("1970-01-01 01:00 utc") == HOUR
