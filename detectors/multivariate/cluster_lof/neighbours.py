"""A compiled nearest-neighbour search whose result and cost per point do not depend on block size.

References are packed into tiles of nearby points. A query is compared with the tiles whose
centres are nearest to it. The search is exact up to `_MIN_CANDIDATES` references.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.protocol import Float32Array, Ints

Int32Array = NDArray[np.int32]

TILE_SIZE = 128
# A query is compared with the larger of these two numbers of references.
_MIN_CANDIDATES = 8192
_CANDIDATES_PER_NEIGHBOUR = 20
_QUERY_BATCH = 8  # Queries that share one load of each tile; memory access is most of the cost.
_PADDING_VALUE = 1e12  # The coordinates of the slots that pad the last tile.
_AXIS_SAMPLE_ROWS = 512


@dataclass(frozen=True)
class Neighbours:
    """Both arrays are indexed by query and neighbour, in no particular order."""

    slots: Int32Array
    distances: Float32Array


@dataclass(frozen=True)
class TileIndex:
    """The references, in tiles. Slots are numbered through the tiles, with padding at the end."""

    tiles: Float32Array  # Indexed by tile, dimension and offset in the tile.
    centres: Float32Array  # The tiles' centres, in the same tiled layout.
    reference: Int32Array  # For each slot: the index of its reference, or -1 for padding.

    @staticmethod
    def fit(references: Float32Array) -> TileIndex:
        groups = _bisect_group(references, np.arange(len(references), dtype=np.int32))
        centres = np.array([references[group].mean(axis=0) for group in groups])
        reference = np.full(len(groups) * TILE_SIZE, -1, np.int32)
        reference[: len(references)] = np.concatenate(groups)
        return TileIndex(
            _pack_tiles(references, groups),
            _pack_tiles(centres, _group_consecutive(len(centres))),
            reference,
        )

    def get_points(self, slots: Int32Array) -> Float32Array:
        return self.tiles[slots // TILE_SIZE, :, slots % TILE_SIZE]

    def find_nearest(
        self, points: Float32Array, count: int, excluded: Ints | None = None
    ) -> Neighbours:
        """Find `count` neighbours of each point, outside its `excluded` range of references."""
        slots = np.empty((len(points), count), np.int32)
        squares = np.empty(slots.shape, np.float32)
        bounds = (
            np.zeros((len(points), 2), np.int32) if excluded is None else excluded.astype(np.int32)
        )
        candidate_count = max(_MIN_CANDIDATES, _CANDIDATES_PER_NEIGHBOUR * count)
        _search_tiles(
            np.ascontiguousarray(points),
            self.tiles,
            self.centres,
            self.reference,
            candidate_count,
            bounds,
            slots,
            squares,
        )
        return Neighbours(slots, np.sqrt(squares, out=squares))

    def compute_means(self, slots: Int32Array) -> Float32Array:
        """Return the mean of the references in each row of `slots`."""
        means = np.zeros((len(slots), self.tiles.shape[1]), np.float32)
        _average_references(self.tiles, np.ascontiguousarray(slots), means)
        return means


def _bisect_group(points: Float32Array, group: Int32Array) -> list[Int32Array]:
    """Bisect along the principal axis until each group fits a tile. Only the last is not full."""
    if len(group) <= TILE_SIZE:
        return [group]
    sample = points[group[:: -(-len(group) // _AXIS_SAMPLE_ROWS)]].astype(np.float64)
    sample -= sample.mean(axis=0)
    axis = np.linalg.eigh(sample.T @ sample)[1][:, -1].astype(np.float32)
    group = group[np.argsort(points[group] @ axis, kind="stable")]
    half = -(-len(group) // TILE_SIZE) // 2 * TILE_SIZE
    return _bisect_group(points, group[:half]) + _bisect_group(points, group[half:])


def _group_consecutive(count: int) -> list[Int32Array]:
    return np.split(np.arange(count, dtype=np.int32), range(TILE_SIZE, count, TILE_SIZE))


def _pack_tiles(points: Float32Array, groups: list[Int32Array]) -> Float32Array:
    tiles = np.full((len(groups), points.shape[1], TILE_SIZE), _PADDING_VALUE, np.float32)
    for tile, group in zip(tiles, groups, strict=True):
        tile[:, : len(group)] = points[group].T
    return tiles


@compile_kernel(cache=True, nogil=True, fastmath={"contract"})
def _search_tiles(
    points: Float32Array,
    tiles: Float32Array,
    centres: Float32Array,
    reference: Int32Array,
    candidate_count: int,
    excluded: Int32Array,
    slots: Int32Array,
    squares: Float32Array,
) -> None:
    batch_size = min(_QUERY_BATCH, len(points))
    distances = np.empty((batch_size, len(tiles) * TILE_SIZE), np.float32)
    selected, counts = np.empty((batch_size, len(tiles)), np.int32), np.empty(batch_size, np.int64)
    ranks = np.empty((len(tiles), batch_size), np.int32)  # A tile's index in `selected`, or -1.
    for first in range(0, len(points), _QUERY_BATCH):
        rows = range(first, min(first + _QUERY_BATCH, len(points)))
        ranks[:] = -1
        for query, row in enumerate(rows):
            counts[query] = _select_tiles(
                points[row], centres, reference, candidate_count, excluded[row], selected[query]
            )
            for rank in range(counts[query]):
                ranks[selected[query, rank], query] = rank
        for tile in range(len(tiles)):
            for query, row in enumerate(rows):
                start = ranks[tile, query] * TILE_SIZE
                if start >= 0:
                    out = distances[query, start : start + TILE_SIZE]
                    _compute_distances(points[row], tiles[tile], out)
                    _mask_excluded(
                        out, reference[tile * TILE_SIZE :], excluded[row, 0], excluded[row, 1]
                    )
        for query, row in enumerate(rows):
            _select_smallest(distances[query, : counts[query] * TILE_SIZE], slots[row])
            for position, index in enumerate(slots[row]):
                squares[row, position] = distances[query, index]
                slots[row, position] = (
                    selected[query, index // TILE_SIZE] * TILE_SIZE + index % TILE_SIZE
                )


@compile_kernel(cache=True)
def _select_tiles(
    point: Float32Array,
    centres: Float32Array,
    reference: Int32Array,
    candidate_count: int,
    excluded: Int32Array,
    selected: Int32Array,
) -> int:
    """Write the tiles to search at the start of `selected`, and return their count."""
    to_centres, first, end = (
        np.empty(len(centres) * TILE_SIZE, np.float32),
        excluded[0],
        excluded[1],
    )
    for position in range(len(centres)):
        _compute_distances(
            point, centres[position], to_centres[position * TILE_SIZE : (position + 1) * TILE_SIZE]
        )
    count = -(-candidate_count // TILE_SIZE)
    while True:
        count, skipped = min(count, len(selected)), np.int32(0)
        _select_smallest(to_centres[: len(selected)], selected[:count])
        if count == len(selected) or 2 * (end - first) <= candidate_count:
            return count  # No tiles remain, or too few references are excluded to matter.
        for tile in selected[:count]:
            tile_references = reference[tile * TILE_SIZE :]
            for index in range(TILE_SIZE):
                skipped = np.int32(
                    skipped
                    + np.int32((first <= tile_references[index]) & (tile_references[index] < end))
                )
        if 2 * (count * TILE_SIZE - skipped) >= candidate_count:
            return count
        count *= 2  # Most references in the nearest tiles are excluded.


@compile_kernel(cache=True, inline="always")
def _compute_distances(point: Float32Array, tile: Float32Array, distances: Float32Array) -> None:
    """Fill `distances` with the squared distances from `point` to the slots of `tile`."""
    distances[:] = 0
    unrolled_count = len(point) - len(point) % 4
    for dimension in range(0, unrolled_count, 4):
        a, b, c, e = (
            point[dimension],
            point[dimension + 1],
            point[dimension + 2],
            point[dimension + 3],
        )
        for index in range(len(distances)):
            # In this order, each square is added with one fused multiply-add.
            w, x = tile[dimension, index] - a, tile[dimension + 1, index] - b
            y, z = tile[dimension + 2, index] - c, tile[dimension + 3, index] - e
            distances[index] = distances[index] + w * w + x * x + y * y + z * z
    for dimension in range(unrolled_count, len(point)):
        a = point[dimension]
        for index in range(len(distances)):
            distances[index] += (tile[dimension, index] - a) ** 2


@compile_kernel(cache=True, inline="always")
def _mask_excluded(distances: Float32Array, reference: Int32Array, first: int, end: int) -> None:
    """Set the distances of references from `first` up to `end` to infinity."""
    if first < end:
        for index in range(len(distances)):
            skipped = (first <= reference[index]) & (reference[index] < end)
            distances[index] = np.float32(np.inf) if skipped else distances[index]


@compile_kernel(cache=True)
def _select_smallest(squares: Float32Array, out: Int32Array) -> None:
    """Fill `out` with the indices of the smallest squares.

    The cut-off is found by bisection, because counting compiles to SIMD instructions and a heap
    does not. Non-negative floats have the same order as their bit patterns.
    """
    bits = squares.view(np.int32)
    min_bits, max_bits = bits[0], bits[0]
    for index in range(len(bits)):
        min_bits, max_bits = min(min_bits, bits[index]), max(max_bits, bits[index])
    low, high = int(min_bits), int(max_bits) + 1  # Too few are below `low`; enough below `high`.
    while high - low > 1:
        limit, count_below = np.int32((low + high) // 2), np.int32(0)
        for index in range(len(bits)):
            count_below = np.int32(count_below + np.int32(bits[index] < limit))
        if count_below <= len(out):
            low = int(limit)
        if count_below >= len(out):
            high = int(limit)
    filled = 0
    for index in range(len(bits)):
        if filled == len(out):
            return
        out[np.uint64(filled)] = index
        filled += bits[index] < low
    for index in range(len(bits)):  # Ties at the cut-off.
        if filled < len(out) and bits[index] == low:
            out[filled] = index
            filled += 1


@compile_kernel(cache=True, nogil=True)
def _average_references(tiles: Float32Array, slots: Int32Array, means: Float32Array) -> None:
    for row in range(len(slots)):
        for index in slots[row]:
            for dimension in range(means.shape[1]):
                means[row, dimension] += tiles[index // TILE_SIZE, dimension, index % TILE_SIZE]
    means /= np.float32(slots.shape[1])
