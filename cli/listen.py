"""`midwatch check --listen`: live messages, as the daemon would decode them."""

import math
import time
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from typing import Any

import click
from paho.mqtt.client import MQTTMessage
from paho.mqtt.enums import MQTTErrorCode

from midwatch.cli.terminal import escape_unprintable
from midwatch.daemon.mqtt.connection import BrokerError, connect
from midwatch.daemon.mqtt.subscriber import list_topic_filters
from midwatch.daemon.payloads.decoder import Decoder, DecodeResult
from midwatch.daemon.payloads.messages import RawMessage
from midwatch.daemon.payloads.timestamps import guess_time_scale
from midwatch.daemon.settings.schema import Settings
from midwatch.engine.settings.patterns import matches_pattern
from midwatch.engine.telemetry.samples import (
    INVALID,
    NO_CATEGORY,
    NO_TIMESTAMP,
    PLAYBACK,
    STALE,
    Samples,
)
from midwatch.engine.times import format_time

_MAX_PRINTED_SAMPLES = 8
_MAX_CHANNELS = 100_000
_MAX_CACHED_SOURCES = 1000
_FLAG_LABELS = {
    NO_TIMESTAMP: "time of receipt",
    INVALID: "invalid",
    STALE: "stale",
    PLAYBACK: "playback",
}


class _MessagePrinter:
    def __init__(self, settings: Settings, show_all: bool) -> None:
        self._settings, self._show_all = settings, show_all
        self._get_resolver = lru_cache(_MAX_CACHED_SOURCES)(
            lambda source: settings.select_source(source).build_channel_resolver()
        )
        self.message_count = self._sample_count = 0
        self._rejects: Counter[str] = Counter()
        self._channels: set[tuple[str, str]] = set()

    def print_message(self, topic: str, received_at: int, decoded: DecodeResult) -> None:
        self.message_count += 1
        click.secho(escape_unprintable(topic), bold=True)
        for source, samples in decoded.samples.items():
            self._sample_count += len(samples)
            if len(self._channels) < _MAX_CHANNELS:
                self._channels.update((source, name) for name in samples.names)
            printed_count = (
                len(samples) if self._show_all else min(len(samples), _MAX_PRINTED_SAMPLES)
            )
            for row in range(printed_count):
                click.echo(f"  {escape_unprintable(self._format_sample(source, samples, row))}")
            if printed_count < len(samples):
                click.echo(f"  and {len(samples) - printed_count} more; --all shows them")
            if scale := guess_time_scale(int(samples.time[0]), received_at):
                hint = f"  with `time: {{scale: {scale}}}`, this timestamp would be current"
                click.secho(hint, fg="yellow")
        for reject in decoded.rejects:
            self._rejects[reject.reason] += 1
            click.secho(
                f"  rejected ({reject.reason}): {escape_unprintable(reject.detail)}", fg="red"
            )
        if decoded.rejects:
            click.echo(f"  payload: {repr(decoded.rejects[0].payload)[1:]}")

    def _format_sample(self, source: str, samples: Samples, row: int) -> str:
        name = samples.names[samples.channel[row]]
        category = NO_CATEGORY if samples.category is None else samples.category[row]
        value = (
            f"{samples.value[row]:.10g}"
            if category == NO_CATEGORY
            else f'"{samples.categories[category]}"'
        )
        if unit := self._get_resolver(source)(name).unit or samples.units.get(name):
            value += f" {unit}"
        notes = ", ".join(note for bit, note in _FLAG_LABELS.items() if samples.flags[row] & bit)
        timestamp = format_time(int(samples.time[row]))
        return f"{timestamp}  {source}  {name} = {value}" + (f"  ({notes})" if notes else "")

    def print_summary(self) -> None:
        sources = {source for source, _ in self._channels}
        click.echo(
            f"\nMessages: {self.message_count}. Samples: {self._sample_count}. "
            f"Sources: {len(sources)}. Channels: {len(self._channels)}."
        )
        for reason, count in self._rejects.most_common():
            click.echo(f"Rejected as {reason}: {count}.")
        names = {name for _, name in self._channels}
        for pattern in self._settings.channels if names else ():
            if not any(matches_pattern(name, pattern) for name in names):
                click.echo(f"No channel so far matches the settings for {pattern!r}.")


def show_messages(
    settings: Settings, count: int | None, seconds: float | None, show_all: bool
) -> None:
    decoder, printer = Decoder(settings), _MessagePrinter(settings, show_all)
    max_count, topic_filters = count or math.inf, list_topic_filters(settings)

    def on_message(client: Any, userdata: Any, message: MQTTMessage) -> None:
        if printer.message_count < max_count:
            now = time.time_ns()
            raw = RawMessage(message.topic, bytes(message.payload), now, bool(message.retain))
            printer.print_message(message.topic, now, decoder.decode([raw]))

    def on_subscribe(client: Any, userdata: Any, packet_id: int, reason_codes: Any, _: Any) -> None:
        for topic, reason_code in zip(topic_filters, reason_codes, strict=False):
            if reason_code.is_failure:
                raise BrokerError(f"the broker refused the subscription to {topic}: {reason_code}")
        click.echo("\nListening. Ctrl-C stops.\n")

    client = connect(settings.mqtt, "check")
    client.on_message, client.on_subscribe = on_message, on_subscribe
    # QoS 0, so that a slow terminal cannot make the broker queue messages for this client.
    client.subscribe([(topic, 0) for topic in topic_filters])
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    with suppress(KeyboardInterrupt):
        while printer.message_count < max_count and time.monotonic() < deadline:
            if client.loop(0.1) != MQTTErrorCode.MQTT_ERR_SUCCESS:
                printer.print_summary()
                raise BrokerError("the broker closed the connection")
    client.disconnect()
    printer.print_summary()
