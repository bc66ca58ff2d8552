"""Estimates for how long the broker has had a backlog, which MQTT does not report.

A daemon that keeps up spends time idle, waiting for messages. One that drains a backlog does not.
"""

import time

_CAUGHT_UP_IDLE_SECONDS = 0.25  # This much idle time since the last sign of a backlog ends the lag.
# NATS and RabbitMQ may start to send a resumed session's queue after the SUBACK.
_FIRST_MESSAGE_TIMEOUT_SECONDS = 1.0
_MAX_ARRIVAL_DELAY_SECONDS = 10.0  # With more lag, arrival time cannot serve as a timestamp.
# After an outage the broker sends one in-flight window at a time, so a batch of this many messages
# may indicate a longer backlog.
_MIN_WINDOW_SIZE = 10


class LagEstimator:
    def __init__(self, session_resumed: bool = False) -> None:
        self._draining_session = session_resumed
        self._lagging_since = time.monotonic() if session_resumed else None
        self._message_count = 0
        self._total_idle_seconds = self._idle_seconds = 0.0

    @property
    def seconds(self) -> float:
        """The time since the daemon last kept up, or zero if it does now."""
        return 0.0 if self._lagging_since is None else time.monotonic() - self._lagging_since

    @property
    def is_delayed(self) -> bool:
        """True if messages that arrive now were queued too long to be dated by arrival time."""
        return self._draining_session or self.seconds > _MAX_ARRIVAL_DELAY_SECONDS

    def record_batch(self, message_count: int, has_more: bool) -> None:
        if message_count and not self._message_count:
            self._idle_seconds = 0.0
        self._message_count += message_count
        may_be_full_window = self._draining_session and message_count >= _MIN_WINDOW_SIZE
        just_resumed = self._total_idle_seconds < _MAX_ARRIVAL_DELAY_SECONDS
        if has_more or (may_be_full_window and just_resumed):
            self.record_backlog()

    def record_backlog(self) -> None:
        self._idle_seconds = 0.0
        self._lagging_since = self._lagging_since or time.monotonic()

    def record_idle_time(self, seconds: float) -> None:
        self._idle_seconds += seconds
        self._total_idle_seconds += seconds
        is_started = self._message_count or not self._draining_session
        timeout_seconds = _CAUGHT_UP_IDLE_SECONDS if is_started else _FIRST_MESSAGE_TIMEOUT_SECONDS
        if self._idle_seconds >= timeout_seconds:
            self._draining_session, self._lagging_since = False, None
