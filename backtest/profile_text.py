"""Formats mission profiles and their comparison as lines of text."""

from collections.abc import Iterator

import numpy as np

from midwatch.backtest.profile import ProfileComparison, SourceProfile
from midwatch.detectors.multivariate.clusters import count_axes_needed
from midwatch.detectors.multivariate.profile import PERMUTATION_COUNT, EnergyDistance
from midwatch.detectors.protocol import Floats
from midwatch.engine.times import format_duration, format_time


def format_profile(source: SourceProfile) -> Iterator[str]:
    rows, layout, profile = source.gridded.rows, source.gridded.layout, source.profile
    yield source.name
    yield _format_line(
        "Span", f"{_format_date(int(rows.time[0]))} to {_format_date(int(rows.time[-1]))}"
    )
    subset = f", from {source.fraction_read:.0%} of the span" if source.fraction_read < 1 else ""
    yield _format_line("Rows", f"{len(rows):,} at a step of {format_duration(layout.step)}{subset}")
    channels = f"{len(layout):,}"
    if source.profiled_channel_count < len(layout):
        channels += (
            f", of which {source.profiled_channel_count:,} are monitored and have enough values"
        )
    yield _format_line("Channels", channels)
    fractions = profile.variance_fractions
    pca = _format_variance(fractions)
    if len(fractions) > 1:
        pca += f"; 95% takes {count_axes_needed(fractions, 0.95)} of {len(fractions)}"
    yield _format_line("PCA", pca)
    if clusterings := profile.clusterings:
        yield _format_line("K-means, k", "".join(f"{c.k:<6}" for c in clusterings))
        yield _format_line("  silhouette", "".join(f"{c.silhouette:<6.2f}" for c in clusterings))
        references = (f"{c.reference_silhouette:<6.2f}" for c in clusterings)
        yield _format_line("  if uniform", "".join(references))
        largest = (f"{c.largest_fraction:<6.0%}" for c in clusterings)
        yield _format_line("  largest cluster", "".join(largest))
    if source.drift:
        yield _format_line("Drift", _format_drift(source))
    selection = profile.select_detector()
    yield _format_line("Choice", selection.detector)
    yield _format_line("Reason", selection.reason)


def format_comparison(
    comparison: ProfileComparison, first: SourceProfile, second: SourceProfile
) -> Iterator[str]:
    yield f"{first.name} against {second.name}"
    if comparison.shared_channel_count:
        count = comparison.shared_channel_count
        yield _format_line("Channels", f"{count:,} in common, standardised together")
    else:
        yield _format_line(
            "Channels", "none in common: only shapes are compared, axis by principal axis"
        )
    yield _format_line("Energy distance", _format_energy_distance(comparison.energy))
    yield _format_line("PCA of the first", _format_variance(comparison.variance_fractions))
    pairs = list(zip(first.profile.clusterings, second.profile.clusterings, strict=False))
    if pairs:
        higher_count = sum(left.silhouette > right.silhouette for left, right in pairs)
        text = f"higher in the first at {higher_count} of {len(pairs)} values of k"
        yield _format_line("Silhouette", text)


def _format_drift(source: SourceProfile) -> str:
    largest = max(source.drift, key=lambda drift: drift.energy.distance)
    if len(source.drift) == 1:
        periods = "first month to the second" if source.by_month else "first half to the second"
        return f"energy distance from the {periods} {_format_energy_distance(largest.energy)}"
    median = np.median([drift.energy.distance for drift in source.drift])
    return (
        f"energy distance from month to month: median {median:.3g}; "
        f"largest into {_format_date(largest.start)}, {_format_energy_distance(largest.energy)}"
    )


def _format_energy_distance(energy: EnergyDistance) -> str:
    p_value = "p < 0.005" if energy.p_value < 0.005 else f"p = {energy.p_value:.2g}"
    return f"{energy.distance:.3g} ({p_value}, {PERMUTATION_COUNT} permutations)"


def _format_variance(fractions: Floats) -> str:
    if len(fractions) == 1:
        return "one component"
    return (
        f"the first two components hold {fractions[0]:.1%} and {fractions[1]:.1%} of the variance"
    )


def _format_date(time: int) -> str:
    return format_time(time)[:10]


def _format_line(label: str, text: str) -> str:
    return f"  {label:<19}{text}".rstrip()
