"""Min-max downsampling for plots. It selects real samples, so a spike is never averaged away.

`bucket` has one bucket number for each element of `value`, and equal numbers must be adjacent.
`value` must not contain NaN. Among equal values in a bucket, the first is selected.
"""

import numpy as np

from midwatch.detectors.protocol import Floats, Ints


def find_bucket_maxima(bucket: Ints, value: Floats) -> Ints:
    """Return the index of the maximum of `value` in each bucket, in ascending order."""
    if not len(bucket):
        return np.zeros(0, np.int64)
    starts = np.flatnonzero(np.r_[True, bucket[1:] != bucket[:-1]])
    maxima = np.repeat(np.maximum.reduceat(value, starts), np.diff(starts, append=len(bucket)))
    candidates = np.flatnonzero(value == maxima)
    return candidates[np.searchsorted(candidates, starts)]


def find_bucket_extremes(bucket: Ints, value: Floats) -> Ints:
    """Return the indices of the minimum and maximum of each bucket, ascending and unique."""
    return np.union1d(find_bucket_maxima(bucket, value), find_bucket_maxima(bucket, -value))
