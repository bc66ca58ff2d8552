"""Topic filters that deliver each message once, although the configured ones may overlap.

A broker may send one copy of a message for each matching filter, and a copy without a timestamp
cannot be recognised later.
"""

from collections.abc import Iterable
from itertools import combinations, zip_longest


def remove_covered_filters(filters: Iterable[str]) -> list[str]:
    """Return the distinct `filters`, without those whose topics another one matches too."""
    distinct = list(dict.fromkeys(filters))
    return [
        narrow
        for narrow in distinct
        if not any(wide != narrow and is_covered(narrow, wide) for wide in distinct)
    ]


def merge_overlapping_filters(filters: list[str]) -> list[str]:
    """Replace each overlapping pair with the narrowest filter that covers both."""
    while pair := find_overlapping_pair(filters):
        levels = []
        for first, second in zip_longest(*(topic_filter.split("/") for topic_filter in pair)):
            if "#" in (first, second):
                levels.append("#")
                break
            levels.append(first if first == second else "+")
        filters = remove_covered_filters([*filters, "/".join(levels)])
    return filters


def find_overlapping_pair(filters: list[str]) -> tuple[str, str] | None:
    return next((pair for pair in combinations(filters, 2) if _is_overlapping(*pair)), None)


def is_covered(narrow: str, wide: str) -> bool:
    """Return True if `wide` matches every topic that the filter or topic `narrow` matches."""
    if narrow[:1] == "$" and wide[0] in "+#":  # A leading wildcard does not match a `$` topic.
        return False
    for narrow_level, wide_level in zip_longest(narrow.split("/"), wide.split("/")):
        if wide_level == "#":
            return True
        if narrow_level in (None, "#") or wide_level not in (narrow_level, "+"):
            return False
    return True


def _is_overlapping(first: str, second: str) -> bool:
    if (first[0] == "$") != (second[0] == "$"):
        return False
    for levels in zip_longest(first.split("/"), second.split("/")):
        if "#" in levels:
            return True
        if None in levels or (levels[0] != levels[1] and "+" not in levels):
            return False
    return True


class CopyDetector:
    """Recognises the adjacent copies of a message by their MQTT 5 subscription identifiers.

    An equal message with an identifier that was already seen is a new publication.
    """

    def __init__(self) -> None:
        self._previous_message: tuple[str, bytes | bytearray] | None = None
        self._seen_ids: set[int] = set()

    def is_copy(self, topic: str, payload: bytes | bytearray, subscription_ids: list[int]) -> bool:
        is_copy = (
            (topic, payload) == self._previous_message
            and bool(subscription_ids)
            and self._seen_ids.isdisjoint(subscription_ids)
        )
        if not is_copy:
            self._previous_message, self._seen_ids = (topic, payload), set()
        self._seen_ids.update(subscription_ids)
        return is_copy
