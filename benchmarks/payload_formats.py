"""The CPU cost per sample of each payload format, relative to the default format.

Every format carries the same samples, 1 or 100 per message. Each is timed in the decoder alone,
and in a daemon with default settings that receives them through Mosquitto.
"""

import json
import math
import tempfile
from itertools import product

import numpy as np
import psutil

from benchmarks.measure import report_measurement, time_call
from midwatch.daemon.payloads.decoder import Decoder
from midwatch.daemon.payloads.messages import RawMessage
from midwatch.daemon.payloads.sparkplug_schema import Payload
from midwatch.daemon.settings.schema import Settings
from midwatch.engine.times import SECOND, format_time
from support.harness import DaemonHarness

START = 1_900_000_000
NAMES = [f"channel_{number:03}" for number in range(100)]
DURATION_SECONDS = {100: 1200, 1: 60}  # Duration of the telemetry, by samples per message.
SAMPLES_IN_BATCH = {1: 1000, 100: 10_000}


def encode_default(time, values):
    if len(values) == 1:
        ((name, value),) = values.items()
        return f"tm/K7/{name}", {"time": time, "value": value}
    return "tm/K7", {"time": time, "values": values}


def encode_text_times(time, values):
    return encode_default(format_time(time * SECOND + 1), values)


def encode_object(time, values):
    return "tm/K7", {"header": {"utc": time}, "data": values}


def encode_records(time, values):
    return "tm/K7", {
        "utc": time,
        "rows": [{"id": name, "eng": value} for name, value in values.items()],
    }


def encode_telegraf(time, values):
    return "tm/K7", {"name": "eps", "tags": {"box": "a"}, "fields": values, "timestamp": time}


def encode_influx(time, values):
    fields = ",".join(f"{name}={value}" for name, value in values.items())
    return "tm/K7", f"eps,box=a {fields} {time * SECOND}".encode()


def encode_senml(time, values):
    first, *others = ({"n": name, "v": value} for name, value in values.items())
    return "tm/K7", [{"bn": "eps/", "bt": time} | first, *others]


def encode_yamcs(time, values):
    shared = {"generationTime": format_time(time * SECOND), "acquisitionStatus": "ACQUIRED"}
    parameters = [
        shared
        | {"id": {"name": f"/K7/{name}"}, "engValue": {"type": "DOUBLE", "doubleValue": value}}
        for name, value in values.items()
    ]
    return "tm/K7", parameters[0] if len(parameters) == 1 else {"values": parameters}


def encode_sparkplug(time, values, birth=False):
    message = Payload(timestamp=time * 1000)
    for name, value in values.items():
        birth_fields = {"name": name, "datatype": 10} if birth else {}
        message.metrics.add(
            alias=int(name[-3:]), timestamp=time * 1000, double_value=value, **birth_fields
        )
    return f"tm/K7/{'NBIRTH' if birth else 'NDATA'}/bus", message.SerializeToString()


def encode_sparkplug_birth(time, values):
    return encode_sparkplug(time, values, birth=True)


FORMATS = {
    "default": (encode_default, {}),
    "RFC 3339 times": (encode_text_times, {}),
    "paths to an object": (encode_object, {"paths": {"time": "header.utc", "values": "data"}}),
    "paths to records": (
        encode_records,
        {"paths": {"records": "rows", "time": "$.utc", "channel": "id", "value": "eng"}},
    ),
    "telegraf": (encode_telegraf, {"format": "telegraf"}),
    "influx": (encode_influx, {"format": "influx"}),
    "senml": (encode_senml, {"format": "senml"}),
    "yamcs": (encode_yamcs, {"format": "yamcs"}),
    "sparkplug": (encode_sparkplug, {"format": "sparkplug"}),
}


def build_messages(encode, source, samples_per_message, seconds):
    """Return (topic, payload) pairs. The first is not timed: for Sparkplug it is the birth."""
    rows = np.random.default_rng(0).normal(28, 5, (seconds + 1, len(NAMES))).round(4).tolist()
    named = [list(zip(NAMES, row, strict=True)) for row in rows]
    first = (encode_sparkplug_birth if encode is encode_sparkplug else encode)(
        START, dict(named[0])
    )
    others = [
        encode(START + second, dict(row[offset : offset + samples_per_message]))
        for second, row in enumerate(named[1:], 1)
        for offset in range(0, len(NAMES), samples_per_message)
    ]
    return [
        (
            topic.replace("tm/K7", f"{source}/{source}"),
            body if isinstance(body, bytes) else json.dumps(body).encode(),
        )
        for topic, body in [first, *others]
    ]


def measure_decoder(format_name, samples_per_message):
    """Return the decoder's CPU seconds per sample."""
    encode, subscription = FORMATS[format_name]
    decoder = Decoder(Settings(subscriptions=[{"topic": "K7/#"} | subscription]))
    sent = build_messages(
        encode, "K7", samples_per_message, DURATION_SECONDS[samples_per_message] // 2
    )
    first, *others = (RawMessage(topic, payload, START * SECOND) for topic, payload in sent)
    decoder.decode([first])
    size = SAMPLES_IN_BATCH[samples_per_message] // samples_per_message

    def decode():
        batches = (
            decoder.decode(others[offset : offset + size]) for offset in range(0, len(others), size)
        )
        return sum(len(batch.samples["K7"]) for batch in batches)

    timing = time_call(decode, repeats=5)
    assert timing.result == len(others) * samples_per_message
    return timing.cpu_seconds / timing.result


def measure_daemon(harness, format_name, samples_per_message, source):
    """Return the daemon's CPU seconds per sample, for a backlog queued while it is suspended."""
    daemon = psutil.Process(harness.daemon.process.pid)
    first, *others = build_messages(
        FORMATS[format_name][0], source, samples_per_message, DURATION_SECONDS[samples_per_message]
    )
    total = harness.daemon.get_metric("midwatch_samples_total") + len(NAMES)
    harness.peer.publish(*first)
    harness.daemon.wait_for_metric("midwatch_samples_total", total)
    daemon.suspend()
    harness.peer.publish_all(others)
    before = sum(daemon.cpu_times()[:2])
    daemon.resume()
    harness.daemon.wait_for_metric(
        "midwatch_samples_total", total + len(others) * samples_per_message
    )
    return (sum(daemon.cpu_times()[:2]) - before) / (len(others) * samples_per_message)


def report_costs(scope, samples_per_message, costs, at_most=None):
    for format_name, cost in costs.items():
        label = f"{scope}, {samples_per_message} per message, {format_name}: {cost * 1e9:,.0f} ns"
        report_measurement(label, cost / costs["default"], "x the default", at_most=at_most)


def main():
    for samples_per_message in DURATION_SECONDS:
        report_costs(
            "decoder",
            samples_per_message,
            {
                format_name: measure_decoder(format_name, samples_per_message)
                for format_name in FORMATS
            },
        )
    # Each run uses its own source. The faster of two is kept, since one may include a checkpoint.
    runs = {
        f"s{number}": run for number, run in enumerate(product(range(2), DURATION_SECONDS, FORMATS))
    }
    subscriptions = [
        {"topic": f"{source}/#"} | FORMATS[format_name][1]
        for source, (*_, format_name) in runs.items()
    ]
    costs = {
        samples_per_message: dict.fromkeys(FORMATS, math.inf)
        for samples_per_message in DURATION_SECONDS
    }
    with (
        tempfile.TemporaryDirectory() as directory,
        DaemonHarness(directory, subscriptions=[*subscriptions, "warm-up/#"]) as harness,
    ):
        measure_daemon(harness, "default", 100, "warm-up")
        for source, (_, samples_per_message, format_name) in runs.items():
            costs[samples_per_message][format_name] = min(
                costs[samples_per_message][format_name],
                measure_daemon(harness, format_name, samples_per_message, source),
            )
    for samples_per_message in DURATION_SECONDS:
        report_costs("daemon", samples_per_message, costs[samples_per_message], at_most=3)


if __name__ == "__main__":
    main()
