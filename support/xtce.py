"""Builds small XTCE documents, and space packets that match them."""

import struct
from pathlib import Path

from midwatch.daemon.settings.schema import Settings

DEMO_DATABASE = Path(__file__).with_name("demo_mission.xml")
DEMO_SUBSCRIPTION = {
    "topic": "packets/{source}",
    "format": "ccsds",
    "time": {"fields": {"seconds": "s", "subseconds": "fraction"}},
}
JPSS_SUBSCRIPTION = DEMO_SUBSCRIPTION | {
    "time": {"epoch": "1958-01-01", "fields": {"DOY": "days", "MSEC": "ms", "USEC": "us"}}
}


def make_packet(data, apid=1, count=0):
    return struct.pack(">HHH", 0x0800 | apid, 0xC000 | count % 2**14, len(data) - 1) + data


def make_power_packet(seconds, volts=28.0, mode=1, count=0, subseconds=0):
    """Encode the container `Power` of DEMO_DATABASE."""
    data = struct.pack(">IHBH", seconds, subseconds, mode, round(volts * 100))
    return make_packet(data, 1, count)


def make_log_packet(seconds, readings, text, count=0):
    """Encode the container `Log` of DEMO_DATABASE."""
    data = struct.pack(f">IHB{len(readings)}f", seconds, 0, len(readings), *readings)
    return make_packet(data + text.encode() + b"\0", 2, count)


def format_system(types, containers="", name="Sat", nested="", algorithms=""):
    """`types` maps each parameter to its type's kind, content and, optionally, attributes."""
    type_elements = "\n".join(
        f'<{kind}ParameterType name="{key}_t" {" ".join(attributes)}>'
        f"{content}</{kind}ParameterType>"
        for key, (kind, content, *attributes) in types.items()
    )
    parameters = "\n".join(f'<Parameter name="{key}" parameterTypeRef="{key}_t"/>' for key in types)
    return (
        f'<SpaceSystem name="{name}"><TelemetryMetaData><ParameterTypeSet>\n{type_elements}\n'
        f"</ParameterTypeSet><ParameterSet>{parameters}</ParameterSet>"
        f"<ContainerSet>{containers}</ContainerSet><AlgorithmSet>{algorithms}</AlgorithmSet>"
        f"</TelemetryMetaData>{nested}</SpaceSystem>"
    )


def format_integer_encoding(size, attributes="", content=""):
    return f'<IntegerDataEncoding sizeInBits="{size}" {attributes}>{content}</IntegerDataEncoding>'


def format_entry(name, content=""):
    return f'<ParameterRefEntry parameterRef="{name}">{content}</ParameterRefEntry>'


def format_packet_system(types, entries=None, containers=""):
    """Add a primary header, and a container for APID 1 that has `entries` or every parameter."""
    sizes = {"flags": 5, "apid": 11, "sequence": 16, "length": 16}
    header = {key: ("Integer", format_integer_encoding(size)) for key, size in sizes.items()}
    entries = "".join(map(format_entry, types)) if entries is None else entries
    return format_system(
        header | types,
        '<SequenceContainer name="Root" abstract="true">'
        f"<EntryList>{''.join(map(format_entry, header))}</EntryList></SequenceContainer>"
        f'<SequenceContainer name="Data"><EntryList>{entries}</EntryList>'
        '<BaseContainer containerRef="Root"><RestrictionCriteria>'
        '<Comparison parameterRef="apid" value="1"/></RestrictionCriteria></BaseContainer>'
        f"</SequenceContainer>{containers}",
    )


def load_xtce(directory, document, **settings):
    (directory / "mission.xml").write_text(document)
    return Settings.model_validate({"database": {"xtce": directory / "mission.xml"}} | settings)
