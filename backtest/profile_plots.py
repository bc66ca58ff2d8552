"""Plots mission profiles: one row of panels for each source, and one for a comparison."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from midwatch.backtest.profile import ProfileComparison, SourceProfile
from midwatch.detectors.multivariate.profile import EnergyDistance
from midwatch.detectors.protocol import Floats

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Names are user input, and may contain dollar signs.
    "date.converter": "concise",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_GREY = "0.55"


def save_profile_plots(
    path: Path, sources: Sequence[SourceProfile], comparison: ProfileComparison | None
) -> None:
    """Save the plots to `path`, in the format that its suffix names."""
    row_count = len(sources) + (comparison is not None)
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure((14, 3.4 * row_count), layout="constrained")
        rows = figure.subfigures(row_count, 1, squeeze=False)[:, 0]
        for row, source in zip(rows, sources, strict=False):
            _plot_source(row, source)
        if comparison is not None:
            _plot_comparison(rows[-1], comparison, sources)
        figure.savefig(path, dpi=110)


def _plot_source(row: SubFigure, source: SourceProfile) -> None:
    profile = source.profile
    row.suptitle(f"{source.name}: {profile.select_detector().detector}", fontweight="bold")
    silhouette, variance, scatter, drift = row.subplots(1, 4)
    clusterings = profile.clusterings
    cluster_counts = [clustering.k for clustering in clusterings]
    observed = [clustering.silhouette for clustering in clusterings]
    required = [clustering.required_silhouette for clustering in clusterings]
    reference = [clustering.reference_silhouette for clustering in clusterings]
    silhouette.plot(cluster_counts, observed, "o-", label="telemetry")
    silhouette.plot(cluster_counts, required, "--C1", label="needed for cluster-lof")
    silhouette.plot(cluster_counts, reference, ":", c=_GREY, label="uniform data")
    _label_silhouettes(silhouette)

    variance.plot(
        np.arange(len(profile.variance_fractions) + 1),
        np.cumsum([0, *profile.variance_fractions]),
        ".-",
    )
    variance.axhline(0.95, color=_GREY, linestyle=":")
    variance.set(title="Variance explained", xlabel="principal components", ylim=(0, 1.03))
    variance.yaxis.set_major_formatter(PercentFormatter(1))
    variance.xaxis.set_major_locator(MaxNLocator(integer=True))

    best = profile.best_clustering
    colours = [f"C{label}" for label in best.labels] if best else "C0"
    _plot_points(scatter, profile.points, profile.variance_fractions, colours)
    scatter.set_title(f"Rows, by cluster at k = {best.k}" if best else "Rows")

    if len(source.drift) > 1:
        starts = np.array([period.start for period in source.drift], "datetime64[ns]")
        drift.plot(starts, [period.energy.distance for period in source.drift], ".-")
        drift.set(title="Drift from the month before", ylabel="energy distance", ylim=(0, None))
    elif source.drift:
        _plot_permutations(drift, source.drift[0].energy)
        drift.set_title(f"Drift, first {'month' if source.by_month else 'half'} to second")
    else:
        drift.set_axis_off()


def _plot_comparison(
    row: SubFigure, comparison: ProfileComparison, sources: Sequence[SourceProfile]
) -> None:
    row.suptitle(" against ".join(source.name for source in sources), fontweight="bold")
    silhouette, scatter, energy_axes = row.subplots(1, 3)
    both_points = comparison.first_points, comparison.second_points
    for index, (source, points) in enumerate(zip(sources, both_points, strict=True)):
        clusterings = source.profile.clusterings
        label = f"{('first', 'second')[index]}: {source.name}"
        silhouette.plot(
            [c.k for c in clusterings], [c.silhouette for c in clusterings], "o-", label=label
        )
        _plot_points(scatter, points, comparison.variance_fractions, f"C{index}")
    _label_silhouettes(silhouette)
    axes_owner = "the first mission's" if comparison.shared_channel_count else "each mission's own"
    scatter.set_title(f"Rows on {axes_owner} axes")
    _plot_permutations(energy_axes, comparison.energy)
    energy_axes.set_title("Permutation test")


def _label_silhouettes(axes: Axes) -> None:
    axes.set(title="Silhouette of K-means", xlabel="clusters", ylim=(0, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()


def _plot_points(
    axes: Axes, points: Floats, variance_fractions: Floats, colours: str | list[str]
) -> None:
    has_one_component = points.shape[1] == 1
    x, y = (np.linspace(0, 1, len(points)), points[:, 0]) if has_one_component else points[:, :2].T
    axes.scatter(x, y, s=6, c=colours, alpha=0.6, linewidths=0)
    labels = [
        f"component {index + 1} ({fraction:.0%})"
        for index, fraction in enumerate(variance_fractions[:2])
    ]
    axes.set(
        xlabel="time, as a fraction of the rows" if has_one_component else labels[0],
        ylabel=labels[0 if has_one_component else 1],
    )


def _plot_permutations(axes: Axes, energy: EnergyDistance) -> None:
    max_distance = 1.05 * max(energy.distance, energy.permuted_distances.max(), 1e-6)
    axes.hist(
        energy.permuted_distances.clip(0),
        60,
        range=(0, max_distance),
        color=_GREY,
        label="rows shuffled",
    )
    axes.axvline(energy.distance, 0, 0.78, c="C3", label=f"observed: {energy.distance:.3g}")
    axes.set(xlabel="energy distance", ylabel="permutations", ylim=(0, 1.25 * axes.get_ylim()[1]))
    axes.legend(loc="upper right")
