"""Small synthetic streams, and helpers that fit and score detectors on them."""

import numpy as np

from midwatch.detectors.protocol import ChannelKind, Layout, Rows, Scores
from midwatch.detectors.registry import get_detector

STEP = 300 * 10**9
START = 1_900_000_200 * 10**9
# Options that only shorten a fit.
FAST_OPTIONS = {
    "telemanom": {"hidden": 8, "updates": 25},
}


def generate_orbit(row_count, column_count=4, seed=0):
    """Return noisy sine waves of one period, with a different phase, amplitude and offset each."""
    index = np.arange(column_count)
    waves = np.sin(2 * np.pi * np.arange(row_count)[:, None] / 24 + index)
    noise = np.random.default_rng(seed).normal(0, 0.05, (row_count, column_count))
    return (waves + noise) * (1 + index) + 10 * index


def make_rows(values, gaps=()):
    after_gap = np.isin(np.arange(len(values)), [0, *gaps])
    time = START + STEP * (np.arange(len(values)) + 100 * (np.cumsum(after_gap) - 1))
    return Rows(time, np.array(values, np.float64), ~np.isnan(values), after_gap)


def make_layout(column_count, kinds=None, inputs=()):
    column_kinds = [(kinds or {}).get(column, ChannelKind.NUMBER) for column in range(column_count)]
    return Layout(STEP, np.array(column_kinds, np.int8), ~np.isin(np.arange(column_count), inputs))


def fit_detector(name, rows, layout=None, **options):
    module = get_detector(name)
    return module.fit(rows, layout or make_layout(rows.values.shape[1]), module.OPTIONS(**options))


def score_in_blocks(model, rows, cuts, transform_state=lambda state: state):
    """Score `rows` in blocks that end at `cuts`; return the totals and channel scores."""
    state, block_scores = {}, []
    for start, end in zip([0, *cuts], [*cuts, len(rows)], strict=True):
        block_scores.append(model.score(rows[start:end], state))
        state = transform_state(state)
    return Scores(
        np.concatenate([scores.total for scores in block_scores]),
        np.concatenate([scores.channels for scores in block_scores]),
    )
