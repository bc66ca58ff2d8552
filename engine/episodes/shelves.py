"""A source's shelves, and which episodes they cover.

An episode's own shelf applies by the wall clock. A planned window applies while either the wall
clock or the episode's telemetry time is inside it, so it is kept after it has expired.
"""

from collections import defaultdict

import msgspec

from midwatch.engine.actions import Shelve
from midwatch.engine.episodes.episode import Episode
from midwatch.engine.errors import InputError
from midwatch.engine.settings.patterns import matches_pattern
from midwatch.engine.times import FOREVER

_MAX_WINDOWS = 1000  # Every episode is tested against every window.
_MAX_SHELVES = 100_000  # Including those of single episodes, which a flood needs by the thousand.
_MAX_PAST_WINDOWS = 200  # The oldest is discarded first.


class Shelves:
    def __init__(self, current: dict[str, Shelve], past_windows: list[Shelve]) -> None:
        self._current = current
        self._past_windows = past_windows
        self._by_episode: dict[str, list[Shelve]] = defaultdict(list)
        for shelf in current.values():
            if shelf.episode_id is not None:
                self._by_episode[shelf.episode_id].append(shelf)
        self._rebuild_windows()

    def add_shelf(self, shelf: Shelve) -> None:
        if shelf.until <= max(shelf.start, shelf.at):
            raise InputError("a shelf must end in the future, and after it starts")
        if len(self._current) >= _MAX_SHELVES:
            raise InputError(f"a source can have at most {_MAX_SHELVES} shelves")
        window_count = len(self._windows) - len(self._past_windows)
        if shelf.episode_id is None and window_count >= _MAX_WINDOWS:
            raise InputError(f"a source can have at most {_MAX_WINDOWS} planned windows")
        self._current[shelf.shelf_id] = shelf
        if shelf.episode_id is None:
            self._rebuild_windows()
        else:
            self._by_episode[shelf.episode_id].append(shelf)

    def remove_shelf(self, shelf_id: str, now: int) -> Shelve:
        """Remove a shelf. A window still covers the timestamps from its start to `now`."""
        shelf = self._current.pop(shelf_id)
        if shelf.episode_id is not None:
            self._by_episode[shelf.episode_id].remove(shelf)
            if not self._by_episode[shelf.episode_id]:
                del self._by_episode[shelf.episode_id]
            return shelf
        if shelf.start < now:
            self._past_windows.append(msgspec.structs.replace(shelf, until=min(shelf.until, now)))
            del self._past_windows[:-_MAX_PAST_WINDOWS]
        self._rebuild_windows()
        return shelf

    def remove_expired(self, now: int) -> list[Shelve]:
        expired_ids = [shelf.shelf_id for shelf in self._current.values() if shelf.until <= now]
        return [self.remove_shelf(shelf_id, now) for shelf_id in expired_ids]

    def remove_episode_shelves(self, episode: Episode, now: int) -> None:
        for shelf in list(self._by_episode.get(episode.id, [])):
            self.remove_shelf(shelf.shelf_id, now)

    def is_covered(self, episode: Episode, now: int) -> bool:
        if any(shelf.start <= now < shelf.until for shelf in self._by_episode.get(episode.id, [])):
            return True
        times = (now, episode.estimate_telemetry_time(now))
        patterns = [
            pattern
            for window in self._windows
            if any(window.start <= time < window.until for time in times)
            for pattern in window.channels
        ]
        return bool(patterns) and all(
            any(matches_pattern(channel, pattern) for pattern in patterns)
            for channel in episode.readings
        )

    def find_next_boundary(self, now: int) -> int:
        """Return the first wall-clock time after `now` at which a shelf starts or expires."""
        return _find_next_time(now, list(self._current.values()))

    def find_next_window_boundary(self, timestamp: int) -> int:
        return _find_next_time(timestamp, self._windows)

    def _rebuild_windows(self) -> None:
        current_windows = [shelf for shelf in self._current.values() if shelf.episode_id is None]
        self._windows = self._past_windows + current_windows


def _find_next_time(after: int, shelves: list[Shelve]) -> int:
    boundaries = (time for shelf in shelves for time in (shelf.start, shelf.until))
    return min((time for time in boundaries if time > after), default=FOREVER)
