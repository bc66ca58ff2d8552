"""An advisory's identity and notification state, and the text of its messages."""

import math
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Literal, NamedTuple

import msgspec

from midwatch.detectors.trends.series import Quantity
from midwatch.engine.advisories.message import AdvisoryCloseReason, AdvisoryKind, AdvisoryMessage
from midwatch.engine.times import DAY, format_time

# An advisory is materially worse once its deviation has grown by this factor, or the time left to
# a limit has shrunk by it.
WORSENING_FACTOR = 2.0
_MAX_LISTED_NAMES = 4
_KINDS: dict[Quantity, tuple[AdvisoryKind, str]] = {
    Quantity.LEVEL: ("level", "daily mean"),
    Quantity.AMPLITUDE: ("amplitude", "daily standard deviation"),
    Quantity.NOISE: ("noise", "noise"),
    Quantity.COUNTER_RATE: ("counter_rate", "daily increase"),
    Quantity.DUTY_CYCLE: ("duty_cycle", "duty cycle"),
}
_ENDINGS: dict[AdvisoryCloseReason, str] = {
    "recovered": "Recovered.",
    "new_level": "It has stopped growing, and is now the baseline.",
    "accepted": "Accepted as the baseline.",
    "no_data": "Closed, not recovered: it can no longer be measured.",
}


class LimitForecast(msgspec.Struct, frozen=True):
    limit: float
    expected_day: float
    earliest_day: float
    latest_day: float | None


class Subject(NamedTuple):
    """A series, in the user's terms."""

    channel: str
    category: str | None
    quantity: Quantity
    unit: str | None
    subsystem: str | None


class Finding(NamedTuple):
    """What a message says about its leading series. A duty cycle is still a fraction."""

    subject: Subject
    channels: list[str]
    reference: Literal["history", "relation", "fleet"]
    compared_with: list[str]
    value: float
    expected: float
    rate: float
    rate_uncertainty: float
    forecast: LimitForecast | None
    peak_deviation: float = 0.0  # Signed.
    is_rate_relative: bool = False  # What a relation or a cycle explains was subtracted.
    suspects: Sequence[str] = ()  # Those of `compared_with` that may be the ones that changed.


class Advisory(msgspec.Struct, kw_only=True):
    id: str
    onset_day: int
    detected_at: int
    updated_at: int
    revision: int = 0  # The number of messages so far.
    notification: int = 1
    acknowledged: bool = False
    final_message: AdvisoryMessage | None = None  # Set once it is closed.

    def record_worsening(self) -> None:
        self.notification, self.acknowledged = self.notification + 1, False

    def build_message(
        self, source: str, finding: Finding, close_reason: AdvisoryCloseReason | None = None
    ) -> AdvisoryMessage:
        subject, forecast = finding.subject, None if close_reason else finding.forecast
        scale = get_scale(subject.quantity)
        finding = finding._replace(
            value=finding.value * scale,
            expected=finding.expected * scale,
            peak_deviation=finding.peak_deviation * scale,
            rate=finding.rate * scale,
            rate_uncertainty=finding.rate_uncertainty * scale,
            forecast=forecast,
        )
        return AdvisoryMessage(
            advisory_id=self.id,
            message_id=f"{self.id}-{self.revision}",
            source=source,
            state="closed" if close_reason else "opened" if self.revision == 1 else "updated",
            close_reason=close_reason,
            start=format_time(self.onset_day * DAY),
            detected_at=format_time(self.detected_at),
            updated_at=format_time(self.updated_at),
            channel=subject.channel,
            channels=finding.channels,
            subsystem=subject.subsystem,
            kind=_KINDS[subject.quantity][0],
            reference=finding.reference,
            compared_with=finding.compared_with,
            summary=" ".join(_write_sentences(finding, close_reason)),
            value=_round_significant(finding.value, 7),
            expected=_round_significant(finding.expected, 7),
            unit=subject.unit,
            rate_per_day=_round_significant(finding.rate, 4),
            rate_uncertainty=_round_significant(finding.rate_uncertainty, 2),
            limit=forecast.limit if forecast else None,
            limit_reached_at=_format_day(forecast.expected_day if forecast else None),
            limit_reached_earliest=_format_day(forecast.earliest_day if forecast else None),
            limit_reached_latest=_format_day(forecast.latest_day if forecast else None),
            notification=self.notification,
            acknowledged=self.acknowledged,
        )


type Publish = Callable[[Advisory, Finding, AdvisoryCloseReason | None], None]


def is_limit_nearer(days_left: float | None, notified_days_left: float | None) -> bool:
    """Return True for a first forecast, or one that leaves materially less time."""
    return days_left is not None and (
        notified_days_left is None or WORSENING_FACTOR * days_left <= notified_days_left
    )


def create_advisory_id(*identity: str | int) -> str:
    return blake2b(repr(("advisory", *identity)).encode(), digest_size=8).hexdigest()


def get_scale(quantity: int) -> float:
    """Return the factor from a series' values to those of its messages."""
    return 100.0 if quantity == Quantity.DUTY_CYCLE else 1.0


def _write_sentences(finding: Finding, close_reason: AdvisoryCloseReason | None) -> list[str]:
    subject, others = finding.subject, _list_names(finding.compared_with)
    unit = f" {subject.unit}" if subject.unit else ""
    statistic = _KINDS[subject.quantity][1] + (
        f" in {subject.category}" if subject.category else ""
    )
    origin = {
        "history": "its history",
        "relation": others,
        "fleet": f"the same channel of {others}",
    }[finding.reference]
    # Enough digits to show the difference to two of them.
    magnitude = max(abs(finding.value), abs(finding.expected))
    difference = abs(finding.value - finding.expected)
    digits = min(max(2 + math.ceil(math.log10(magnitude / difference)), 3), 7) if difference else 3
    value, expected = (
        _format_number(number, digits) for number in (finding.value, finding.expected)
    )
    verb = "was last" if close_reason == "no_data" else "is"
    sentences = [
        f"{subject.channel}: {statistic} {verb} {value}{unit}, against {expected}{unit} expected "
        f"from {origin}."
    ]
    if close_reason == "recovered":
        peak, side = (
            abs(finding.peak_deviation),
            "higher" if finding.peak_deviation > 0 else "lower",
        )
        sentences.append(f"It had been up to {_format_number(peak, 2)}{unit} {side} than expected.")
    if close_reason:
        return [*sentences, _ENDINGS[close_reason]]
    rate = f"{_format_number(abs(finding.rate), 2)}{unit} a day"
    is_rising = finding.rate > 0
    if abs(finding.rate) <= finding.rate_uncertainty:
        sentences.append("It has no clear trend at present.")
    elif finding.is_rate_relative:
        sentences.append(f"Relative to that, it is {'rising' if is_rising else 'falling'} {rate}.")
    else:
        sentences.append(f"It is {'rising' if is_rising else 'falling'} {rate}.")
    if forecast := finding.forecast:
        expected_date, earliest_date, latest_date = (
            (_format_day(day) or "never")[:10]
            for day in (forecast.expected_day, forecast.earliest_day, forecast.latest_day)
        )
        sentences.append(
            f"On its present trend it reaches the limit of {forecast.limit:g}{unit} on "
            f"{expected_date} (earliest {earliest_date}, latest {latest_date})."
        )
    if suspects := finding.suspects:
        sentences.append(f"The change may instead be in {' or '.join(dict.fromkeys(suspects))}.")
    if also := [name for name in finding.channels[1:] if name not in suspects]:
        sentences.append(f"Also changed: {_list_names(also)}.")
    return sentences


def _list_names(names: Sequence[str]) -> str:
    if (omitted_count := len(names) - _MAX_LISTED_NAMES) > 1:
        names = [*names[:_MAX_LISTED_NAMES], f"{omitted_count:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _round_significant(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")


def _format_number(number: float, digits: int) -> str:
    return f"{_round_significant(number, digits):.10g}"


def _format_day(day: float | None) -> str | None:
    """Format a fractional day to the hour."""
    return None if day is None else format_time(round(day * 24) * (DAY // 24))
