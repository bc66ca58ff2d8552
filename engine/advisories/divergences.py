"""One source's side of the fleet comparison: the samples that it offers, and its advisories."""

import msgspec
import numpy as np

from midwatch.detectors.protocol import Bools, Floats, Ints
from midwatch.detectors.trends.accumulator import STATISTIC_COUNT
from midwatch.detectors.trends.slopes import fit_line
from midwatch.detectors.trends.table import DailyTable
from midwatch.engine.advisories.advisory import (
    WORSENING_FACTOR,
    Advisory,
    Finding,
    Publish,
    create_advisory_id,
    is_limit_nearer,
)
from midwatch.engine.advisories.message import AdvisorySeries
from midwatch.engine.advisories.subjects import build_series, describe_series, forecast_limit
from midwatch.engine.telemetry.channels import Channels

_RATE_DAYS = 28
_NO_DATA_DAYS = 90


class FleetSample(msgspec.Struct):
    """What was known about the series on `day`, so that a later comparison uses nothing newer."""

    day: int
    timestamp: int
    width: int  # The number of columns.
    series: Ints
    quantity: Ints
    noise_floor: Floats
    can_open: Bools  # Monitored, and not already reported as a change.


class Divergence(msgspec.Struct, frozen=True):
    series: int
    quantity: int
    span: int  # Days.
    divergence: float  # The change over `span`, less that of the fleet.
    fleet_change: float
    score: float  # The size of `divergence`, in thresholds.
    is_divergent: bool

    @property
    def rate(self) -> float:
        return self.divergence / self.span


class FleetResult(msgspec.Struct, frozen=True):
    day: int
    peers: list[str]
    # The divergent series and the leaders of open advisories, highest score first.
    divergences: list[Divergence]


class DivergenceAdvisory(Advisory, kw_only=True):
    members: list[Divergence]  # The first leads, and is kept up to date.
    peers: list[str]
    day: int
    notified_rate: float
    notified_days_left: float | None = None


class DivergenceState(msgspec.Struct):
    samples: list[FleetSample] = []  # Not yet compared.
    advisories: list[DivergenceAdvisory] = []
    accepted_rates: dict[int, float] = {}  # By series.


class DivergenceAdvisories:
    def __init__(
        self,
        source: str,
        channels: Channels,
        table: DailyTable,
        state: DivergenceState,
        publish: Publish,
    ) -> None:
        self._source, self._channels, self._table = source, channels, table
        self._state, self._publish = state, publish

    def list_open(self) -> list[DivergenceAdvisory]:
        return [advisory for advisory in self._state.advisories if not advisory.final_message]

    def apply_result(self, sample: FleetSample, result: FleetResult) -> None:
        by_series = {entry.series: entry for entry in result.divergences}
        reported_columns = set()
        for advisory in self.list_open():
            reported_columns |= {entry.series // STATISTIC_COUNT for entry in advisory.members}
            self._update_advisory(
                advisory, by_series.get(advisory.members[0].series), sample, result
            )
        can_open = set(sample.series[sample.can_open].tolist())
        members = [
            entry
            for entry in result.divergences
            if entry.is_divergent
            and entry.series in can_open
            and entry.series // STATISTIC_COUNT not in reported_columns
            and _is_worse(entry.rate, self._state.accepted_rates.get(entry.series, 0.0))
        ]
        if members:
            advisory = DivergenceAdvisory(
                id=create_advisory_id(self._source, "fleet", members[0].series, sample.timestamp),
                onset_day=sample.day - members[0].span,
                detected_at=sample.timestamp,
                updated_at=sample.timestamp,
                members=members,
                peers=result.peers,
                day=sample.day,
                notified_rate=members[0].rate,
            )
            self._state.advisories.append(advisory)
            finding = self.build_finding(advisory)
            if finding.forecast:
                advisory.notified_days_left = finding.forecast.expected_day - sample.day
            self._publish(advisory, finding, None)

    def accept_advisory(self, advisory: DivergenceAdvisory) -> None:
        self._state.accepted_rates |= {entry.series: entry.rate for entry in advisory.members}
        self._publish(advisory, self.build_finding(advisory), "accepted")

    def build_finding(self, advisory: DivergenceAdvisory) -> Finding:
        leader, table, day = advisory.members[0], self._table, advisory.day
        series, days = np.array([leader.series]), table.list_days(day - _RATE_DAYS + 1, day)
        value = float(np.nan_to_num(table.read_smoothed(np.array([day]), series)[0, 0]))
        line = fit_line(days - day, table.read_raw(days, series)[:, 0])
        names = [
            self._channels.names[entry.series // STATISTIC_COUNT] for entry in advisory.members
        ]
        direction = 1 if leader.divergence > 0 else -1
        return Finding(
            subject=describe_series(self._channels, leader.series, leader.quantity),
            channels=list(dict.fromkeys(names)),
            reference="fleet",
            compared_with=advisory.peers,
            value=value,
            expected=value - leader.divergence,
            rate=line.slope,
            rate_uncertainty=line.slope_uncertainty,
            forecast=forecast_limit(
                self._channels, table, leader.series, leader.quantity, direction, days
            ),
        )

    def read_series(self, advisory: DivergenceAdvisory) -> AdvisorySeries:
        leader, first_day = advisory.members[0], advisory.day - advisory.members[0].span
        series, days = np.array([leader.series]), self._table.list_days(first_day, advisory.day)
        start_value = self._table.read_smoothed(np.array([first_day]), series)[0, 0]
        expected = start_value + leader.fleet_change * (days - first_day) / leader.span
        value = self._table.read_raw(days, series)[:, 0]
        return build_series(days, value, expected, leader.quantity)

    def _update_advisory(
        self,
        advisory: DivergenceAdvisory,
        leader: Divergence | None,
        sample: FleetSample,
        result: FleetResult,
    ) -> None:
        advisory.updated_at = sample.timestamp
        if leader is None:
            if not 0 <= sample.day - advisory.day <= _NO_DATA_DAYS:
                self._publish(advisory, self.build_finding(advisory), "no_data")
            return
        advisory.members[0], advisory.peers, advisory.day = leader, result.peers, sample.day
        finding = self.build_finding(advisory)
        if leader.score < 1 / WORSENING_FACTOR:
            self._publish(advisory, finding, "new_level")
            return
        days_left = finding.forecast.expected_day - sample.day if finding.forecast else None
        if _is_worse(leader.rate, advisory.notified_rate) or is_limit_nearer(
            days_left, advisory.notified_days_left
        ):
            advisory.record_worsening()
            advisory.notified_rate = leader.rate
            advisory.notified_days_left = days_left or advisory.notified_days_left
            self._publish(advisory, finding, None)


def _is_worse(rate: float, known_rate: float) -> bool:
    return abs(rate) >= WORSENING_FACTOR * abs(known_rate)
