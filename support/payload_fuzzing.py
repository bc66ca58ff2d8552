"""Seeded mutations of valid messages in every format."""

import json
import random

from midwatch.engine.times import DAY, SECOND
from support.payload_decoding import (
    EPOCH_SECONDS,
    RECEIVED_AT,
    make_message,
    make_sparkplug_message,
)
from support.xtce import DEMO_DATABASE, DEMO_SUBSCRIPTION, make_log_packet, make_power_packet

SUBSCRIPTIONS = [
    "telemetry/#",
    {"topic": "influx/#", "format": "influx"},
    {"topic": "telegraf/#", "format": "telegraf", "source": "{sat}"},
    {"topic": "senml/#", "format": "senml"},
    {"topic": "yamcs/#", "format": "yamcs"},
    {"topic": "spBv1.0/#", "format": "sparkplug"},
    {
        "topic": "flat/#",
        "paths": {"time": "t", "values": "@", "unit": "u"},
        "time": {"scale": "gps"},
    },
    {
        "topic": "paths/#",
        "paths": {"records": "rows[*]", "source": "$.sat", "time": "$.t", "channel": "n"}
        | {"value": "max(v)", "valid": "ok", "unit": "u"},
    },
    DEMO_SUBSCRIPTION,
]
DATABASE = {"xtce": DEMO_DATABASE}
_DRIFT_PER_DAY = 0.1
_UNUSUAL_VALUES = [
    *(None, True, "", "SAFE", "27.9", "NaN", "x" * 300, "\0", "\ud800", "a/+/#", "\x1b[2J", "é"),
    *(
        0,
        -1,
        2**63,
        10**400,
        1e308,
        -1e308,
        5e-324,
        float("nan"),
        float("inf"),
        EPOCH_SECONDS * 1000,
        EPOCH_SECONDS - 10**6,
    ),
    *("2016-12-31T23:59:60Z", "0001-01-01T00:00:00+23:59", "2149-12-31T23:59:59Z"),
    *([], {}, [[[[[[[[[[1]]]]]]]]]], {"a": {"b": [1, "x"]}}, [{}], {"type": "ARRAY"}),
]
_BYTE_FRAGMENTS = [
    b'"',
    b"\\",
    b",",
    b" ",
    b"=",
    b"\n",
    b"\0",
    b"\xff",
    b"[" * 50,
    b"{",
    b"9" * 30,
    b"e99",
]


def _encode_sparkplug(message_type, *metrics, **fields):
    message = make_sparkplug_message(message_type, *metrics, **fields)
    return message.topic, message.payload


def _list_message_factories(time, value):
    parameter = {"generationTime": time * 1000, "acquisitionStatus": "ACQUIRED"}
    members = {"name": ["x"], "value": [{"type": "SINT64", "sint64Value": "5"}]}
    metric = {"name": "eps", "tags": {"sat": "K7"}, "fields": {"volts": value}, "timestamp": time}
    quality = {
        "keys": ["Quality", "engUnit"],
        "values": [{"int_value": 192}, {"string_value": "V"}],
    }
    template = {"metrics": [{"name": "rpm", "datatype": 3, "int_value": 9}]}
    birth = [
        {"name": "volts", "alias": 1, "datatype": 10, "double_value": value, "properties": quality},
        {"name": "wheel", "alias": 2, "template_value": template},
        {"name": "mode", "alias": 3, "string_value": "SAFE"},
    ]
    return [
        lambda: ("telemetry/K7/amps", value),
        lambda: ("telemetry/K7/volts", {"time": time, "value": value, "unit": "V", "valid": True}),
        lambda: ("telemetry/K7", [{"time": time, "values": {"volts": value, "mode": "SAFE"}}]),
        lambda: (
            "telemetry/K9",
            {"time": time, "words": {"m": "A"}, "units": {"m": "x"}, "playback": 1},
        ),
        lambda: (
            "influx/K7",
            f'eps,box=a\\ b volts={value},n=4i,mode="SAFE" {time}000000000\n'.encode(),
        ),
        lambda: ("telegraf/x", {"metrics": [metric]}),
        lambda: (
            "senml/K7",
            [{"bn": "eps/", "bt": time, "bv": 1, "n": "v", "v": value, "u": "V"}, {"t": 1, "s": 2}],
        ),
        lambda: (
            "yamcs/K7",
            parameter
            | {"id": {"name": "/p"}, "engValue": {"type": "AGGREGATE", "aggregateValue": members}},
        ),
        lambda: (
            "yamcs/K7",
            {
                "mapping": {"1": {"name": "/q"}},
                "values": [
                    parameter
                    | {"numericId": 1, "engValue": {"type": "DOUBLE", "doubleValue": value}}
                ],
            },
        ),
        lambda: ("flat/K7", {"t": time - 315_964_782, "volts": value, "u": {"volts": "V"}}),
        lambda: (
            "paths/x",
            {"sat": "K7", "t": time, "rows": [{"n": "volts", "v": [value], "ok": 1, "u": "V"}]},
        ),
        lambda: _encode_sparkplug(
            "NBIRTH", {"name": "bdSeq", "long_value": 3}, *birth, timestamp=time * 1000, seq=0
        ),
        lambda: _encode_sparkplug(
            "NDATA", {"alias": 1, "double_value": value}, timestamp=time * 1000
        ),
        lambda: ("packets/K7", make_power_packet(time, value, count=time)),
        lambda: (
            "packets/K7",
            make_log_packet(time, [value, 1.5], "ok", time) + make_power_packet(time, value),
        ),
        lambda: _encode_sparkplug("NDEATH", {"name": "bdSeq", "long_value": time % 5}),
    ]


def _mutate_document(document, rng):
    """Return `document` with one key or value replaced by an unusual one."""
    if not isinstance(document, dict | list) or not document or rng.random() < 0.1:
        return rng.choice(_UNUSUAL_VALUES)
    key = rng.choice(list(document)) if isinstance(document, dict) else rng.randrange(len(document))
    mutated = document.copy()
    if isinstance(document, dict) and rng.random() < 0.15:
        mutated[str(rng.choice(_UNUSUAL_VALUES))] = mutated.pop(key)
    else:
        mutated[key] = _mutate_document(document[key], rng)
    return mutated


def _mutate_bytes(payload, rng):
    for _ in range(rng.randint(1, 3)):
        offset = rng.randint(0, len(payload))
        fragment = rng.choice(
            [b"", rng.randbytes(1), rng.choice(_BYTE_FRAGMENTS), payload[offset // 2 : offset]]
        )
        payload = payload[:offset] + fragment + payload[offset + rng.choice([0, 1, 1, 5]) :]
    return payload


def generate_fuzzed_messages(count, seed, interval=SECOND // 20):
    """Yield a message every `interval` nanoseconds. About one in ten is not mutated.

    The original values start to drift after 30 days.
    """
    rng = random.Random(seed)
    for index in range(count):
        age = index * interval
        value = round(rng.gauss(28, 1) + _DRIFT_PER_DAY * max(age / DAY - 30, 0), 2)
        topic, payload = rng.choice(_list_message_factories(EPOCH_SECONDS + age // SECOND, value))()
        mutation_draw = rng.random()
        if not isinstance(payload, bytes):
            mutates_document = mutation_draw > 0.5
            payload = json.dumps(
                _mutate_document(payload, rng) if mutates_document else payload
            ).encode()
            mutation_draw = 0 if mutates_document else mutation_draw
        if mutation_draw > 0.15:
            payload = _mutate_bytes(payload, rng)
        elif mutation_draw > 0.1:
            topic = _mutate_bytes(topic.encode(), rng).decode(errors="replace")
        yield make_message(
            topic,
            payload,
            RECEIVED_AT + age,
            rng.random() < 0.02,
            rng.random() < 0.02,
        )
