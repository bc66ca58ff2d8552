"""Each compiled loop against a slow, obvious one."""

import numpy as np
import pytest

from midwatch.engine.similarity import kernels


def compute_naive_envelope(offset, value, origin, width, cell_count, max_hold):
    cells = []
    for start in range(origin, origin + cell_count * width, width):
        inside = value[(offset >= start) & (offset < start + width)]
        earlier, later = offset[offset < start], offset[offset >= start + width]
        if len(inside):
            cells.append((inside.min(), inside.max()))
        elif len(earlier) and len(later) and later[0] - earlier[-1] <= max_hold:
            cells.append((value[len(earlier) - 1],) * 2)
        else:
            cells.append((np.nan, np.nan))
    return np.array(cells).T


def compute_naive_spikes(envelope):
    def compute_medians(row):
        padded = np.pad(row, 2, constant_values=np.nan)
        windows = [padded[cell : cell + 5] for cell in range(len(row))]
        return np.array([np.median(np.where(np.isnan(item), item[2], item)) for item in windows])

    low, high = envelope
    return np.maximum([compute_medians(low) - low, high - compute_medians(high)], 0)


def compute_naive_concordance(cells, pattern, is_centered):
    scores, is_present = [], ~np.isnan(pattern[0])
    for position in range(cells.shape[1] - pattern.shape[1] + 1):
        q = pattern[:, is_present]
        x = cells[:, position : position + pattern.shape[1]][:, is_present]
        if is_centered:
            q, x = q - q.mean(), x - (0 if np.isnan(x).all() else np.nanmean(x))
        x = np.nan_to_num(x)
        scores.append(1 - ((q - x) ** 2).sum() / ((q**2).sum() + (x**2).sum()))
    return scores


@pytest.mark.parametrize(("seed", "level"), [(0, 0.0), (1, -50.0), (2, 1e7)])
def test_kernels_agree_with_naive_references(seed, level):
    random = np.random.default_rng(seed)
    time = random.choice([0, 1, 2, 9, 30, 5000], 2000, p=[0.05, 0.5, 0.3, 0.1, 0.04, 0.01]).cumsum()
    value = level + random.normal(size=len(time)).cumsum()
    offset = kernels.shorten_gaps(time, 100)
    assert offset.tolist() == [0, *np.minimum(np.diff(time), 100).cumsum()]
    arguments = (offset, value, -20, 4, int(offset[-1]) // 4 + 10, 10)
    envelope = kernels.compute_envelope(*arguments)
    np.testing.assert_array_equal(envelope, compute_naive_envelope(*arguments))
    np.testing.assert_array_equal(kernels.compute_spikes(envelope), compute_naive_spikes(envelope))
    pattern = envelope[:, 600:640].copy()
    pattern[:, 3] = np.nan
    for is_centered in (True, False):
        np.testing.assert_allclose(
            kernels.compute_concordance(envelope, pattern, is_centered),
            compute_naive_concordance(envelope, pattern, is_centered),
            atol=1e-6,
        )
