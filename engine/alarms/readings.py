"""Describes a finding in engineering units. The sentence states the values of the fields."""

import math

from midwatch.detectors.protocol import ChangeType, ChannelKind
from midwatch.engine.alarms.attribution import Finding, ScoredBlock
from midwatch.engine.alarms.baselines import is_counter, is_outside_range
from midwatch.engine.episodes.episode import Reading, format_deviation, format_quantity
from midwatch.engine.telemetry.encoded_batch import Record
from midwatch.engine.times import DAY, HOUR, MINUTE, SECOND

_VERBS = {
    ChangeType.PATTERN: "is behaving unusually at",
    ChangeType.SPIKE: "jumped to",
    ChangeType.STEP: "stepped to",
    ChangeType.RAMP: "drifted to",
    ChangeType.NOISE: "changed in noise at",
    ChangeType.PERIOD: "changed in period at",
    ChangeType.STUCK: "is stuck at",
    ChangeType.QUIET: "lost its usual cycle at",
    ChangeType.NEW_STATE: "entered the unfamiliar state",
    ChangeType.RATE: "is counting at",
    ChangeType.RELATION: "is out of step with other channels at",
}
LASTING_CHANGES = tuple(
    map(int, (ChangeType.STEP, ChangeType.RAMP, ChangeType.NOISE, ChangeType.STUCK))
)
_RATE_UNITS = {SECOND: "a second", MINUTE: "a minute", HOUR: "an hour", DAY: "a day"}


def create_reading(
    block: ScoredBlock, finding: Finding, baseline: Record, latest: Record
) -> Reading:
    """`latest` is the channel's record in `ChannelHistory.columns`."""
    channels, column, value = block.channels, finding.column, finding.value
    kind, text = channels.traits["kind"][column], channels.get_category(column, value)
    reading = Reading(
        channel=channels.names[column],
        detector=finding.detector,
        change=finding.change.name.lower(),
        sentence="",
        value=value if text is None and math.isfinite(value) else None,
        text=text,
        unit=channels.get_unit(column),
        time=finding.time,
        model=block.model_id,
        score=finding.score,
        threshold=block.thresholds[finding.detector],
    )
    if is_counter(baseline) and reading.value is not None and kind != ChannelKind.COUNTER:
        reading.change = "rate"
        rate, typical_rate = float(latest["rate"]), float(baseline["counter_rate"])
        reading.sentence = _format_counter(reading, value, rate, typical_rate)
        return reading
    if (finding.change is ChangeType.RATE and kind != ChannelKind.COUNTER) or (
        finding.change is ChangeType.STUCK and latest["run_length"] == 1
    ):  # The samples contradict the detector's change type.
        reading.change = "pattern"
    if kind != ChannelKind.STATE:
        reading.low, reading.high = finding.expected_low, finding.expected_high
        # The detector has no expected range, or one that has adapted to the fault.
        if is_outside_range(baseline, value) and not finding.residual:
            reading.low, reading.high = float(baseline["low"]), float(baseline["high"])
    if kind == ChannelKind.COUNTER:
        _convert_to_rate(reading, block.step)
    reading.sentence = _format_sentence(reading)
    return reading


def reclassify_spike(reading: Reading, change: ChangeType) -> None:
    """Reclassify a spike that has persisted. Every sudden change is first reported as a spike."""
    if reading.change == "spike" and change in LASTING_CHANGES:
        reading.change = change.name.lower()
        reading.sentence = _format_sentence(reading)


def _choose_rate_unit(rate: float) -> int:
    """Return the shortest duration in which `rate`, per nanosecond, amounts to at least 0.5."""
    return next((duration for duration in _RATE_UNITS if abs(rate) * duration >= 0.5), DAY)


def _convert_to_rate(reading: Reading, step: int) -> None:
    """Convert a configured counter's increments per `step` to a unit of time."""
    increments = (reading.value, reading.low, reading.high)
    duration = _choose_rate_unit(max(abs(increment or 0) for increment in increments) / step)
    reading.value, reading.low, reading.high = (
        None if increment is None else increment * duration / step for increment in increments
    )
    reading.unit = f"{reading.unit or 'counts'} {_RATE_UNITS[duration]}"


def _format_counter(reading: Reading, value: float, rate: float, typical_rate: float) -> str:
    total = f"{value:.15g}" + (f" {reading.unit}" if reading.unit else "")
    if not rate >= 0:
        return f"{reading.channel} fell to {total} instead of increasing"
    if math.isclose(rate, typical_rate):  # They differ by a rounding error, if at all.
        typical_rate = rate
    duration = _choose_rate_unit(typical_rate)
    rate, typical_rate, unit = rate * duration, typical_rate * duration, _RATE_UNITS[duration]
    return (
        f"{reading.channel} is at {total} and increasing by "
        f"{format_quantity(rate, unit, typical_rate)}, against an average of "
        f"{format_quantity(typical_rate, unit, rate)}"
    )


def _format_sentence(reading: Reading) -> str:
    value, low, high, unit = reading.value, reading.low, reading.high, reading.unit
    prefix = f"{reading.channel} {_VERBS[ChangeType[reading.change.upper()]]}"
    if reading.text is not None:
        return f"{prefix} {reading.text}"
    if value is None:
        return f"{reading.channel} is behaving unusually"
    if low is None or high is None or low <= value <= high:
        return f"{prefix} {format_quantity(value, unit)}"
    return f"{prefix} {format_deviation(value, low, high, unit)}"
