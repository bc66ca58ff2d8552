"""The daily statistics and their smoothing, against naive references."""

import numpy as np
import pytest
from scipy.stats import theilslopes

from midwatch.detectors.trends.accumulator import DAY_NANOSECONDS, DailyAccumulator, Statistic
from midwatch.detectors.trends.baseline import _find_periods
from midwatch.detectors.trends.slopes import Line, fit_line, forecast_crossing
from midwatch.detectors.trends.table import DailyTable, compute_quantile


def compute_second_row(days, value):
    """Return the row of day 1, whose triangle covers days 0 and 1."""
    accumulator, time = DailyAccumulator(), (days * DAY_NANOSECONDS).astype(np.int64)
    start, column = 0, np.zeros(len(time), np.int32)
    for _ in range(2):
        start += accumulator.add_samples(column[start:], time[start:], value[start:], 1)
        row = accumulator.finish_day(int(time[start]), np.zeros(1, bool))
    return row


def test_row_matches_weighted_averages():
    generator = np.random.default_rng(0)
    days = np.sort(generator.uniform(0, 2.1, 5000))
    value = 1e6 + generator.normal(0, 3, len(days))
    row, weights = compute_second_row(days, value), np.maximum(1 - np.abs(days - 1), 0)
    mean = np.average(value, weights=weights)
    assert row[Statistic.LEVEL] == np.float32(mean)
    variance = np.average((value - mean) ** 2, weights=weights)
    assert row[Statistic.AMPLITUDE] == pytest.approx(np.sqrt(variance), 1e-5)
    assert row[Statistic.NOISE] == pytest.approx(3, 0.05)
    in_day = value[(days >= 1) & (days < 2)].astype(np.float32)
    assert (row[Statistic.MIN], row[Statistic.MAX]) == (in_day.min(), in_day.max())


def test_orbit_does_not_leak_into_level():
    days = np.arange(0, 2.1, 1e-4)
    assert abs(compute_second_row(days, np.cos(2 * np.pi * 15.5 * days))[Statistic.LEVEL]) < 1e-3


def test_duty_cycle_of_channel_sent_on_change_is_weighted_by_time():
    days = np.sort(np.r_[np.arange(0, 2.1, 0.004), np.arange(0, 2.1, 0.004) + 0.001])
    row = compute_second_row(days, np.resize([1.0, 0.0], len(days)))
    assert row[Statistic.LEVEL] == pytest.approx(0.25, 0.01)


def test_counter_rate_ignores_wraps():
    days = np.arange(2100) / 1000
    row = compute_second_row(days, np.arange(2100) * 3.0 % 256)
    assert row[Statistic.RATE] == pytest.approx(3000)


def test_smoothing_matches_naive_medians():
    generator, table = np.random.default_rng(1), DailyTable()
    rows = {day: generator.normal(size=3).astype(np.float32) for day in generator.choice(90, 50)}
    for day, row in rows.items():
        row[generator.random(3) < 0.2] = np.nan
        table.set_row(day, row)
    for day, smoothed in enumerate(table.read_smoothed(np.arange(100), np.arange(3))):
        window = [rows[key] for key in sorted(rows) if day - 10 < key <= day][-5:]
        for series in range(3):
            values = [float(row[series]) for row in window if not np.isnan(row[series])]
            expected = np.median(values) if len(values) >= 3 else np.nan
            assert smoothed[series] == pytest.approx(expected, nan_ok=True)


def test_quantile_and_slope_match_libraries():
    values = np.random.default_rng(2).normal(size=(4, 20))
    line = fit_line(np.arange(20), values[0])
    assert line.slope == pytest.approx(theilslopes(values[0]).slope)
    values[values > 1] = np.nan
    assert compute_quantile(values, 0.9) == pytest.approx(np.nanquantile(values, 0.9, axis=1))


def test_crossing():
    assert forecast_crossing(Line(10, -1, 0.5), 4) == (6, 4, 12)
    assert forecast_crossing(Line(10, -1, 1), 4) == (6, 3, None)
    assert forecast_crossing(Line(10, 1, 0), 4) is None
    assert forecast_crossing(Line(10, -1e-3, 0), 4) is None


def test_a_constant_series_with_one_step_has_no_period():
    smoothed = np.zeros((5, 120))
    smoothed[:, 60:] = np.arange(1, 6)[:, None]
    assert not _find_periods(smoothed).any()
