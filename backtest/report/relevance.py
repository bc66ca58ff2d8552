"""Ranks the channels of a labelled event by how much they change during it."""

from collections.abc import Iterable, Mapping

import numpy as np

from midwatch.backtest.archives.events import TimeRange
from midwatch.backtest.plot_buckets import CONTEXT_SAMPLES
from midwatch.backtest.report.excerpts import ChannelExcerpt

# The smallest range that a change is measured against, as a fraction of the channel's full range.
# Without it, one count on a constant channel would outrank everything.
_MIN_SCALE_FRACTION = 0.05


def rank_channels(
    names: Iterable[str], excerpts: Mapping[str, ChannelExcerpt], time_range: TimeRange
) -> list[str]:
    """Return `names` by descending change. Those without samples in `time_range` come last."""
    changes = {name: _measure_change(excerpts[name], time_range) for name in names}
    return sorted(changes, key=lambda name: -changes[name])


def _measure_change(excerpt: ChannelExcerpt, time_range: TimeRange) -> float:
    """Compare the extremes, mean and deviation with those of the samples before `time_range`."""
    time, value = excerpt.points.time, excerpt.value
    start, stop = np.searchsorted(time, [time_range.start, time_range.end + 1]).tolist()
    inside, context = value[start:stop], value[max(start - CONTEXT_SAMPLES, 0) : start]
    context = context if len(context) else value[stop : stop + CONTEXT_SAMPLES]
    if not len(inside) or not len(context):
        return 0.0 if len(inside) else -1.0
    if excerpt.categories:
        return float(not np.isin(inside, context).all())
    with np.errstate(all="ignore"):
        scale = max(np.ptp(context), _MIN_SCALE_FRACTION * np.ptp(value))
        excess = max(inside.max() - context.max(), context.min() - inside.min(), 0)
        shift = abs(inside.mean() - context.mean()) + abs(inside.std() - context.std())
        return float(np.nan_to_num((excess + shift) / scale))
