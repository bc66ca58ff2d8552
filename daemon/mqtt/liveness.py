"""Detects within seconds that the broker hangs, or that it delivers no telemetry."""

import time

from paho.mqtt.client import Client

from midwatch.daemon.mqtt.connection import wait_until_readable
from midwatch.daemon.mqtt.subscriber import list_topic_filters
from midwatch.daemon.payloads.messages import RawMessage
from midwatch.daemon.runtime.problems import ProblemRegistry
from midwatch.daemon.settings.output_topics import compile_output_topic_pattern
from midwatch.daemon.settings.schema import Settings

_PROBE_IDLE_SECONDS = 2.0
_PROBE_TIMEOUT_SECONDS = 4.0  # Several round trips on a geostationary link.
# paho has no public call that sends PINGREQ. A broker must also answer an UNSUBSCRIBE, even for a
# filter that is not subscribed, and that changes nothing.
_PROBE_FILTER = "midwatch/liveness-probe"

_FIRST_TELEMETRY_TIMEOUT_SECONDS = 10.0
# Intake is steady once it has spanned this many distinct seconds. It has then stopped after a
# silence of this many times its longest gap, which is at least a second.
_STEADY_MIN_ARRIVALS = 10
_SILENCE_GAP_RATIO = 5


class ResponseMonitor:
    """Probes one idle connection. The keepalive takes a minute to give the same answer."""

    def __init__(self, client: Client, problems: ProblemRegistry) -> None:
        self._client, self._problems = client, problems
        self._read_at = time.monotonic()
        self._probed_at: float | None = None
        self.is_responding = True

    def record_response(self) -> None:
        self._read_at, self._probed_at, self.is_responding = time.monotonic(), None, True
        self._problems.clear("broker", "response")

    def check_response(self) -> None:
        now = time.monotonic()
        if now - self._read_at < _PROBE_IDLE_SECONDS or wait_until_readable(self._client, 0):
            return
        if self._probed_at is None:
            self._probed_at = now
            self._client.unsubscribe(_PROBE_FILTER)
        elif now - self._probed_at > _PROBE_TIMEOUT_SECONDS:
            self.is_responding = False
            text = (
                f"nothing is arriving: the broker at {self._client.host}:{self._client.port} "
                "is connected but does not respond"
            )
            self._problems.report_problem("broker", text, "response")


class IntakeMonitor:
    """A broker can grant a subscription and deliver nothing: Mosquitto does if an ACL denies it."""

    def __init__(self, settings: Settings, problems: ProblemRegistry) -> None:
        self._problems = problems
        self._arrival_count, self._arrived_at, self._longest_gap_seconds = 0, 0.0, 1.0
        self.apply_settings(settings)

    def apply_settings(self, settings: Settings) -> None:
        self._output_topic_pattern = compile_output_topic_pattern(settings)
        filters = list_topic_filters(settings)
        self._advice = (
            f"if it is being published, check that it matches {', '.join(filters)}, and that the "
            "broker's access rules let Midwatch read it"
        )

    def record_messages(self, messages: list[RawMessage]) -> None:
        if all(self._output_topic_pattern.fullmatch(message.topic) for message in messages):
            return
        now = time.monotonic()
        if self._arrival_count:
            self._longest_gap_seconds = max(self._longest_gap_seconds, now - self._arrived_at)
        self._arrival_count += not self._arrival_count or int(now) > int(self._arrived_at)
        self._arrived_at = now
        self._problems.clear("intake")

    def check_silence(self, receiving_since: float, has_sources: bool) -> None:
        """Call only while the daemon can receive, as it has since `receiving_since`."""
        silent_seconds = time.monotonic() - max(self._arrived_at, receiving_since)
        if not (self._arrival_count or has_sources):
            if silent_seconds > _FIRST_TELEMETRY_TIMEOUT_SECONDS:
                text = f"no telemetry has arrived yet; {self._advice}"
                self._problems.report_problem("intake", text)
        elif (
            self._arrival_count >= _STEADY_MIN_ARRIVALS
            and silent_seconds > _SILENCE_GAP_RATIO * self._longest_gap_seconds
        ):
            self._problems.report_problem("intake", f"all telemetry has stopped; {self._advice}")
