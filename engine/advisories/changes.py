"""Groups a source's changes into advisories, and decides when one is materially worse."""

import msgspec
import numpy as np

from midwatch.detectors.trends.accumulator import STATISTIC_COUNT
from midwatch.detectors.trends.change import Change
from midwatch.detectors.trends.monitor import TrendMonitor
from midwatch.detectors.trends.series import Quantity
from midwatch.engine.advisories.advisory import (
    WORSENING_FACTOR,
    Advisory,
    Finding,
    LimitForecast,
    Publish,
    create_advisory_id,
    is_limit_nearer,
)
from midwatch.engine.advisories.message import AdvisoryCloseReason, AdvisorySeries
from midwatch.engine.advisories.subjects import (
    build_series,
    describe_series,
    forecast_limit,
    get_column_traits,
)
from midwatch.engine.telemetry.channels import Channels

# Changes whose estimated onsets are this close are one advisory: one cause moves many channels.
_ONSET_TOLERANCE_DAYS = 7
# A new drift doubles within days, so growth notifies at most this often. A nearer limit is exempt.
_MIN_NOTIFICATION_DAYS = 7
_NOISE_PREFERENCE = 1.5  # Noise raises the amplitude too, by at most as much.
_PLOTTED_BASELINE_DAYS = 60


class Member(msgspec.Struct):
    change: Change
    notified_deviation: float  # Signed.
    forecast: LimitForecast | None = None
    end_reason: AdvisoryCloseReason | None = None


class ChangeAdvisory(Advisory, kw_only=True):
    members: list[Member]  # Once it is closed, only the last leader.
    notified_day: int
    notified_days_left: float | None = None

    def list_open_members(self) -> list[Member]:
        return [member for member in self.members if not member.end_reason]

    def select_leader(self) -> Member:
        """Return the first to reach a limit, or else the largest change of the first channel."""
        members = self.list_open_members() or self.members[:1]
        first_column = members[0].change.column
        return min(
            members,
            key=lambda member: (
                member.forecast.expected_day if member.forecast else np.inf,
                member.change.column != first_column,
                -member.change.deviation
                * (_NOISE_PREFERENCE if member.change.quantity == Quantity.NOISE else 1),
            ),
        )


class ChangeAdvisories:
    def __init__(
        self,
        source: str,
        channels: Channels,
        monitor: TrendMonitor,
        advisories: list[ChangeAdvisory],
        publish: Publish,
    ) -> None:
        self._source, self._channels, self._publish = source, channels, publish
        self._monitor, self._table, self._advisories = monitor, monitor.table, advisories

    def evaluate_day(self, day: int, timestamp: int) -> None:
        """Evaluate the row of `day`, which the sample at `timestamp` completed."""
        updated: dict[str, ChangeAdvisory] = {}
        for advisory in self._list_open():
            advisory.updated_at = timestamp
            if self._advance_members(advisory, day):
                updated[advisory.id] = advisory
        for change in self._monitor.find_changes(day, get_column_traits(self._channels)):
            advisory = self._add_change(change, timestamp)
            updated[advisory.id] = advisory
        for advisory in self._list_open():
            if advisory.revision and self._is_worse(advisory, day):
                advisory.record_worsening()
                updated[advisory.id] = advisory
            elif advisory.revision:
                continue
            self._record_notification(advisory, day)
        for advisory in updated.values():
            self._publish(advisory, self.build_finding(advisory), None)

    def accept_advisory(self, advisory: ChangeAdvisory) -> None:
        for member in advisory.list_open_members():
            self._monitor.end_change(member.change, member.change.day, is_nominal=False)
        self._close(advisory, "accepted")

    def build_finding(self, advisory: ChangeAdvisory) -> Finding:
        leader, names = advisory.select_leader(), self._channels.names
        change = leader.change
        value, expected = change.compare_days(self._table, np.array([change.day]))
        columns = [change.column, *change.suspect_columns]
        members = advisory.list_open_members() or advisory.members
        columns += [member.change.column for member in members]
        related = [names[series // STATISTIC_COUNT] for series in change.predictors]
        line = change.fit_rate(self._table)
        return Finding(
            subject=describe_series(self._channels, change.series, change.quantity),
            channels=list(dict.fromkeys(names[column] for column in columns)),
            reference="relation" if related else "history",
            compared_with=list(dict.fromkeys(related)),
            value=float(np.nan_to_num(value[0])),
            expected=float(np.nan_to_num(expected[0])),
            rate=line.slope,
            rate_uncertainty=line.slope_uncertainty,
            forecast=leader.forecast,
            peak_deviation=change.direction * change.peak_deviation,
            is_rate_relative=bool(related or change.period),
            suspects=[names[column] for column in change.suspect_columns],
        )

    def read_series(self, advisory: ChangeAdvisory) -> AdvisorySeries:
        change = advisory.select_leader().change
        days = self._table.list_days(change.onset_day - _PLOTTED_BASELINE_DAYS, change.day)
        value, expected = change.compare_days(self._table, days, smoothed=False)
        return build_series(days, value, expected, change.quantity)

    def list_open_columns(self) -> list[int]:
        members = [member for entry in self._list_open() for member in entry.list_open_members()]
        return sorted(_get_columns(members))

    def _list_open(self) -> list[ChangeAdvisory]:
        return [advisory for advisory in self._advisories if not advisory.final_message]

    def _advance_members(self, advisory: ChangeAdvisory, day: int) -> bool:
        """Return True if the advisory is still open, with fewer channels."""
        members = advisory.list_open_members()
        for member in members:
            member.end_reason = member.change.advance_day(self._table, day)
            if member.end_reason:
                self._monitor.end_change(member.change, day, member.end_reason == "recovered")
            member.forecast = None if member.end_reason else self._forecast_limit(member.change)
        if remaining := advisory.list_open_members():
            return _get_columns(remaining) != _get_columns(members)
        # It has recovered only if all of its channels have.
        advisory.members.sort(key=lambda member: member.end_reason == "recovered")
        self._close(advisory, advisory.members[0].end_reason or "no_data")
        return False

    def _close(self, advisory: ChangeAdvisory, reason: AdvisoryCloseReason) -> None:
        self._publish(advisory, self.build_finding(advisory), reason)
        advisory.members = [advisory.select_leader()]

    def _add_change(self, change: Change, timestamp: int) -> ChangeAdvisory:
        member = Member(change, change.direction * change.deviation, self._forecast_limit(change))
        open_advisories = self._list_open()
        for advisory in open_advisories:
            # A fault that is still growing reaches its channel's other statistics later.
            if any(
                other.change.column == change.column and other.change.peak_day > change.onset_day
                for other in advisory.list_open_members()
            ):
                advisory.members.append(member)
                return advisory
        for advisory in open_advisories:
            # An advisory has one forecast, so a second one needs its own.
            has_two_forecasts = member.forecast and advisory.select_leader().forecast
            is_simultaneous = abs(change.onset_day - advisory.onset_day) <= _ONSET_TOLERANCE_DAYS
            if is_simultaneous and not has_two_forecasts and not advisory.acknowledged:
                advisory.members.append(member)
                return advisory
        advisory = ChangeAdvisory(
            id=create_advisory_id(self._source, change.series, timestamp, len(self._advisories)),
            onset_day=change.onset_day,
            detected_at=timestamp,
            updated_at=timestamp,
            members=[member],
            notified_day=change.day,
        )
        self._advisories.append(advisory)
        return advisory

    def _is_worse(self, advisory: ChangeAdvisory, day: int) -> bool:
        forecast = advisory.select_leader().forecast
        if forecast and is_limit_nearer(forecast.expected_day - day, advisory.notified_days_left):
            return True
        return day - advisory.notified_day >= _MIN_NOTIFICATION_DAYS and any(
            member.change.deviation
            >= max(
                WORSENING_FACTOR * member.change.direction * member.notified_deviation,
                member.change.threshold,
            )
            for member in advisory.list_open_members()
        )

    def _record_notification(self, advisory: ChangeAdvisory, day: int) -> None:
        advisory.notified_day = day
        if forecast := advisory.select_leader().forecast:
            advisory.notified_days_left = forecast.expected_day - day
        for member in advisory.list_open_members():
            change = member.change
            notified = max(change.deviation, change.direction * member.notified_deviation)
            member.notified_deviation = change.direction * notified

    def _forecast_limit(self, change: Change) -> LimitForecast | None:
        if not self._channels.configured[change.column].limits:
            return None
        return forecast_limit(
            self._channels,
            self._table,
            change.series,
            change.quantity,
            change.direction,
            change.list_rate_days(self._table),
            change.drift_per_day,
        )


def _get_columns(members: list[Member]) -> set[int]:
    return {member.change.column for member in members}
