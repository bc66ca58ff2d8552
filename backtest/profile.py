"""Profiles an archive's sources, and compares two missions as Alcarria et al. do."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from midwatch.backtest.archives import Archive
from midwatch.detectors.common.windows import sample_indices
from midwatch.detectors.multivariate.clusters import compute_principal_axes
from midwatch.detectors.multivariate.features import MIN_ROWS, FeatureEncoder, FeatureMatrix
from midwatch.detectors.multivariate.profile import (
    EnergyDistance,
    Profile,
    compute_energy_distance,
    compute_profile,
    sample_rows,
)
from midwatch.detectors.protocol import ChannelKind, DegenerateFitError, Floats, Rows
from midwatch.engine.errors import InputError
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.telemetry.regrid import GriddedTelemetry, regrid_samples
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import MINUTE, MONTH

# A longer source is read in evenly spaced segments, so that memory stays bounded.
MAX_SAMPLES = 10_000_000
_SEGMENT_COUNT = 512
_MIN_SEGMENT_STEPS = 128  # Long enough that a segment is not treated as a short pass.
_DRIFT_ROWS = 300


@dataclass(frozen=True)
class Drift:
    start: int  # The start of the later of two consecutive periods.
    energy: EnergyDistance


@dataclass(frozen=True)
class SourceProfile:
    name: str
    gridded: GriddedTelemetry
    fraction_read: float
    profiled_channel_count: int  # Channels that are monitored and have enough values.
    profile: Profile
    by_month: bool  # Otherwise the drift is from the first half of the rows to the second.
    drift: list[Drift]


@dataclass(frozen=True)
class ProfileComparison:
    shared_channel_count: int  # If 0, the missions' own principal axes are paired instead.
    # Both missions, projected on the principal axes of the first.
    first_points: Floats
    second_points: Floats
    variance_fractions: Floats
    energy: EnergyDistance


def profile_source(
    archive: Archive, source: str, settings: EngineSettings, name: str
) -> SourceProfile:
    """Profile `source`. Raises `DegenerateFitError` or `InputError` if it has too little data."""
    first, last = archive.get_time_range(source)
    fraction_read = min(1.0, MAX_SAMPLES / archive.get_sample_count(source))
    settings = archive.apply_channel_settings(settings).select_source(source)
    settings = _apply_grid_step(archive, source, settings)
    min_duration = _MIN_SEGMENT_STEPS * (settings.time.step or MINUTE)
    period = min(
        max((last - first) // _SEGMENT_COUNT, round(min_duration / fraction_read)), last - first + 1
    )

    def read_segments() -> Iterator[Samples]:
        for block in archive.read_blocks(source):
            if len(segments := block[(block.time - first) % period < fraction_read * period]):
                yield segments

    gridded = regrid_samples(read_segments(), settings)
    encoded = FeatureEncoder.fit(gridded.rows, gridded.layout)
    encoder, matrix = encoded.encoder, encoded.matrix
    time = gridded.rows.time
    by_month = bool(time[-1] - time[0] >= 1.5 * MONTH)
    boundaries = (
        np.flatnonzero(np.diff((time - time[0]) // MONTH)) + 1 if by_month else [len(time) // 2]
    )
    periods = [slice(*ends) for ends in pairwise([0, *boundaries, len(time)])]
    periods = [rows for rows in periods if rows.stop - rows.start >= MIN_ROWS // 2]
    drift = [
        Drift(int(time[later.start]), _compute_drift(encoder, matrix[earlier], matrix[later]))
        for earlier, later in pairwise(periods)
    ]
    profiled_channel_count = len(np.unique(encoder.column[encoder.monitored]))
    return SourceProfile(
        name,
        gridded,
        fraction_read,
        profiled_channel_count,
        compute_profile(encoder, matrix),
        by_month,
        drift,
    )


def compare_profiles(first: SourceProfile, second: SourceProfile) -> ProfileComparison:
    first_columns, second_columns = (
        _get_numeric_columns(first.gridded),
        _get_numeric_columns(second.gridded),
    )
    if not (shared_names := [name for name in first_columns if name in second_columns]):
        width = min(first.profile.points.shape[1], second.profile.points.shape[1])
        points = first.profile.points[:, :width], second.profile.points[:, :width]
        return ProfileComparison(
            0, *points, first.profile.variance_fractions, compute_energy_distance(*points)
        )
    first_indices = np.array([first_columns[name] for name in shared_names])
    second_indices = np.array([second_columns[name] for name in shared_names])
    first_rows = first.gridded.rows.select_columns(first_indices)
    second_rows = second.gridded.rows.select_columns(second_indices)
    layout = first.gridded.layout.select_columns(first_indices)
    try:
        encoded = FeatureEncoder.fit(Rows.from_blocks([first_rows, second_rows]), layout)
    except DegenerateFitError as error:
        raise InputError(f"among the channels that both archives have, {error}") from None
    first_values = sample_rows(encoded.encoder, encoded.matrix[: len(first_rows)])
    second_values = sample_rows(encoded.encoder, encoded.matrix[len(first_rows) :])
    pca = compute_principal_axes(first_values)
    return ProfileComparison(
        shared_channel_count=len(shared_names),
        first_points=(first_values - pca.mean) @ pca.axes.T,
        second_points=(second_values - pca.mean) @ pca.axes.T,
        variance_fractions=pca.variance_fractions,
        energy=compute_energy_distance(first_values, second_values),
    )


def _apply_grid_step(archive: Archive, source: str, settings: EngineSettings) -> EngineSettings:
    """Set one grid step for the whole source, estimated from the samples at its midpoint."""
    skip_count = archive.get_sample_count(source) // 2
    for block in archive.read_blocks(source):
        if skip_count < len(block):
            with suppress(InputError):  # Too few samples to estimate a step.
                step = regrid_samples([block[skip_count:]], settings).layout.step
                time = settings.time.model_copy(update={"step": step})
                return settings.model_copy(update={"time": time})
        skip_count = max(skip_count - len(block), 0)
    return settings


def _compute_drift(encoder: FeatureEncoder, *periods: FeatureMatrix) -> EnergyDistance:
    return compute_energy_distance(
        *(
            sample_rows(encoder, matrix[sample_indices(len(matrix), _DRIFT_ROWS)])
            for matrix in periods
        )
    )


def _get_numeric_columns(gridded: GriddedTelemetry) -> dict[str, int]:
    """Return column indices by name. State codes are not comparable between archives."""
    usable = gridded.layout.monitored & (gridded.layout.kinds != ChannelKind.STATE)
    return {name: column for column, name in enumerate(gridded.names) if usable[column]}
