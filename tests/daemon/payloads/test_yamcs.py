"""Payloads are written by the official client's own message types."""

import pytest
from yamcs.protobuf._vendor.google.protobuf.json_format import MessageToDict
from yamcs.protobuf.processing.processing_pb2 import SubscribeParametersData
from yamcs.protobuf.pvalue.pvalue_pb2 import ParameterData, ParameterValue

from midwatch.engine.telemetry.samples import INVALID, STALE
from support.payload_decoding import (
    EPOCH_SECONDS,
    TIMESTAMP,
    DecodedRow,
    decode_message,
    get_reject_reasons,
    get_rows,
    get_values,
    make_decoder,
    make_message,
)

YAMCS = {"format": "yamcs"}
DOUBLE_ONE = {"type": "DOUBLE", "double_value": 1}


def to_camel_case(value):
    """Rename the `*_value` keys in `value` to the client's camel case."""
    if isinstance(value, list):
        return [to_camel_case(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {key.replace("_v", "V"): to_camel_case(item) for key, item in value.items()}


def make_parameter(value=DOUBLE_ONE, **fields):
    fields = fields or {"id": {"name": "/K7/p"}}
    return ParameterValue(
        engValue=to_camel_case(value), generationTime={"seconds": EPOCH_SECONDS}, **fields
    )


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"type": "FLOAT", "float_value": 27.5}, {"K7/p": 27.5}),
        ({"type": "SINT32", "sint32_value": -4}, {"K7/p": -4}),
        ({"type": "UINT32", "uint32_value": 0}, {"K7/p": 0}),
        ({"type": "SINT64", "sint64_value": -(2**40)}, {"K7/p": -(2**40)}),
        ({"type": "UINT64", "uint64_value": 2**63}, {"K7/p": 2**63}),
        ({"type": "TIMESTAMP", "timestamp_value": 5000}, {"K7/p": 5000}),
        ({"type": "BOOLEAN", "boolean_value": False}, {"K7/p": 0}),
        ({"type": "STRING", "string_value": "v2"}, {"K7/p": "v2"}),
        ({"type": "ENUMERATED", "string_value": "9600", "sint64_value": 2}, {"K7/p": "9600"}),
        ({"type": "ARRAY", "array_value": [DOUBLE_ONE, DOUBLE_ONE]}, {"K7/p[0]": 1, "K7/p[1]": 1}),
        (
            {"type": "AGGREGATE", "aggregate_value": {"name": ["x"], "value": [DOUBLE_ONE]}},
            {"K7/p/x": 1},
        ),
    ],
)
def test_each_type_of_value(value, expected):
    result = decode_message("telemetry/K7", MessageToDict(make_parameter(value)), YAMCS)
    assert (get_values(result), get_reject_reasons(result)) == (expected, [])


def test_invalid_values_do_not_discard_the_batch():
    invalid_values = [
        {"type": "DOUBLE", "double_value": float("nan")},
        {"type": "BINARY", "binary_value": b"x"},
        {"type": "NONE"},
    ]
    batch = ParameterData(
        parameter=[make_parameter(value) for value in [*invalid_values, DOUBLE_ONE]]
    )
    result = decode_message("telemetry/K7", MessageToDict(batch), YAMCS)
    assert get_rows(result) == [DecodedRow("K7", "K7/p", TIMESTAMP, value) for value in (None, 1)]
    assert get_reject_reasons(result) == ["bad_value", "not_finite", "null"]


def test_status_change_at_the_same_timestamp_is_a_separate_sample():
    batch = [
        MessageToDict(
            make_parameter(id={"namespace": "/K7", "name": "p"}, acquisitionStatus=status)
        )
        for status in ("ACQUIRED", "EXPIRED", "INVALID")
    ]
    expected = [DecodedRow("K7", "K7/p", TIMESTAMP, 1, flags) for flags in (0, STALE, INVALID)]
    assert get_rows(decode_message("telemetry/K7", batch, YAMCS)) == expected


def make_frame(topic="telemetry/K7", call=1, seq=1, **fields):
    data = MessageToDict(SubscribeParametersData(**fields))
    return make_message(topic, {"type": "parameters", "call": call, "seq": seq, "data": data})


def test_numeric_ids_resolve_through_a_mapping_that_survives_a_restart():
    first, second = make_decoder(YAMCS), make_decoder(YAMCS)
    update = make_frame(values=[make_parameter(numericId=7)])
    assert get_reject_reasons(first.decode([update])) == ["unknown_alias"]
    assert not first.decode([make_frame(mapping={7: {"name": "/K7/p"}})]).rejects
    second.restore_snapshot(first.create_snapshot())
    assert get_rows(second.decode([update])) == [DecodedRow("K7", "K7/p", TIMESTAMP, 1)]


def make_mapping_frame(name, **envelope):
    return make_frame(mapping={1: {"name": f"/{name}"}}, **envelope)


def make_value_frame(seq, **envelope):
    return make_frame(seq=seq, values=[make_parameter(numericId=1)], **envelope)


@pytest.mark.parametrize("envelope", [{"topic": "telemetry/K7/aocs"}, {"call": 2}])
def test_forwarders_of_one_source_have_separate_numeric_ids(envelope):
    frames = [make_mapping_frame("EPS/volts"), make_mapping_frame("AOCS/rpm", **envelope)]
    frames += [make_value_frame(2), make_value_frame(2, **envelope)]
    rows = get_rows(make_decoder(YAMCS).decode(frames))
    assert [row.channel for row in rows] == ["EPS/volts", "AOCS/rpm"]


@pytest.mark.parametrize("earlier_frame_count", [0, 5])
def test_ids_that_two_forwarders_define_on_one_topic_are_rejected(earlier_frame_count):
    decoder = make_decoder(YAMCS)
    earlier_frames = [make_value_frame(2 + index) for index in range(earlier_frame_count)]
    decoder.decode([make_mapping_frame("volts"), *earlier_frames, make_mapping_frame("rpm")])
    result = decoder.decode([make_value_frame(2 + earlier_frame_count), make_value_frame(2)])
    assert not result.samples
    assert ["its own topic" in reject.detail for reject in result.rejects] == [True, True]


def test_a_restarted_forwarder_may_redefine_its_ids():
    frames = [make_mapping_frame("volts"), make_value_frame(2)]
    frames += [make_mapping_frame("rpm"), make_value_frame(2), make_value_frame(3)]
    rows = get_rows(make_decoder(YAMCS).decode(frames))
    assert [row.channel for row in rows] == ["volts", "rpm", "rpm"]
