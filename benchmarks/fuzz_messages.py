"""Sends a million corrupt messages of every format through the decoder and the engine.

Half arrive 20 a second. The others span four months and drift, so that advisories are computed
from them. No exception may be raised, every message that results must match its schema, and a
fuzzed source must still alarm afterwards, on a JSON value and on a CCSDS packet.
"""

import argparse
import sys
from collections import Counter
from itertools import batched

import msgspec
import numpy as np

from benchmarks.measure import get_cpu_seconds, get_peak_megabytes, report_measurement
from midwatch.daemon.payloads.decoder import Decoder
from midwatch.daemon.settings.schema import Settings
from midwatch.engine.models.bundle import FitFailure
from midwatch.engine.source import Source
from midwatch.engine.storage.memory_history import MemoryHistory
from midwatch.engine.times import DAY, SECOND
from support.payload_decoding import EPOCH_SECONDS, make_message
from support.payload_fuzzing import DATABASE, SUBSCRIPTIONS, generate_fuzzed_messages
from support.xtce import make_log_packet

BATCH_SIZE = 2000
LONG_DURATION = 120 * DAY
# No fuzzed message has these channels, so no earlier episode can cover their violations.
CANARY_READING_COUNT = 200
CANARIES = ("canary", f"readings[{CANARY_READING_COUNT - 1}]")
CHANNELS = {"volts": {"limits": {"low": 20, "high": 36}}}
CHANNELS |= {name: {"limits": {"high": 1}} for name in CANARIES}


class IngestPipeline:
    def __init__(self):
        caps = {"sources": 16, "channels": 100}
        self.settings = Settings(
            subscriptions=SUBSCRIPTIONS, channels=CHANNELS, caps=caps, database=DATABASE
        )
        self.decoder, self.sources = Decoder(self.settings), {}
        self.counts, self.internal_errors = Counter(), []

    def process_messages(self, messages):
        decoded = self.decoder.decode(messages)
        self.counts.update(f"rejected: {reject.reason}" for reject in decoded.rejects)
        self.internal_errors += [
            reject for reject in decoded.rejects if reject.reason == "internal"
        ]
        now = messages[-1].received_at
        for name, samples in decoded.samples.items():
            if "bus_volts" in samples.names:
                is_packet = samples.channel == samples.names.index("bus_volts")
                self.counts["power packets decoded"] += np.count_nonzero(is_packet)
            if name not in self.sources and len(self.sources) < self.settings.caps.sources:
                self.sources[name] = Source(name, self.settings, MemoryHistory(None))
            if source := self.sources.get(name):
                source.feed_samples(samples, now)
                self.advance_source(source, now)

    def advance_source(self, source, now):
        source.advance_wall_clock(now)
        while request := source.pending_fit:  # Online scoring would wait for it.
            source.deliver_fit_result(FitFailure(request.model_id, "not fitted"))
            if not source.is_waiting:
                break
        report = source.drain()
        for message in (*report.messages, *report.advisories):  # NaN would become null.
            assert msgspec.json.decode(msgspec.json.encode(message), type=type(message)) == message
        self.counts["samples accepted"] += report.accepted_count
        self.counts["episode messages"] += len(report.messages)
        self.counts["advisory messages"] += len(report.advisories)
        self.counts.update({f"engine: {key}": count for key, count in report.outcomes.items()})

    def count_canary_alarms(self, now):
        """Violate one limit with JSON and one with a packet, and count the resulting alarms."""
        packet = make_log_packet(now // SECOND, [2] * CANARY_READING_COUNT, "ok")
        messages = [("telemetry/K7/canary", 2), ("packets/K7", packet)]
        self.process_messages([make_message(*message, now) for message in messages])
        # Corrupt timestamps may have advanced the source's clock. A violation is then evaluated as
        # playback, once an idle interval ends the playback dump.
        self.advance_source(source := self.sources["K7"], now + 300 * SECOND)
        return len({item.channel for item in source.list_open_episodes()} & set(CANARIES))


def run_fuzzer(message_count, seed, interval):
    """Return True if every check passed."""
    print(f"{message_count:,} messages over {message_count * interval / DAY:.1f} days")
    pipeline = IngestPipeline()
    pipeline.process_messages(
        [make_message("telemetry/K7/volts", {"time": EPOCH_SECONDS, "value": 28})]
    )
    messages = generate_fuzzed_messages(message_count, seed, interval)
    for batch in batched(messages, BATCH_SIZE, strict=False):
        pipeline.process_messages(batch)
    alarm_count = pipeline.count_canary_alarms((batch[-1].received_at // SECOND + 1) * SECOND)
    is_long = message_count * interval > LONG_DURATION // 2
    min_counts = {"power packets decoded": message_count // 100, "advisory messages": int(is_long)}
    print(*pipeline.internal_errors[:5], sep="\n", end="")
    verdicts = [
        *(
            report_measurement(f"  {name}", pipeline.counts[name], at_least=min_counts.get(name))
            for name in sorted({*pipeline.counts, *min_counts})
        ),
        report_measurement("  internal decoder errors", len(pipeline.internal_errors), at_most=0),
        report_measurement("  alarms on two violations afterwards", alarm_count, at_least=2),
    ]
    return all(verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    count = options.messages // 2
    passed = run_fuzzer(count, options.seed, SECOND // 20)
    passed &= run_fuzzer(count, options.seed + 1, LONG_DURATION // count)
    report_measurement("peak memory", get_peak_megabytes(), "MB")
    report_measurement("CPU time, including message generation", get_cpu_seconds(), "s")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
