"""Encodes samples as default JSON packets that the daemon decodes to identical samples."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from midwatch.backtest.archives.diagnostics import quote_text
from midwatch.daemon.payloads.decoder import Decoder
from midwatch.daemon.payloads.messages import RawMessage
from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.topics import escape_level
from midwatch.detectors.protocol import Ints
from midwatch.engine.errors import InputError
from midwatch.engine.telemetry.samples import INVALID, NO_CATEGORY, PLAYBACK, STALE, Samples
from midwatch.engine.times import SECOND

_FLAG_KEYS = {INVALID: ("valid", False), STALE: ("stale", True), PLAYBACK: ("playback", True)}
_MAX_PAYLOAD_BYTES = 2**18  # The default maximum message size of some brokers.
_PROBE = b'{"time": "2030-01-01T00:00:00Z", "values": {"x": 1}}'


def list_candidate_topics(source: str, settings: Settings) -> list[str]:
    """Return the topics that a subscription might map to `source`."""
    level, topics = escape_level(source), []
    for subscription in settings.subscriptions:
        stem = subscription.filter.removesuffix("#").removesuffix("/").replace("+", level)
        topics += [f"{stem or 'telemetry'}/{level}", stem]
    return topics


def find_topic(source: str, settings: Settings) -> str:
    """Return a topic that `settings` maps to `source`, found by decoding a probe message."""
    decoder = Decoder(settings)
    for topic in list_candidate_topics(source, settings):
        samples = decoder.decode([RawMessage(topic, _PROBE, 0)]).samples.get(source)
        if samples and list(samples.names) == ["x"] and not samples.flags.any():
            return topic
    if len(source) > settings.caps.name_length:
        raise InputError(f"the source {quote_text(source)} is longer than caps.name_length")
    raise InputError(
        f"no subscription takes the default JSON packets for the source {quote_text(source)}; "
        "add one such as `- topic: telemetry/#` to the settings"
    )


class PacketEncoder:
    def __init__(self, settings: Settings, batch_size: int) -> None:
        self._max_payload_bytes = min(int(settings.payloads.max_size), _MAX_PAYLOAD_BYTES)
        self._batch_size = batch_size

    def encode_payloads(self, samples: Samples) -> Iterator[bytes]:
        packets = _build_packets(samples)
        payloads = [
            msgspec.json.encode(batch if len(batch) > 1 else batch[0])
            for index in range(0, len(packets), self._batch_size)
            if (batch := packets[index : index + self._batch_size])
        ]
        if max(map(len, payloads)) <= self._max_payload_bytes:
            yield from payloads
        elif len(samples) == 1:
            raise InputError(
                f"one sample takes more than payloads.max_size ({self._max_payload_bytes} bytes)"
            )
        else:
            yield from self.encode_payloads(samples[: len(samples) // 2])
            yield from self.encode_payloads(samples[len(samples) // 2 :])


def _build_packets(samples: Samples) -> list[dict[str, Any]]:
    category = np.full(len(samples), NO_CATEGORY) if samples.category is None else samples.category
    starts = _find_packet_starts(samples, category != NO_CATEGORY)
    names = [samples.names[code] for code in samples.channel.tolist()]
    values = samples.value.tolist()
    for index in np.flatnonzero(~np.isfinite(samples.value)).tolist():
        values[index] = json.dumps(values[index])  # "NaN" or "Infinity": JSON has no such number.
    ends = [*starts[1:].tolist(), len(samples)]
    number_ends = (
        starts + np.add.reduceat(category == NO_CATEGORY, starts, dtype=np.int64)
    ).tolist()
    categories = [
        samples.categories[code] if code != NO_CATEGORY else "" for code in category.tolist()
    ]
    packets = []
    for timestamp, flags, start, number_end, end in zip(
        _format_timestamps(samples.time[starts]),
        samples.flags[starts].tolist(),
        starts.tolist(),
        number_ends,
        ends,
        strict=True,
    ):
        packet: dict[str, Any] = {"time": timestamp}
        if start < number_end:
            packet["values"] = dict(
                zip(names[start:number_end], values[start:number_end], strict=True)
            )
        if number_end < end:
            packet["words"] = dict(
                zip(names[number_end:end], categories[number_end:end], strict=True)
            )
        if flags:
            packet.update(pair for bit, pair in _FLAG_KEYS.items() if flags & bit)
        packets.append(packet)
    if samples.units:
        first_indices = np.unique(samples.channel, return_index=True)[1]
        for first, index in zip(
            first_indices, starts.searchsorted(first_indices, "right") - 1, strict=True
        ):
            if unit := samples.units.get(names[first]):
                packets[index].setdefault("units", {})[names[first]] = unit
    return packets


def _find_packet_starts(samples: Samples, is_categorical: np.ndarray) -> Ints:
    """A packet has one timestamp and flag set, each channel at most once, and categories last."""
    starts = np.ones(len(samples), bool)
    starts[1:] = (np.diff(samples.time) != 0) | (np.diff(samples.flags) != 0)
    starts[1:] |= is_categorical[:-1] & ~is_categorical[1:]
    packet = starts.cumsum()
    order = samples.channel.argsort(kind="stable")
    is_repeat = (np.diff(samples.channel[order]) == 0) & (np.diff(packet[order]) == 0)
    latest = -1
    repeats = zip(order[1:][is_repeat].tolist(), order[:-1][is_repeat].tolist(), strict=True)
    for repeat, previous in sorted(repeats):
        if previous >= latest:
            starts[latest := repeat] = True
    return np.flatnonzero(starts)


def _format_timestamps(time: Ints) -> list[str]:
    """Format as text, because a JSON number of seconds cannot represent nanoseconds."""
    unit: Any = "ns" if (time % SECOND).any() else "s"
    return list(np.datetime_as_string(time.astype("datetime64[ns]"), unit, "UTC").tolist())
