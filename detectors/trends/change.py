"""A sustained change of one series, measured against the baseline from before it began."""

import math
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from midwatch.detectors.protocol import Floats, Ints
from midwatch.detectors.trends.accumulator import STATISTIC_COUNT
from midwatch.detectors.trends.slopes import Line, fit_line
from midwatch.detectors.trends.table import SMOOTHING_ROWS, DailyTable

EndReason = Literal["recovered", "new_level", "no_data"]
# A deviation below this fraction of the threshold is no longer a deviation.
_RELEASE_FRACTION = 0.5
_SUSTAINED_ROWS = 4  # An event of two days affects three rows.
_RECOVERY_DAYS = 5
# A change that has not grown for a season is the channel's level, and must not hide the next one.
NEW_LEVEL_DAYS = 90
_NO_DATA_DAYS = 90
_MAX_RATE_DAYS = 28
_YEAR_DAYS, _SEASON_TOLERANCE_DAYS = 365, 14


class Comparison(NamedTuple):
    value: Floats
    expected: Floats


class Change(msgspec.Struct, kw_only=True):
    series: int
    quantity: int
    direction: int  # 1 or -1.
    predictors: list[int]  # Series.
    coefficients: list[float]
    reference_day: int  # The baseline is the value on this day, or a multiple of `period` earlier.
    period: int  # 0 if the baseline is not periodic.
    ageing_per_day: float
    threshold: float
    drift_per_day: float  # How much the series' slope varied before, without regard to relations.
    detected_day: int
    suspect_columns: list[int] = []  # Predictors that are as likely to have changed.
    day: int  # The latest with a value.
    onset_day: int = 0
    rate_from_day: int = 0  # A step is complete by this day, so that it does not count as a rate.
    deviation: float = 0.0  # Positive in `direction`.
    peak_deviation: float = 0.0
    peak_day: int = 0
    normal_day_count: int = 0

    @property
    def column(self) -> int:
        return self.series // STATISTIC_COUNT

    def compare_days(self, table: DailyTable, days: Ints, smoothed: bool = True) -> Comparison:
        series = np.array([self.series, *self.predictors])
        reference_days = np.array([self._get_reference_day(day) for day in days.tolist()], np.int64)
        values = table.read_smoothed(days, series) if smoothed else table.read_raw(days, series)
        # Smoothing delays a cycle, so both of its ends must be read alike.
        read_reference = table.read_raw if self.period and not smoothed else table.read_smoothed
        reference = read_reference(reference_days, series)
        expected = reference[:, 0] + self.ageing_per_day * (days - reference_days)
        for index, coefficient in enumerate(self.coefficients, 1):
            expected += coefficient * (values[:, index] - reference[:, index])
        return Comparison(values[:, 0], expected)

    def compute_deviation(self, table: DailyTable, day: int) -> float:
        """Like `compute_deviations`, for one day, at a third of the cost."""
        reference_day = self._get_reference_day(day)
        values, reference = table.read_smoothed(
            np.array([day, reference_day]), np.array([self.series, *self.predictors])
        ).tolist()
        change, *others = (now - then for now, then in zip(values, reference, strict=True))
        expected = math.sumprod(others, self.coefficients)
        expected += self.ageing_per_day * (day - reference_day)
        return self.direction * float(change - expected)

    def compute_deviations(self, table: DailyTable, days: Ints, smoothed: bool = True) -> Floats:
        value, expected = self.compare_days(table, days, smoothed)
        return self.direction * (value - expected)

    def is_confirmed(self, table: DailyTable, lag: int) -> bool:
        """Rule out a short event, a reference day that was the outlier, and last year's season."""
        day, min_deviation = self.day, _RELEASE_FRACTION * self.threshold
        latest_days = table.list_days(day - lag, day)[-_SUSTAINED_ROWS:]
        latest = self.compute_deviations(table, latest_days, smoothed=False)
        current = self.compute_deviation(table, day)
        if not ((latest > min_deviation).all() and latest[-1] > _RELEASE_FRACTION * current):
            return False
        earlier = msgspec.structs.replace(self, reference_day=self.reference_day - lag)
        if earlier.compute_deviation(table, day) <= min_deviation:
            return False
        tolerance = np.arange(-_SEASON_TOLERANCE_DAYS, _SEASON_TOLERANCE_DAYS + 1)
        days = day - _YEAR_DAYS + tolerance
        last_year = self.compute_deviations(table, days)
        if not self.period:
            last_year -= self.compute_deviations(table, days - lag)
        return not (last_year > _RELEASE_FRACTION * current).any()

    def estimate_onset(self, table: DailyTable, lag: int) -> None:
        """Extrapolate back from the days on which a quarter and a half of it was reached."""
        days = np.arange(self.day - lag, self.day + 1)
        deviations = self.compute_deviations(table, days)
        self.deviation = self.peak_deviation = float(deviations[-1])
        self.peak_day = self.day
        quarter_day, half_day = (
            int(days[deviations < fraction * self.deviation].max(initial=days[0]))
            - SMOOTHING_ROWS // 2
            for fraction in (0.25, 0.5)
        )
        self.onset_day = max(2 * quarter_day - half_day, int(days[0]) - SMOOTHING_ROWS // 2)
        self.rate_from_day = min(half_day + 2, self.day - _SUSTAINED_ROWS + 1)
        if self.period:
            self.reference_day = max(self.onset_day, self.day - self.period)

    def advance_day(self, table: DailyTable, day: int) -> EndReason | None:
        if day < self.day:  # The source clock was reset.
            return "no_data"
        deviation = self.compute_deviation(table, day)
        if math.isnan(deviation):
            return "no_data" if day - self.day > _NO_DATA_DAYS else None
        # The baseline's own ageing must not catch up with a change and pass for a recovery.
        later_ageing = 0 if self.period else abs(self.ageing_per_day) * (day - self.detected_day)
        if deviation + later_ageing < -self.threshold:  # It has crossed its baseline.
            self.direction, self.ageing_per_day, later_ageing = -self.direction, 0.0, 0.0
            self.peak_deviation, self.rate_from_day = 0.0, day - _SUSTAINED_ROWS + 1
            deviation = self.compute_deviation(table, day)
        self.day, self.deviation = day, deviation
        tolerance = _RELEASE_FRACTION * self.threshold
        if deviation > self.peak_deviation + tolerance:
            self.peak_deviation, self.peak_day = deviation, day
        is_normal = abs(deviation + later_ageing) < tolerance
        self.normal_day_count = self.normal_day_count + 1 if is_normal else 0
        if self.normal_day_count >= _RECOVERY_DAYS:
            return "recovered"
        return "new_level" if day - self.peak_day >= NEW_LEVEL_DAYS else None

    def list_rate_days(self, table: DailyTable) -> Ints:
        return table.list_days(max(self.rate_from_day, self.day - _MAX_RATE_DAYS + 1), self.day)

    def fit_rate(self, table: DailyTable) -> Line:
        """Fit the recent values, less what a relation or a cycle explains."""
        days = self.list_rate_days(table)
        value, expected = self.compare_days(table, days, smoothed=False)
        ageing = 0 if self.period else self.ageing_per_day * (days - self.day)
        return fit_line(days - self.day, value - expected + ageing)

    def _get_reference_day(self, day: int) -> int:
        if not self.period:
            return self.reference_day
        return day - self.period * max(-((self.reference_day - day) // self.period), 1)
