"""Assigns channels to fitted models. Channel names matter only where the settings use them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from midwatch.detectors.protocol import Floats, Ints, Rows
from midwatch.detectors.registry import AUTO, DETECTORS
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.telemetry.channels import Channels

_STRIDE_BASE = 8  # Strides are powers of this, so that channels of similar rates share a group.
_MIN_STRIDED_ROWS = 256  # A stride must leave at least this many training rows.
_COMPARISON_ROWS = 512  # Channels are ordered and correlated on a sample of about this size.


@dataclass(frozen=True)
class GroupPlan:
    detector: str  # May be `auto`.
    columns: Ints
    stride: int = 1


def plan_configured_groups(
    settings: EngineSettings, channels: Channels, column_count: int
) -> list[GroupPlan]:
    """Group the monitored channels that need a fitted model, before splitting by rate or size."""
    find_group = settings.build_group_resolver()
    # Channels outside the configured groups are grouped by subsystem.
    parts_by_group: dict[str | None, dict[str, list[int]]] = {}
    for column in np.flatnonzero(channels.traits["monitored"][:column_count]).tolist():
        group_name = find_group(channels.names[column])
        subsystem = channels.configured[column].subsystem if group_name is None else None
        parts_by_group.setdefault(group_name, {}).setdefault(subsystem or "", []).append(column)
    plans = []
    for group_name in (*settings.groups, None):
        name = settings.detector if group_name is None else settings.groups[group_name].detector
        is_fitted = name == AUTO or not DETECTORS[name].online
        for _, columns in sorted(parts_by_group.get(group_name, {}).items()):
            if is_fitted and len(columns) >= _get_min_group_size(name, settings):
                plans.append(GroupPlan(name, np.array(columns)))
    return plans


def split_group(
    plan: GroupPlan, rows: Rows, channels: Channels, settings: EngineSettings
) -> Iterator[GroupPlan]:
    """Split `plan` by sampling rate and `caps.group_size`, and add the input channels to each."""
    sample_counts = rows.fresh.sum(axis=0)
    sample = rows.values[:: max(1, len(rows) // _COMPARISON_ROWS)]
    inputs = np.flatnonzero(~channels.traits["monitored"] & ~channels.traits["excluded"])
    inputs = _sort_by_values(inputs[sample_counts[inputs] > 0], sample)
    columns = _sort_by_values(plan.columns[sample_counts[plan.columns] > 0], sample)
    if plan.detector != AUTO and not DETECTORS[plan.detector].multichannel:
        yield from [GroupPlan(plan.detector, np.append(columns, inputs))] if len(columns) else []
        return
    rows_per_sample = (
        np.count_nonzero(~np.isnan(rows.values), axis=0)[columns] / sample_counts[columns]
    )
    # A categorical channel is sent on change, and belongs with the channels that it explains.
    rows_per_sample[channels.traits["categorical"][columns]] = rows_per_sample.min(initial=np.inf)
    periods = np.clip(rows_per_sample * 1.01, 1, max(1, len(rows) / _MIN_STRIDED_ROWS))
    strides = _STRIDE_BASE ** np.floor(np.log(periods) / np.log(_STRIDE_BASE)).astype(int)
    size = settings.caps.group_size
    inputs = inputs[: size // 2]
    for stride in np.unique(strides).tolist():
        for part in _partition_by_correlation(
            columns[strides == stride], sample, size - len(inputs)
        ):
            if len(part) >= _get_min_group_size(plan.detector, settings):
                yield GroupPlan(plan.detector, np.append(part, inputs), stride)


def _get_min_group_size(name: str, settings: EngineSettings) -> int:
    """Alongside `novelty`, a fitted model only adds relations, which need two channels."""
    return 2 if name == AUTO and settings.auto_novelty else 1


def _sort_by_values(columns: Ints, sample: Floats) -> Ints:
    """Sort `columns` by their values in `sample`, so that names and arrival order do not matter."""
    return columns[np.lexsort(sample[:, columns][::-1])] if len(columns) else columns


def _partition_by_correlation(columns: Ints, sample: Floats, size: int) -> Iterator[Ints]:
    """Yield equal parts of at most `size`, each holding those most correlated with its first."""
    if len(columns) <= size:
        yield columns
        return
    size = -(-len(columns) // -(-len(columns) // size))
    with np.errstate(all="ignore"):
        values = np.ma.masked_invalid(sample[:, columns])
        standardized = ((values - values.mean(axis=0)) / values.std(axis=0)).filled(0).T.copy()
    unassigned = np.ones(len(columns), bool)
    while unassigned.any():
        correlations = np.where(
            unassigned, np.nan_to_num(np.abs(standardized @ standardized[unassigned.argmax()])), -1
        )
        part = np.sort(np.argsort(-correlations, kind="stable")[: min(size, int(unassigned.sum()))])
        unassigned[part] = False
        yield columns[part]
