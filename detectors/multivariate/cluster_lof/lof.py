"""The local outlier factor (Breunig et al., 2000).

scikit-learn's `LocalOutlierFactor` is not used. It can be stored only with pickle, it cannot
exclude the references near a row in time, which calibration needs, and it is about ten times
slower on a month of rows (`benchmarks.cluster_lof`). The tests compare the factors with it.
"""

from dataclasses import dataclass

import numpy as np

from midwatch.detectors.common.threads import map_in_threads
from midwatch.detectors.common.windows import split_into_blocks
from midwatch.detectors.multivariate.cluster_lof.neighbours import Int32Array, TileIndex
from midwatch.detectors.protocol import Arrays, Float32Array, Floats, Ints

_BATCH_SIZE = 256
_MAX_AVERAGED_NEIGHBOURS = 128
# Neighbours stored during a fit, over all references. Above this, each density is estimated from
# a subsample of neighbours. The errors cancel, since a factor then averages hundreds of densities.
_MAX_STORED_NEIGHBOURS = 2**20


@dataclass(frozen=True)
class OutlierScores:
    factor: Floats
    neighbour_means: Float32Array


@dataclass(frozen=True)
class LocalOutlierFactor:
    index: TileIndex
    neighbour_count: int
    radius: Floats  # For each slot of `index`: the distance to its most distant neighbour.
    density: Floats  # For each slot: its local reachability density.

    @staticmethod
    def fit(
        references: Float32Array, neighbour_count: int, min_radius: float
    ) -> LocalOutlierFactor:
        """`min_radius` keeps the densities finite where values repeat exactly."""
        index, radius = TileIndex.fit(references), np.empty(len(references))
        stride = -(-len(references) * neighbour_count // _MAX_STORED_NEIGHBOURS)
        stored = []
        for batch in split_into_blocks(len(references), _BATCH_SIZE):
            slots = np.arange(batch.start, batch.stop, dtype=np.int32)
            own_row = index.reference[slots, None] + np.arange(2)
            neighbours = index.find_nearest(index.get_points(slots), neighbour_count, own_row)
            nearest, distance = neighbours.slots, neighbours.distances
            radius[batch] = distance.max(axis=1).clip(min_radius)
            subsample = (
                slots[:, None] % stride + stride * np.arange(max(neighbour_count // stride, 1))
            ) % neighbour_count
            stored.append(
                (
                    np.take_along_axis(nearest, subsample, 1),
                    np.take_along_axis(distance, subsample, 1),
                )
            )
        reachability = np.concatenate([_compute_reachability(radius, *pair) for pair in stored])
        return LocalOutlierFactor(index, neighbour_count, radius, 1 / reachability)

    def score(self, points: Float32Array, excluded: Ints | None = None) -> OutlierScores:
        """Score `points`. `excluded` is as in `TileIndex.find_nearest`."""
        factor, means = np.empty(len(points)), np.empty_like(points)
        stride = -(-self.neighbour_count // _MAX_AVERAGED_NEIGHBOURS)

        def score_batch(batch: slice) -> None:
            batch_excluded = None if excluded is None else excluded[batch]
            neighbours = self.index.find_nearest(
                points[batch], self.neighbour_count, batch_excluded
            )
            reachability = _compute_reachability(
                self.radius, neighbours.slots, neighbours.distances
            )
            factor[batch] = self.density.take(neighbours.slots).mean(axis=1) * reachability
            means[batch] = self.index.compute_means(neighbours.slots[:, ::stride])

        map_in_threads(score_batch, split_into_blocks(len(points), _BATCH_SIZE))
        return OutlierScores(factor, means)

    def save(self) -> Arrays:
        return {
            "tiles": self.index.tiles,
            "centres": self.index.centres,
            "reference": self.index.reference,
            "neighbours": np.array([self.neighbour_count]),
            "radius": self.radius,
            "density": self.density,
        }

    @staticmethod
    def load(saved: Arrays) -> LocalOutlierFactor:
        index = TileIndex(saved["tiles"], saved["centres"], saved["reference"])
        neighbour_count = int(saved["neighbours"][0])
        return LocalOutlierFactor(index, neighbour_count, saved["radius"], saved["density"])


def _compute_reachability(radius: Floats, nearest: Int32Array, distance: Float32Array) -> Floats:
    return np.asarray(np.maximum(distance, radius.take(nearest)).mean(axis=1))
