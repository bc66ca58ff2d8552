"""Compares packet decoding with space_packet_parser, and times what a database adds."""

import random
import tempfile
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
from space_packet_parser import ccsds_generator, load_xtce

from benchmarks.commands import run_midwatch
from benchmarks.measure import PUBLIC_DATA, report_measurement, time_call
from midwatch.daemon.payloads.decoder import Decoder
from midwatch.daemon.settings.schema import Settings
from midwatch.engine.telemetry.derived import DerivedChannels, DerivedState
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import SECOND
from support.payload_decoding import get_rows, make_message
from support.xtce import (
    JPSS_SUBSCRIPTION,
    format_integer_encoding,
    format_packet_system,
    format_system,
    make_packet,
)

BATCH_SIZE = 1000  # Messages, each of one packet.
SUBSYSTEM_COUNT, SUBSYSTEM_SIZE = 40, 500
CALIBRATOR = (
    '<DefaultCalibrator><PolynomialCalibrator><Term coefficient="-3" exponent="0"/>'
    '<Term coefficient="0.01" exponent="1"/></PolynomialCalibrator></DefaultCalibrator>'
)
ALARM = (
    '<DefaultAlarm minViolations="2"><StaticAlarmRanges>'
    '<WarningRange minInclusive="{0}" maxInclusive="900"/>'
    '<CriticalRange minInclusive="-1" maxExclusive="999"/></StaticAlarmRanges></DefaultAlarm>'
)


def compare_decoders(label, xtce_file, packets, subscription, root):
    definition = load_xtce(xtce_file)
    decoder = Decoder(Settings(database={"xtce": xtce_file}, subscriptions=[subscription]))
    batches = list(
        batched(
            (make_message("packets/K7", packet) for packet in packets), BATCH_SIZE, strict=False
        )
    )
    reference = time_call(
        lambda: [definition.parse_bytes(packet, root_container_name=root) for packet in packets], 3
    )
    ours = time_call(lambda: [decoder.decode(batch) for batch in batches], 3)
    rows = [row for result in ours.result for row in get_rows(result)]
    field_count = len(rows) // len(packets)
    mismatch_count = sum(
        row.value != reference.result[index // field_count][row.channel]
        for index, row in enumerate(rows)
    )
    report_measurement(f"{label}: values compared", len(rows), at_least=len(packets))
    report_measurement(f"{label}: values that differ", mismatch_count, at_most=0)
    for name, timing in (("space_packet_parser", reference), ("Midwatch", ours)):
        report_measurement(f"{label}: {name}", len(packets) / timing.cpu_seconds, "packets/CPU s")
    speedup = reference.cpu_seconds / ours.cpu_seconds
    report_measurement(f"{label}: speed-up", speedup, "times", at_least=5)


def compare_packed_fields(directory, field_count):
    """Unaligned fields of 12 bits, of which a third are calibrated."""
    types = {
        f"p{index}": ("Float", format_integer_encoding(12, 'encoding="unsigned"', CALIBRATOR))
        if index % 3 == 0
        else ("Integer", format_integer_encoding(12, 'encoding="unsigned"'))
        for index in range(field_count)
    }
    namespace = 'xmlns="http://www.omg.org/spec/XTCE/20180204"'
    document = format_packet_system(types).replace("<SpaceSystem", f"<SpaceSystem {namespace}")
    (xtce_file := directory / "packed.xml").write_text(document)
    rng = random.Random(0)
    packets = [
        make_packet(rng.randbytes(field_count * 3 // 2), 1, count)
        for count in range(90_000 // field_count)
    ]
    subscription = {"topic": "packets/{source}", "format": "ccsds"}
    compare_decoders(f"{field_count} packed", xtce_file, packets, subscription, "Root")


def format_large_database(subsystem_count=SUBSYSTEM_COUNT):
    """Each parameter has its own type, with a unit, a calibrator and two alarm levels."""
    content = "<UnitSet><Unit>V</Unit></UnitSet>" + format_integer_encoding(16, "", CALIBRATOR)
    systems = []
    for system in range(subsystem_count):
        types = {
            f"s{system}_p{index}": ("Float", content + ALARM.format(index))
            for index in range(SUBSYSTEM_SIZE)
        }
        entries = "".join(f'<ParameterRefEntry parameterRef="{name}"/>' for name in types)
        container = (
            f'<SequenceContainer name="c"><EntryList>{entries}</EntryList></SequenceContainer>'
        )
        systems.append(format_system(types, container, f"S{system}"))
    return format_system({}, nested="".join(systems))


def format_table(channel_count):
    rows = (
        f"p{index},V,S{index % 40},-1,{index % 500},900,999\n" for index in range(channel_count)
    )
    return "channel,unit,subsystem,critical_low,warning_low,warning_high,critical_high\n" + "".join(
        rows
    )


def time_imports(directory, subsystem_count):
    channel_count = subsystem_count * SUBSYSTEM_SIZE
    contents = {"xtce": format_large_database(subsystem_count), "csv": format_table(channel_count)}
    for kind, content in contents.items():
        label = f"{channel_count:,} channels from {kind}"
        (path := directory / f"database.{kind}").write_text(content)
        timing = time_call(partial(Settings, database={kind: path}))
        database = timing.result.database.load_database()
        assert sum(database.channels[name].has_checks for name in database.names) == channel_count
        report_measurement(f"{label}: import", timing.cpu_seconds, "CPU s", at_most=5)
        (config_path := directory / "midwatch.yaml").write_text(f"database: {{{kind}: {path}}}")
        check_timing = run_midwatch("check", "--config", config_path)
        report_measurement(f"{label}: `check`", check_timing.cpu_seconds, "CPU s")


def time_derived_channels(channel_count):
    """Each derived channel is the product of two inputs of its own."""
    channels = {f"d{index}": {"derived": f"a{index} * b{index}"} for index in range(channel_count)}
    resolver = Settings(channels=channels).build_channel_resolver()
    names = [f"{letter}{index}" for index in range(channel_count) for letter in "ab"]
    for row_count in (1, 1000):
        derived, table = DerivedChannels(resolver, DerivedState()), np.ones((row_count, len(names)))
        blocks = (
            Samples.from_table(names, (index * row_count + np.arange(row_count)) * SECOND, table)
            for index in range(5)
        )
        seconds = min(
            time_call(partial(derived.add_derived_samples, block)).cpu_seconds for block in blocks
        )
        label = f"{channel_count} derived channels, {row_count:,} rows a call: each value"
        report_measurement(label, 1e6 * seconds / channel_count / row_count, "µs")


def main():
    with tempfile.TemporaryDirectory() as directory:
        for scale in (1, 10):
            time_imports(Path(directory), scale * SUBSYSTEM_COUNT // 10)
            time_derived_channels(20 * scale)
            compare_packed_fields(Path(directory), 60 * scale)
    if not (jpss := PUBLIC_DATA / "xtce/jpss").exists():
        print(f"JPSS is skipped: {jpss} is absent")
        return
    packets = list(map(bytes, ccsds_generator(next(jpss.glob("*.DAT1")).read_bytes())))
    compare_decoders("JPSS", next(jpss.glob("*.xml")), packets, JPSS_SUBSCRIPTION, "CCSDSPacket")


if __name__ == "__main__":
    main()
