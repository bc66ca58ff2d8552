"""Builds messages for the decoder, and converts its results to plain rows."""

import json
from typing import NamedTuple

from midwatch.daemon.payloads.decoder import Decoder
from midwatch.daemon.payloads.messages import RawMessage
from midwatch.daemon.payloads.sparkplug_schema import Payload
from midwatch.daemon.settings.schema import Settings
from midwatch.engine.telemetry.samples import NO_CATEGORY, ON_CHANGE
from midwatch.engine.times import SECOND

EPOCH_SECONDS = 1_900_000_000  # 2030-03-17T17:46:40Z
TIMESTAMP = EPOCH_SECONDS * SECOND
RECEIVED_AT = TIMESTAMP + 60 * SECOND


class DecodedRow(NamedTuple):
    source: str
    channel: str
    time: int
    value: float | str | None
    flags: int = 0


def make_decoder(*subscriptions, **settings):
    if subscriptions:
        settings["subscriptions"] = list(subscriptions)
    return Decoder(Settings.model_validate(settings))


def make_message(topic, payload, received_at=RECEIVED_AT, retained=False, queued=False):
    if not isinstance(payload, bytes):
        payload = (payload if isinstance(payload, str) else json.dumps(payload)).encode()
    return RawMessage(topic, payload, received_at, retained, queued)


def get_rows(result):
    rows = []
    for source, samples in result.samples.items():
        for row, value in enumerate(samples.value.tolist()):
            if samples.category is not None and samples.category[row] != NO_CATEGORY:
                value = samples.categories[samples.category[row]]
            name, time = samples.names[samples.channel[row]], int(samples.time[row])
            flags = int(samples.flags[row]) & ~ON_CHANGE  # It depends only on the format.
            rows.append(DecodedRow(source, name, time, value if value == value else None, flags))
    return rows


def get_reject_reasons(result):
    return [reject.reason for reject in result.rejects]


def get_values(result):
    return {row.channel: row.value for row in get_rows(result)}


def decode_message(topic, payload, subscription=None, **settings):
    return make_decoder(*filter(None, [subscription]), **settings).decode(
        [make_message(topic, payload)]
    )


def make_sparkplug_message(message_type, *metrics, device="", node="bus", **fields):
    message = Payload(**{"timestamp": EPOCH_SECONDS * 1000} | fields, metrics=metrics)
    return make_message(
        f"spBv1.0/K7/{message_type}/{node}/{device}".rstrip("/"), message.SerializeToString()
    )
