from itertools import groupby

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from midwatch.engine.telemetry.downsampling import find_bucket_extremes, find_bucket_maxima

VALUES = st.sampled_from([-np.inf, -1.0, 0.0, 2.5, np.inf])


@given(st.lists(st.tuples(st.integers(0, 5), VALUES)))
def test_bucket_extremes_match_naive_reference(rows):
    bucket = np.sort(np.array([row[0] for row in rows], np.int64))
    value = np.array([row[1] for row in rows])
    groups = [list(indices) for _, indices in groupby(range(len(rows)), bucket.item)]
    maxima = [max(indices, key=value.item) for indices in groups]
    minima = [min(indices, key=value.item) for indices in groups]

    assert find_bucket_maxima(bucket, value).tolist() == maxima
    assert find_bucket_extremes(bucket, value).tolist() == sorted({*minima, *maxima})
