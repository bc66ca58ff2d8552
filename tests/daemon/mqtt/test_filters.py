from itertools import product

from hypothesis import given
from hypothesis import strategies as st
from paho.mqtt.client import topic_matches_sub

from midwatch.daemon.mqtt.filters import (
    find_overlapping_pair,
    is_covered,
    merge_overlapping_filters,
    remove_covered_filters,
)

TOPICS = [
    "/".join(levels)
    for level_count in range(1, 4)
    for levels in product(["a", "$b", "other"], repeat=level_count)
]
FILTERS = st.builds(
    lambda levels, suffix: "/".join(levels + suffix) or "#",
    st.lists(st.sampled_from(["a", "$b", "+"]), max_size=3),
    st.sampled_from([[], ["#"]]),
)


@given(st.lists(FILTERS, min_size=1, max_size=4))
def test_filter_plans_agree_with_a_reference_matcher(filters):
    reduced = remove_covered_filters(filters)
    merged = merge_overlapping_filters(reduced)
    for topic in TOPICS:
        is_requested = any(topic_matches_sub(entry, topic) for entry in filters)
        reduced_count = sum(topic_matches_sub(entry, topic) for entry in reduced)
        assert any(is_covered(topic, entry) for entry in reduced) == is_requested
        assert bool(reduced_count) == is_requested
        assert reduced_count <= 1 or find_overlapping_pair(reduced)
        assert is_requested <= sum(topic_matches_sub(entry, topic) for entry in merged) <= 1
