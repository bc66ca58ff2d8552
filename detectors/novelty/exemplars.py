"""A fixed number of feature vectors that cover a channel's history at one window length.

This is an online k-centre summary. A few times per block, the most distant window since the last
insertion replaces the exemplar that is closest to another one, or has long been unmatched.

A new exemplar carries a penalty, which is added to the distance of whatever matches it. The
penalty is removed only by frequent matches, so an occasional fault does not become normal and a
ramp cannot leave the known region in small steps.
"""

from typing import Any

import numpy as np

from midwatch.detectors.common.jit import compile_kernel

SLOT_COUNT = 64
FEATURE_COUNT = 5
MATCHES_TO_CONFIRM = 4  # Blocks with a match that remove the whole penalty.
RECURRENCE_BLOCKS = 6  # A day and a half, so that a daily pattern counts as frequent.
STALE_BLOCKS = 60.0  # Without a match for this long, an exemplar has half its value.
_UNUSED = 4e18  # Farther than any feature, and its square still fits in float32.
_MAX_KEY = 2**31 - 1

EXEMPLARS = np.dtype(
    [
        ("features", np.float32, (FEATURE_COUNT, SLOT_COUNT)),
        ("penalty", np.float32, (SLOT_COUNT,)),
        ("spacing", np.float32, (SLOT_COUNT,)),  # Distance to the nearest other exemplar.
        ("matched_block", np.int32, (SLOT_COUNT,)),
        ("neighbor", np.uint8, (SLOT_COUNT,)),
        ("match_count", np.uint8, (SLOT_COUNT,)),
        ("candidate", np.float32, (FEATURE_COUNT,)),
        ("candidate_distance", np.float32),  # Without penalties; 0 if there is no candidate.
        ("candidate_score", np.float32),  # With penalties.
        ("count", np.int32),
    ],
    align=True,
)
# The first features of a window. Any that are left out must be 0 in every window of that length.
Features = tuple[np.float32, ...]


@compile_kernel(cache=True, fastmath=True, error_model="numpy")
def measure_distance(exemplars: Any, window: Features, block_index: int, learn: bool) -> float:
    """Return the minimum of distance plus penalty. If `learn`, record the match and candidate."""
    if not exemplars.count:
        exemplars.features[0, :] = _UNUSED
        _set_candidate(exemplars, window, 1.0, 0.0)
        insert_candidate(exemplars, block_index, 0.0)
        return 0.0
    # Positive floats order as their bits do. With the slot in the lowest bits, each search is
    # one integer minimum, which the compiler vectorises. `best` needs no slot.
    nearest: Any = np.int32(_MAX_KEY)
    best = nearest
    for slot in range(SLOT_COUNT):
        distance = _get_distance(exemplars, slot, window)
        nearest = min(nearest, _pack_key(distance, slot))
        best = min(best, np.float32(distance + exemplars.penalty[slot]).view(np.int32))
    if learn:
        if _unpack_distance(nearest) > exemplars.candidate_distance:
            _set_candidate(exemplars, window, _unpack_distance(nearest), _unpack_distance(best))
        if exemplars.matched_block[_unpack_slot(nearest)] != block_index:
            _record_match(exemplars, _unpack_slot(nearest), block_index)
    return float(_unpack_distance(best))


@compile_kernel(cache=True, fastmath=True, error_model="numpy")
def insert_candidate(exemplars: Any, block_index: int, penalty_fraction: float) -> None:
    if not exemplars.candidate_distance:
        return
    slot = exemplars.count if exemplars.count < SLOT_COUNT else _select_slot(exemplars, block_index)
    exemplars.count = max(exemplars.count, slot + 1)
    for feature in range(FEATURE_COUNT):
        exemplars.features[feature, slot] = exemplars.candidate[feature]
    exemplars.penalty[slot] = penalty_fraction * exemplars.candidate_score
    exemplars.matched_block[slot], exemplars.match_count[slot] = block_index, 0
    exemplars.candidate_distance = 0.0
    for other in range(exemplars.count):
        if other != slot and exemplars.neighbor[other] == slot:
            _find_neighbor(exemplars, other)
    inserted = _get_features(exemplars, slot)
    for other in range(SLOT_COUNT):  # Without a branch, so that the compiler vectorises it.
        # Rounded as in `_find_neighbor`, so that mutual neighbours have the same spacing.
        distance = _unpack_distance(_pack_key(_get_distance(exemplars, other, inserted), 0))
        is_nearer = distance < exemplars.spacing[other]
        exemplars.neighbor[other] = np.uint8(slot) if is_nearer else exemplars.neighbor[other]
        exemplars.spacing[other] = min(distance, exemplars.spacing[other])
    _find_neighbor(exemplars, slot)


@compile_kernel(cache=True, fastmath=True, forceinline=True)
def _get_distance(exemplars: Any, slot: int, window: Features) -> Any:
    square = (exemplars.features[0, slot] - window[0]) ** 2
    for feature in range(1, len(window)):
        square += (exemplars.features[feature, slot] - window[feature]) ** 2
    return np.sqrt(square)


@compile_kernel(cache=True, forceinline=True)
def _get_features(exemplars: Any, slot: int) -> Features:
    table = exemplars.features
    return table[0, slot], table[1, slot], table[2, slot], table[3, slot], table[4, slot]


@compile_kernel(cache=True, forceinline=True)
def _pack_key(distance: Any, slot: int) -> Any:
    return np.int32(np.float32(distance).view(np.int32) & -SLOT_COUNT | slot)


@compile_kernel(cache=True, forceinline=True)
def _unpack_distance(key: Any) -> Any:
    return np.int32(key & -SLOT_COUNT).view(np.float32)


@compile_kernel(cache=True, forceinline=True)
def _unpack_slot(key: Any) -> int:
    return int(key & (SLOT_COUNT - 1))


@compile_kernel(cache=True)
def _set_candidate(exemplars: Any, window: Features, distance: float, score: float) -> None:
    for feature in range(len(window)):
        exemplars.candidate[feature] = window[feature]
    exemplars.candidate_distance, exemplars.candidate_score = distance, score


@compile_kernel(cache=True, error_model="numpy")
def _record_match(exemplars: Any, slot: int, block_index: int) -> None:
    is_frequent = block_index - exemplars.matched_block[slot] <= RECURRENCE_BLOCKS
    exemplars.matched_block[slot] = block_index
    if is_frequent and exemplars.match_count[slot] < MATCHES_TO_CONFIRM:
        exemplars.penalty[slot] *= 1 - 1 / (MATCHES_TO_CONFIRM - exemplars.match_count[slot])
        exemplars.match_count[slot] += 1


@compile_kernel(cache=True, fastmath=True, error_model="numpy")
def _select_slot(exemplars: Any, block_index: int) -> int:
    """Return the slot whose exemplar adds least to the coverage."""
    selected: Any = np.int32(_MAX_KEY)
    for slot in range(SLOT_COUNT):
        age = np.float32(block_index - exemplars.matched_block[slot]) / np.float32(STALE_BLOCKS)
        value = exemplars.spacing[slot] / (np.float32(1) + age * age)
        selected = min(selected, _pack_key(value, slot))
    return _unpack_slot(selected)


@compile_kernel(cache=True, fastmath=True)
def _find_neighbor(exemplars: Any, slot: int) -> None:
    features = _get_features(exemplars, slot)
    # Moved out of range during the search: a test for `slot` would prevent vectorisation.
    exemplars.features[0, slot] = _UNUSED
    nearest: Any = np.int32(_MAX_KEY)
    for other in range(SLOT_COUNT):
        nearest = min(nearest, _pack_key(_get_distance(exemplars, other, features), other))
    exemplars.features[0, slot] = features[0]
    exemplars.spacing[slot] = _unpack_distance(nearest)
    exemplars.neighbor[slot] = _unpack_slot(nearest)
