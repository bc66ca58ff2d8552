import math
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from midwatch.daemon.web.chart import build_chart
from midwatch.daemon.web.series import BUCKET_COUNT, Downsampler
from midwatch.engine.settings.channel_schema import ChannelSettings
from midwatch.engine.telemetry.samples import INVALID, Samples
from midwatch.engine.times import HOUR, SECOND, format_time


@given(st.lists(st.tuples(st.integers(0, 5000), st.integers(-3, 3)), max_size=300))
def test_downsampling_equals_a_naive_search_of_each_bucket(points):
    points = sorted((time // 40 * 40, value) for time, value in points)
    buckets = {}
    for index, (time, _) in enumerate(points):
        buckets.setdefault(time // (60_000 // BUCKET_COUNT + 1), []).append(index)
    expected = {
        select(indices, key=lambda index: points[index][1])
        for indices in buckets.values()
        for select in (min, max)
    }
    time, value = np.array(points, np.int64).reshape(-1, 2).T
    assert Downsampler(0, 60_000).add_block(time, value.astype(float)).tolist() == sorted(expected)


def build_series(samples, onset, *time_range, **settings):
    def read_history(source, channels, start, end):
        selected = samples[(samples.time >= start) & (samples.time < end)]
        return (selected[index : index + 7000] for index in range(0, len(selected), 7000))

    status = SimpleNamespace(name="K7", step=20 * SECOND, time=int(samples.time[-1]), channels=[])
    proxy = SimpleNamespace(
        get_source_status=lambda name: status,
        read_history=read_history,
        build_channel_resolver=lambda source: lambda name: ChannelSettings(**settings),
        read_traces=lambda *arguments: [],
    )
    times = dict.fromkeys(("start", "detected_at", "end"), format_time(onset))
    episode = SimpleNamespace(source="K7", channels=["volts"], **times)
    return build_chart(proxy, episode, 0, *time_range).channels[0]


def test_chart_includes_an_earlier_pass():
    time = np.concatenate([hour * HOUR + np.arange(30) * 20 * SECOND for hour in (0, 40, 52)])
    series = build_series(Samples.from_table(["volts"], time, np.ones((90, 1))), 52 * HOUR)
    assert series.time[0] == 40 * 3_600_000


def test_downsampling_keeps_spikes_and_signal_gaps():
    time = np.arange(0, 3 * HOUR, SECOND // 10)
    time = time[(time < HOUR // 2) | (time > HOUR)]
    samples = Samples.from_table(["volts"], time, np.sin(time / HOUR)[:, None])
    samples.value[[50_001, 50_500]] = 9, 99
    samples.flags[50_500] = INVALID
    series = build_series(samples, 2 * HOUR)
    assert len(series.value) <= 2 * BUCKET_COUNT + 1
    assert np.nanmax(series.value) == 9
    (gap_index,) = [index for index, value in enumerate(series.value) if math.isnan(value)]
    assert series.time[gap_index + 1] - series.time[gap_index] >= 1_800_000
    assert (series.sample_count, series.unusable_count) == (len(time), 1)


def test_passes_shorter_than_a_bucket_are_not_joined_unless_sent_on_change():
    time = np.concatenate([day * 24 * HOUR + np.arange(30) * SECOND for day in range(20)])
    samples = Samples.from_table(["volts"], time, np.arange(len(time), dtype=float)[:, None])
    assert np.isnan(build_series(samples, 0, 0, int(time[-1])).value).sum() == 19
    assert not np.isnan(build_series(samples, 0, 0, int(time[-1]), on_change=True).value).any()


def test_series_has_its_limit_levels_with_their_conditions_and_its_state_names():
    samples = Samples.from_table(["volts"], np.arange(2) * SECOND, np.array([[1.0], [7.0]]))
    series = build_series(
        samples,
        0,
        enumeration={1: "ON", 2: "OFF"},
        limits={"low": 24, "mode_channel": "mode", "modes": {"SAFE": {"low": 22}}},
        contexts=[
            {"when": [{"channel": "sun", "value": "0"}], "limits": {"high": 9, "severity": "WATCH"}}
        ],
    )
    assert series.categories == [(1, "ON"), (7, "7")]
    assert [(limit.low, limit.high, limit.condition) for limit in series.limits] == [
        (24, None, None),
        (22, None, "mode == SAFE"),
        (None, 9, "sun == 0"),
    ]
