"""Space packets: encodings, calibrators, layouts, times and damaged input."""

import random
import struct

import pytest
from space_packet_parser import ccsds_generator, load_xtce

from midwatch.daemon.payloads.decoder import Decoder
from midwatch.engine.telemetry.samples import NO_TIMESTAMP
from midwatch.engine.times import SECOND, format_time
from support import xtce
from support.payload_decoding import (
    EPOCH_SECONDS,
    RECEIVED_AT,
    TIMESTAMP,
    decode_message,
    get_reject_reasons,
    get_rows,
    get_values,
    make_decoder,
    make_message,
)
from support.xtce import (
    DEMO_DATABASE,
    DEMO_SUBSCRIPTION,
    JPSS_SUBSCRIPTION,
    format_entry,
    format_integer_encoding,
    format_packet_system,
    make_log_packet,
    make_packet,
    make_power_packet,
)

BYTE = ("Integer", format_integer_encoding(8))
POWER = make_power_packet(EPOCH_SECONDS)
SPLINE = (
    '<SplineCalibrator order="{}"><SplinePoint raw="10" calibrated="100"/>'
    '<SplinePoint raw="20" calibrated="400"/><SplinePoint raw="30" calibrated="900"/>'
    "</SplineCalibrator>"
)


def make_custom_decoder(directory, types, *arguments, **subscription):
    document = format_packet_system(types, *arguments)
    subscriptions = [{"format": "ccsds"} | subscription]
    return Decoder(xtce.load_xtce(directory, document, subscriptions=subscriptions))


def decode_data(decoder, data, apid=1):
    return decoder.decode([make_message("telemetry/K7", make_packet(bytes(data), apid))])


def decode_demo(*payloads, **settings):
    decoder = make_decoder(DEMO_SUBSCRIPTION, database={"xtce": DEMO_DATABASE}, **settings)
    return decoder.decode([make_message("packets/K7", payload) for payload in payloads])


def format_string(extent, encoding="UTF-8"):
    size = f"<SizeInBits>{extent}</SizeInBits>"
    return f'<StringDataEncoding encoding="{encoding}">{size}</StringDataEncoding>'


def format_location(anchor, offset):
    return (
        f'<LocationInContainerInBits referenceLocation="{anchor}"><FixedValue>{offset}</FixedValue>'
        "</LocationInContainerInBits>"
    )


def test_packet_gives_engineering_values_without_its_header():
    result = decode_demo(make_power_packet(EPOCH_SECONDS, 27.5, subseconds=0x4000))
    time = TIMESTAMP + SECOND // 4
    assert get_rows(result) == [
        ("K7", "mode", time, "NOMINAL", 0),
        ("K7", "bus_volts", time, 27.5, 0),
    ]
    assert result.samples["K7"].units == {"bus_volts": "V"}


def test_header_field_is_decoded_if_the_settings_name_it():
    assert get_values(decode_demo(POWER, channels={"primary/length": {}}))["primary/length"] == 8


@pytest.mark.parametrize(
    ("entry", "expected"), [({"limits": {"high": 7}}, 8), ({"unit": "B"}, None)]
)
def test_header_field_is_decoded_if_a_pattern_gives_it_limits(entry, expected):
    values = get_values(decode_demo(POWER, channels={"*/length": entry}))
    assert values.get("primary/length") == expected


@pytest.mark.parametrize(
    ("size", "attributes", "data", "expected"),
    [
        (12, 'encoding="twosComplement"', "ffe0", -2),
        (16, 'encoding="twosCompliment"', "fffe", -2),
        (8, 'encoding="onesComplement"', "fd", -2),
        (8, 'encoding="signMagnitude"', "82", -2),
        (16, 'encoding="BCD"', "0402", 42),
        (12, 'encoding="packedBCD"', "1230", 123),
        (16, 'byteOrder="leastSignificantByteFirst"', "3412", 0x1234),
        (24, 'byteOrder="leastSignificantByteFirst"', "563412", 0x123456),
        (32, 'byteOrder="1,0,3,2"', "56781234", 0x12345678),
        (8, 'bitOrder="leastSignificantBitFirst"', "c0", 3),
        (16, 'encoding="IEEE754"', "3e00", 1.5),
        (
            64,
            'encoding="IEEE754_1985" byteOrder="leastSignificantByteFirst"',
            "000000000000f83f",
            1.5,
        ),
        (32, 'encoding="MILSTD_1750A"', "50000004", 10),
        (48, 'encoding="MILSTD_1750A"', "400000018000", 1 + 2**-23),
    ],
)
def test_numeric_encodings(tmp_path, size, attributes, data, expected):
    encoding = format_integer_encoding(size, attributes)
    if "754" in attributes or "1750" in attributes:
        encoding = encoding.replace("Integer", "Float")
    decoder = make_custom_decoder(tmp_path, {"x": ("Float", encoding)})
    assert get_values(decode_data(decoder, bytes.fromhex(data))) == {"x": expected}


def test_random_bit_fields_equal_slices_of_a_bit_string(tmp_path):
    rng = random.Random(0)
    sizes = [rng.choice([1, 3, 4, 8, 8, 13, 16, 32, 50]) for _ in range(200)]
    types = {
        f"p{index}": ("Integer", format_integer_encoding(size)) for index, size in enumerate(sizes)
    }
    decoder = make_custom_decoder(tmp_path, types)
    for _ in range(3):
        data = rng.randbytes(sum(sizes) // 8 + 1)
        bits = iter("".join(f"{byte:08b}" for byte in data))
        expected = [int("".join(next(bits) for _ in range(size)), 2) for size in sizes]
        assert list(get_values(decode_data(decoder, data)).values()) == expected


@pytest.mark.parametrize(
    ("kind", "content", "data", "expected"),
    [
        ("Boolean", format_integer_encoding(8), b"\5", "True"),
        ("String", format_string("<Fixed><FixedValue>32</FixedValue></Fixed>"), b"12\0x", "12"),
        ("String", format_string('<LeadingSize sizeInBitsOfSizeTag="8"/>'), b"\2OK", "OK"),
        ("String", format_string("<TerminationChar>3B</TerminationChar>"), b"OK;", "OK"),
        ("String", format_string("<TerminationChar/>", "UTF-16"), b"\1\0\0A\0\0", "\u0100A"),
        ("Float", format_string("<Fixed><FixedValue>24</FixedValue></Fixed>"), b"1.5", 1.5),
    ],
)
def test_text_and_booleans_leave_the_next_field_in_position(
    tmp_path, kind, content, data, expected
):
    decoder = make_custom_decoder(tmp_path, {"x": (kind, content), "next": BYTE})
    assert get_values(decode_data(decoder, data + b"\7")) == {"x": expected, "next": 7}


@pytest.mark.parametrize(
    ("calibrator", "expected"),
    [
        (SPLINE.format(0), {5: 100, 19: 100, 20: 400, 40: 900}),
        (SPLINE.format(1), {5: -50, 15: 250, 30: 900, 40: 1400}),
        (SPLINE.format(2), {15: 225, 25: 625}),
        (
            '<PolynomialCalibrator><Term coefficient="-8" exponent="0"/>'
            '<Term coefficient="0.5" exponent="2"/></PolynomialCalibrator>',
            {0: -8, 6: 10},
        ),
        (
            "<MathOperationCalibrator><ThisParameterOperand/><ValueOperand>12</ValueOperand>"
            "<Operator>swap</Operator><Operator>/</Operator></MathOperationCalibrator>",
            {4: 3, 0: None},
        ),
    ],
)
def test_calibrators(tmp_path, calibrator, expected):
    encoding = format_integer_encoding(
        8, "", f"<DefaultCalibrator>{calibrator}</DefaultCalibrator>"
    )
    decoder = make_custom_decoder(tmp_path, {"x": ("Float", encoding)})
    assert {raw: get_values(decode_data(decoder, [raw]))["x"] for raw in expected} == expected


def test_context_from_another_packet_survives_a_restart(tmp_path):
    calibrators = (
        "<ContextCalibratorList><ContextCalibrator><ContextMatch>"
        f'<Comparison parameterRef="gain" value="1"/></ContextMatch><Calibrator>{SPLINE.format(1)}'
        "</Calibrator></ContextCalibrator></ContextCalibratorList>"
    )
    container = (
        f'<SequenceContainer name="Gain"><EntryList>{format_entry("gain")}</EntryList>'
        '<BaseContainer containerRef="Root"><RestrictionCriteria><Comparison parameterRef="apid" '
        'value="2"/></RestrictionCriteria></BaseContainer></SequenceContainer>'
    )
    types = {"gain": BYTE, "x": ("Float", format_integer_encoding(8, "", calibrators))}
    decoder, restarted = (
        make_custom_decoder(tmp_path, types, format_entry("x"), container) for _ in range(2)
    )
    assert get_values(decode_data(decoder, [10])) == {"x": 10}
    decode_data(decoder, [1], apid=2)
    restarted.restore_snapshot(decoder.create_snapshot())
    assert get_values(decode_data(restarted, [10])) == {"x": 100}


def test_packets_of_equal_length_get_their_own_layouts(tmp_path):
    condition = '<IncludeCondition><Comparison parameterRef="n" value="1"/></IncludeCondition>'
    repeat = (
        '<RepeatEntry><Count><DynamicValue><ParameterInstanceRef parameterRef="n"/></DynamicValue>'
        "</Count></RepeatEntry>"
    )
    contents = {
        "n": "",
        "optional": condition,
        "repeated": repeat,
        "last": format_location("containerEnd", 0),
        "second": format_location("containerStart", 56),
    }
    entries = "".join(format_entry(*item) for item in contents.items())
    decoder = make_custom_decoder(tmp_path, dict.fromkeys(contents, BYTE), entries)
    expected = {
        0: [],
        1: [("optional", 11), ("repeated", 12)],
        2: [("repeated", 11), ("repeated", 12)],
    }
    for count in (0, 1, 2, 1, 0):
        rows = [
            (row.channel, row.value) for row in get_rows(decode_data(decoder, [count, 11, 12, 13]))
        ]
        assert rows == [("n", count), *expected[count], ("last", 13), ("second", 11)]


def test_unsupported_entry_keeps_the_fields_before_it(tmp_path):
    entries = format_entry("a") + "<IndirectParameterRefEntry/>" + format_entry("b")
    result = decode_data(make_custom_decoder(tmp_path, {"a": BYTE, "b": BYTE}, entries), [1, 2])
    assert (get_values(result), get_reject_reasons(result)) == ({"a": 1}, ["bad_value"])


def test_container_that_includes_itself_is_rejected(tmp_path):
    decoder = make_custom_decoder(tmp_path, {}, '<ContainerRefEntry containerRef="Data"/>')
    assert get_reject_reasons(decode_data(decoder, [1])) == ["bad_value"]


@pytest.mark.parametrize(
    ("time", "data", "expected"),
    [
        (
            {"epoch": "1958-01-01", "fields": {"bits 48-63": "days", "bits 64-95": "ms"}},
            struct.pack(">HI", 23_109, 3_600_250),
            "2021-04-09T01:00:00.25",
        ),
        (  # TAI is 37 s ahead of UTC.
            {"scale": "tai", "fields": {"bits 48-79": "s", "bits 80-95": "fraction"}},
            struct.pack(">IH", 23_109 * 86_400 + 37, 0x8000),
            "2021-04-09T00:00:00.5",
        ),
        (
            {"epoch": "2030-01-01", "fields": {"bits 48-95": "1/256"}},
            (60 * 256 + 64).to_bytes(6),
            "2030-01-01T00:01:00.25",
        ),
    ],
)
def test_cds_and_cuc_times(tmp_path, time, data, expected):
    (row,) = get_rows(decode_data(make_custom_decoder(tmp_path, {"x": BYTE}, time=time), data))
    assert format_time(row.time).rstrip("0Z") == expected


def test_time_of_receipt_is_the_default(tmp_path):
    (row,) = get_rows(decode_data(make_custom_decoder(tmp_path, {"x": BYTE}), [1]))
    assert (row.time, row.flags) == (RECEIVED_AT, NO_TIMESTAMP)


@pytest.mark.parametrize(
    ("packet", "reasons"),
    [
        (make_packet(bytes(20), apid=99), ["unknown_packet"]),
        (make_packet(bytes(7), count=1), ["short_packet"]),
        (make_packet(bytes(6) + b"\xff\0", apid=2), ["short_packet"]),
        (make_packet(bytes(20), apid=2047), []),
    ],
)
def test_bad_packet_loses_no_other_in_its_message(packet, reasons):
    result = decode_demo(POWER + packet + make_log_packet(EPOCH_SECONDS, [1.5], "OK", 1))
    assert get_reject_reasons(result) == reasons
    expected = {"reading_count": 1, "readings[0]": 1.5, "text": "OK"}
    assert get_values(result) == {"mode": "NOMINAL", "bus_volts": 28} | expected


@pytest.mark.parametrize(
    ("tail", "reason"),
    [(POWER[:-1], "short_packet"), (POWER[:3], "short_packet"), (b'{"a": 1}', "malformed")],
)
def test_damaged_end_of_a_message_keeps_the_earlier_packets(tail, reason):
    result = decode_demo(POWER + tail)
    assert (get_reject_reasons(result), len(get_rows(result))) == ([reason], 2)


def test_only_a_forward_jump_is_a_sequence_gap():
    counts = [16_382, 16_383, 0, 0, 4, 5, 3, 4]
    result = decode_demo(*(make_power_packet(EPOCH_SECONDS, count=count) for count in counts))
    assert [reject.detail for reject in result.rejects] == [
        "APID 1 skips from count 0 to 4: 3 missing"
    ]
    assert len(get_rows(result)) == 2 * len(counts)


def test_jpss_values_equal_those_of_space_packet_parser(public_data):
    directory = public_data / "xtce/jpss"
    xtce_file, content = next(directory.glob("*.xml")), next(directory.glob("*.DAT1")).read_bytes()
    result = decode_message("packets/J1", content, JPSS_SUBSCRIPTION, database={"xtce": xtce_file})
    samples, definition = result.samples["J1"], load_xtce(xtce_file)
    expected = [
        list(definition.parse_bytes(packet).items())[10:] for packet in ccsds_generator(content)
    ]
    assert list(samples.names) == [name for name, _ in expected[0]]
    assert samples.value.tolist() == [value for fields in expected for _, value in fields]
    assert format_time(int(samples.time[0])) == "2021-04-09T00:00:00.007137Z"
    assert result.rejects == []
