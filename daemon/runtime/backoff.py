"""Retry delays.

Retry libraries wrap a blocking call and own the sleep. The callers here need only the delay: the
main loop must not block, and a bridge's thread waits on an event so that it can be stopped.
"""

import random


class ExponentialBackoff:
    def __init__(
        self,
        initial_seconds: float,
        max_seconds: float,
        *,
        multiplier: float = 2.0,
        jitter: float = 0.0,
    ) -> None:
        """Each delay is shortened by a random fraction of up to `jitter`."""
        self._initial_seconds, self._max_seconds = initial_seconds, max_seconds
        self._multiplier, self._jitter = multiplier, jitter
        self._delay_seconds = initial_seconds

    def next_delay(self) -> float:
        """Return the seconds to wait before the next attempt, and increase the following delay."""
        delay_seconds = self._delay_seconds
        self._delay_seconds = min(delay_seconds * self._multiplier, self._max_seconds)
        return delay_seconds * random.uniform(1 - self._jitter, 1)

    def reset(self) -> None:
        self._delay_seconds = self._initial_seconds
