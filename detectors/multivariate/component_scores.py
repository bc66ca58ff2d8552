"""The scores of one component of a multivariate model, and the scale that components share."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from midwatch.detectors.protocol import Bools, Float32Array, Floats

DEFAULT_QUANTILE = 0.99
SINGLE_ROW_QUANTILE = 0.999  # For per-row errors, of which one transient event affects few.
_MAX_TAIL_RATIO = 10
# Added to every error scale, in standard deviations of the channel. However predictable a channel
# is, an error much smaller than its normal variation is of no use to an operator.
MIN_ERROR = 0.1


@dataclass(frozen=True)
class ComponentScores:
    """`total` is indexed by row; the other arrays by row and feature."""

    total: Floats
    contributions: Float32Array
    low: Float32Array  # The expected band, in scaled units.
    high: Float32Array

    def copy_rows_from(self, other: ComponentScores, row_mask: Bools) -> None:
        self.total[row_mask] = other.total[row_mask]
        self.contributions[row_mask] = other.contributions[row_mask]
        self.low[row_mask] = other.low[row_mask]
        self.high[row_mask] = other.high[row_mask]


@dataclass(frozen=True)
class ComponentFit[ComponentT]:
    component: ComponentT
    calibration: Floats  # As in `FitResult`.


def compute_quantile[FloatT: np.floating](
    errors: NDArray[FloatT], quantile: float
) -> NDArray[FloatT]:
    """Return each column's `quantile`, ignoring NaN; 0 for a column that is all NaN."""
    ordered = np.sort(errors, axis=0)
    count = np.count_nonzero(~np.isnan(errors), axis=0)
    index = np.asarray(quantile * np.maximum(count - 1, 0)).astype(np.int64)
    return np.asarray(np.nan_to_num(np.take_along_axis(ordered, index[None], axis=0)[0]))


def estimate_error_scale[FloatT: np.floating](
    errors: NDArray[FloatT], quantile: float = DEFAULT_QUANTILE
) -> NDArray[FloatT]:
    """Return the divisor of each column's errors, so that 1 means the same in every model.

    It is `quantile`, capped at `_MAX_TAIL_RATIO` times the quantile with ten times the tail
    probability, so that a fault in the training rows cannot determine it.
    """
    lower_quantile = compute_quantile(errors, 1 - 10 * (1 - quantile)) + MIN_ERROR
    cap = _MAX_TAIL_RATIO * lower_quantile
    return np.asarray(np.minimum(compute_quantile(errors, quantile), cap))
