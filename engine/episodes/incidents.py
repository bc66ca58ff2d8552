"""Groups the episodes of a source that began together."""

from collections.abc import Iterable
from hashlib import blake2b

from midwatch.engine.episodes.episode import Episode
from midwatch.engine.times import MINUTE

# An episode joins an incident that began within this time of its own onset.
_INCIDENT_WINDOW = 5 * MINUTE
# A limit is checked at its sample, a row is scored at its last sample, and staleness after that.
_KIND_ORDER = ("limit", "learned", "stale", "silent")


class Incidents:
    def __init__(self, source: str, episodes: Iterable[Episode]) -> None:
        self._source = source
        # The first episode of each incident, by `_get_key`. No two incidents share a key, because
        # they begin more than `_INCIDENT_WINDOW` apart.
        self._first_episodes = {
            _get_key(episode): episode for episode in episodes if episode.starts_incident
        }

    def assign_incident(self, episode: Episode) -> None:
        if episode.kind == "silent":  # Its onset is the last contact, and not that of a fault.
            episode.incident_id = episode.id
            return
        epoch, interval = key = _get_key(episode)
        for offset in (0, -1, 1):
            first = self._first_episodes.get((epoch, interval + offset))
            if first and abs(first.onset - episode.onset) <= _INCIDENT_WINDOW:
                episode.incident_id = first.incident_id
                return
        # The id depends on the interval, and not on which check reported first.
        episode.incident_id = blake2b(repr((self._source, key)).encode(), digest_size=8).hexdigest()
        episode.starts_incident, self._first_episodes[key] = True, episode


def get_detection_order(episode: Episode) -> tuple[bool, int, int]:
    """Return a sort key that gives the order in which episodes open, one sample at a time."""
    return episode.playback, episode.detected_at, _KIND_ORDER.index(episode.kind)


def _get_key(episode: Episode) -> tuple[int, int]:
    return episode.epoch, episode.onset // _INCIDENT_WINDOW
