"""Reports which checks monitor each channel, or why none does."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import get_args

import numpy as np

from midwatch.detectors.protocol import Bools, ChannelKind, Floats, Ints
from midwatch.engine.checks.staleness import StalenessCheck
from midwatch.engine.message import CONFIGURED_LIMITS
from midwatch.engine.status import ChannelStatus, Coverage
from midwatch.engine.telemetry.channels import Channels
from midwatch.engine.times import EARLIEST

_COVERAGES: tuple[Coverage, ...] = get_args(Coverage)


@dataclass(frozen=True)
class CoverageReport:
    counts: dict[Coverage, int]
    limit_checked_counts: dict[Coverage, int]
    warmup_left: int | None
    channels: list[ChannelStatus]  # Empty unless `include_channels` was set.


def compute_coverage(
    channels: Channels,
    staleness: StalenessCheck,
    watched_columns: Mapping[str, Bools],
    has_limits: Bools,
    warmup_left: Floats,
    *,
    include_channels: bool,
) -> CoverageReport:
    """Classify every channel. `watched_columns` has a column mask for each detector.

    `warmup_left` has each column's remaining warm-up in nanoseconds, or NaN if it is unknown.
    """
    traits, latest = channels.traits, staleness.latest
    # The first condition that holds for a column decides its coverage.
    conditions: dict[Coverage, Bools] = {
        "excluded": traits["excluded"],
        "stale": staleness.get_stale_mask() & (traits["kind"] != ChannelKind.COMMAND),
        "input": ~traits["monitored"],
        "watched": np.logical_or.reduce([np.zeros(len(channels), bool), *watched_columns.values()]),
    }
    choices = [_COVERAGES.index(coverage) for coverage in conditions]
    codes = np.select(list(conditions.values()), choices, _COVERAGES.index("warming_up"))
    # A channel with a numeric and a categorical column is reported by the one updated last.
    oldest_first = np.argsort(latest["time"], kind="stable").tolist()
    column_by_name = {channels.names[column]: column for column in oldest_first}
    columns = np.array(list(column_by_name.values()), np.int64)
    warmup_left = np.where(codes == _COVERAGES.index("warming_up"), warmup_left, np.nan)
    statuses = []
    for name, column in sorted(column_by_name.items()) if include_channels else ():
        has_sample = latest["time"][column] >= EARLIEST
        text = channels.get_category(column, latest["value"][column]) if has_sample else None
        detectors = [detector for detector, mask in watched_columns.items() if mask[column]]
        status = ChannelStatus(
            name=name,
            coverage=_COVERAGES[codes[column]],
            watched_by=detectors + ([CONFIGURED_LIMITS] if has_limits[column] else []),
            time=int(latest["time"][column]) if has_sample else None,
            value=float(latest["value"][column]) if has_sample and text is None else None,
            text=text,
            unit=channels.get_unit(column),
            subsystem=channels.configured[column].subsystem,
            description=channels.configured[column].description,
            warmup_left=_to_interval(warmup_left[column]),
        )
        statuses.append(status)
    return CoverageReport(
        _count_coverages(codes[columns]),
        _count_coverages(codes[columns[has_limits[columns]]]),
        _to_interval(np.fmax.reduce(warmup_left[columns], initial=np.nan)),
        statuses,
    )


def _count_coverages(codes: Ints) -> dict[Coverage, int]:
    counts = np.bincount(codes, minlength=len(_COVERAGES))
    return dict(zip(_COVERAGES, counts.tolist(), strict=True))


def _to_interval(nanoseconds: float) -> int | None:
    return None if math.isnan(nanoseconds) else int(nanoseconds)
