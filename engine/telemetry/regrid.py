"""Converts stored samples to rows, with the same grid logic as live samples."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from midwatch.detectors.protocol import Layout, Rows
from midwatch.engine.errors import InputError
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.telemetry.channels import REJECTED, Channels, ChannelTable
from midwatch.engine.telemetry.grid import Grid, GridFactory, GridState
from midwatch.engine.telemetry.samples import Samples


@dataclass(frozen=True)
class GriddedTelemetry:
    names: list[str]
    rows: Rows
    layout: Layout


def regrid_samples(blocks: Iterable[Samples], settings: EngineSettings) -> GriddedTelemetry:
    """Grid all of one source's time-ordered samples, inferring the channels and the step."""
    channels = Channels(settings, ChannelTable())
    grid = Grid(channels, GridState())
    parts = list(_iterate_rows(blocks, channels, grid, settings.time.step, Counter()))
    if not parts:
        raise InputError("there are too few samples to infer the grid step")
    width = len(channels)
    return GriddedTelemetry(
        channels.names, concatenate_rows(parts, width), channels.get_layout(grid.step, width)
    )


def regrid_known_channels(
    blocks: Iterable[Samples],
    channels: Channels,
    step: int,
    origin: int | None,
    create_grid: GridFactory = Grid,
) -> list[Rows]:
    """Grid `blocks` at the given `step` and `origin`, ignoring channels not in `channels`."""
    grid = create_grid(channels, GridState())
    grid.reset(step, origin)
    return list(_iterate_rows(blocks, channels, grid, step, None))


def concatenate_rows(parts: list[Rows], width: int) -> Rows:
    """Concatenate `parts` with `width` columns, emptying the list to limit peak memory."""
    row_count = sum(map(len, parts))
    result = Rows(
        np.concatenate([part.time for part in parts]),
        np.empty((row_count, width)),
        np.zeros((row_count, width), bool),
        np.concatenate([part.after_gap for part in parts]),
    )
    while parts:
        part = parts.pop()
        target, copied_width = (
            slice(row_count - len(part), row_count),
            min(part.values.shape[1], width),
        )
        result.values[target, :copied_width], result.values[target, copied_width:] = (
            part.values[:, :copied_width],
            np.nan,
        )
        result.fresh[target, :copied_width] = part.fresh[:, :copied_width]
        row_count -= len(part)
    return result


def exclude_intervals(rows: Rows, intervals: Iterable[tuple[int, int]], step: int) -> Rows:
    """Return `rows` without those whose cell overlaps a closed (start, end) interval."""
    keep_mask = np.ones(len(rows), bool)
    for start, end in intervals:
        first_index = np.searchsorted(rows.time, start)
        keep_mask[first_index : np.searchsorted(rows.time, end + step)] = False
    if keep_mask.all():
        return rows
    return replace(rows, after_gap=rows.after_gap | ~np.append(True, keep_mask[:-1]))[keep_mask]


def _iterate_rows(
    blocks: Iterable[Samples],
    channels: Channels,
    grid: Grid,
    step: int | None,
    outcomes: Counter[str] | None,
) -> Iterator[Rows]:
    for block in blocks:
        batch = channels.encode(block, outcomes=outcomes)
        yield from grid.iterate_rows(
            grid.prepare_batch(batch.select_samples(batch.column != REJECTED), step)
        )
    if len(final_row := grid.close()):
        yield final_row
