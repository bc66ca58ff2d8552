"""The order of active episodes, and when to republish each source's retained list of them.

Republishing a list of n entries after each of n changes would cost O(n^2). A list is therefore
deferred until enough changes or enough time have accumulated to pay for its size.
"""

import time
from dataclasses import dataclass

from midwatch.engine.message import SEVERITIES, EpisodeMessage

# The list traffic is at most this many entries for each episode message, plus this rate for each
# source. A list of a hundred entries is then at most 0.2 s out of date.
MAX_ENTRIES_PER_CHANGE = 4
MAX_BYTES_PER_SECOND = 500_000


def rank_by_urgency(episode: EpisodeMessage) -> tuple[bool, bool, int]:
    """Return a sort key that puts the most urgent episode first."""
    return episode.shelved, episode.acknowledged, -SEVERITIES.index(episode.severity)


@dataclass
class _PublishedList:
    entry_count: int = 0
    deferred_until: float = 0.0  # In monotonic seconds.
    change_count: int = 0  # Episode messages since it was published.


class ActiveListSchedule:
    def __init__(self) -> None:
        self._published: dict[str, _PublishedList] = {}
        self._outdated: dict[str, None] = {}  # Source names, in order of their first change.

    @property
    def has_outdated_lists(self) -> bool:
        return bool(self._outdated)

    def invalidate_list(self, name: str) -> None:
        self._outdated[name] = None

    def record_change(self, name: str) -> None:
        """Count one episode message of the source `name`."""
        self.invalidate_list(name)
        if published := self._published.get(name):
            published.change_count += 1

    def record_publication(self, name: str, entry_count: int, byte_count: int) -> None:
        del self._outdated[name]
        deferred_until = time.monotonic() + byte_count / MAX_BYTES_PER_SECOND
        self._published[name] = _PublishedList(entry_count, deferred_until)

    def cancel_deferrals(self) -> None:
        self._published.clear()

    def list_due_names(self, *, is_changing: bool = False) -> list[str]:
        """While `is_changing`, as during a bulk action, only time makes a list due."""
        now = time.monotonic()
        return [
            name
            for name in self._outdated
            if not (published := self._published.get(name))
            or now >= published.deferred_until
            or (
                not is_changing
                and published.change_count * MAX_ENTRIES_PER_CHANGE >= published.entry_count
            )
        ]
