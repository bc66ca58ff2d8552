import pytest
from hypothesis import given
from hypothesis import strategies as st

from midwatch.daemon.topics import escape_level, unescape_level
from midwatch.engine.telemetry.samples import INVALID, NO_TIMESTAMP, PLAYBACK, QUEUED, STALE
from midwatch.engine.times import EARLIEST, LATEST, format_time
from support.payload_decoding import (
    EPOCH_SECONDS,
    RECEIVED_AT,
    TIMESTAMP,
    DecodedRow,
    decode_message,
    get_reject_reasons,
    get_rows,
    get_values,
    make_decoder,
    make_message,
)


@pytest.mark.parametrize(
    ("payload", "value"),
    [
        ("27.9", 27.9),
        (" -3\r\n", -3),
        ("+5", 5),
        (".5", 0.5),
        ("\ufeff27.9", 27.9),
        ("true", 1),
        ("False", 0),
        ('"SAFE"', "SAFE"),
        ('"27.9"', 27.9),
        ('{"value": 27.9}', 27.9),
    ],
)
def test_value_without_timestamp_uses_receipt_time(payload, value):
    result = decode_message("telemetry/K7/eps/volts", payload)
    assert get_rows(result) == [DecodedRow("K7", "eps/volts", RECEIVED_AT, value, NO_TIMESTAMP)]
    assert not result.rejects


def test_only_samples_without_timestamp_are_flagged_as_queued():
    messages = [
        make_message("telemetry/K7/v", payload, queued=True)
        for payload in (1, {"time": EPOCH_SECONDS, "value": 2})
    ]
    assert [row.flags for row in get_rows(make_decoder().decode(messages))] == [
        NO_TIMESTAMP | QUEUED,
        0,
    ]


def test_packet_gives_one_sample_per_value():
    result = decode_message(
        "telemetry/K7", {"time": EPOCH_SECONDS + 0.5, "values": {"volts": 27.9, "mode": "SAFE"}}
    )
    time = TIMESTAMP + 500_000_000
    assert get_rows(result) == [
        DecodedRow("K7", "volts", time, 27.9),
        DecodedRow("K7", "mode", time, "SAFE"),
    ]
    assert result.samples["K7"].received.tolist() == [RECEIVED_AT, RECEIVED_AT]


def test_nested_values_and_deeper_topics_make_longer_names():
    packet = {"values": {"a": 1, "wheel": {"rpm": [10, 20]}, "z": 2}}
    values_by_channel = get_values(decode_message("telemetry/K7/adcs", packet))
    assert list(values_by_channel.items()) == [
        ("adcs/a", 1),
        ("adcs/wheel/rpm[0]", 10),
        ("adcs/wheel/rpm[1]", 20),
        ("adcs/z", 2),
    ]
    assert get_values(decode_message("telemetry/K7/q", [1, 0])) == {"q[0]": 1, "q[1]": 0}


def test_packet_flags_units_and_categories():
    packets = [
        {
            "time": EPOCH_SECONDS,
            "values": {"v": 1},
            "words": {"m": "007"},
            "units": {"v": "V", "x": "A"},
        },
        {"time": EPOCH_SECONDS, "values": {"v": None}, "valid": False},
        {"time": EPOCH_SECONDS, "values": {"v": 3}, "stale": True, "playback": 1},
    ]
    result = decode_message("telemetry/K7", packets)
    assert [(row.value, row.flags) for row in get_rows(result)] == [
        (1, 0),
        ("007", 0),
        (None, INVALID),
        (3, STALE | PLAYBACK),
    ]
    assert result.samples["K7"].units == {"v": "V"}
    assert not result.rejects


def test_configured_state_channel_accepts_bare_text_and_keeps_digits():
    state_decoder = make_decoder(channels={"mode": {"kind": "state"}})
    result = state_decoder.decode(
        [make_message("telemetry/K7/mode", payload) for payload in ("SAFE", '"007"')]
    )
    assert [row.value for row in get_rows(result)] == ["SAFE", "007"]
    assert get_reject_reasons(decode_message("telemetry/K7/mode", "SAFE")) == ["malformed"]


@pytest.mark.parametrize(
    ("subscription", "topic", "source", "channel"),
    [
        ({"topic": "tm/+/#"}, "tm/K7/a/b", "K7", "a/b"),
        ({"topic": "#"}, "any/K7/a", "K7", "a"),
        ({"topic": "site/+/{source}/tm/{channel}"}, "site/x/K7/tm/a/b", "K7", "a/b"),
        ({"topic": "{channel}/{source}"}, "volts/K7", "K7", "volts"),
        ({"topic": "{source}/tm/#"}, "K7/tm/a/b", "K7", "a/b"),
        ({"topic": "tm/#", "source": "K7"}, "tm/a/b", "K7", "a/b"),
        ({"topic": "volts", "source": "K7", "channel": "bus"}, "volts", "K7", "bus"),
        ({"topic": "{a}/{b}/{c}", "source": "{a}-{b}", "channel": "x.{c}"}, "K/7/v", "K-7", "x.v"),
        ({"topic": "tm/#"}, "tm/a%2Fb/load%", "a/b", "load%"),
    ],
)
def test_topics_name_source_and_channel(subscription, topic, source, channel):
    assert [row[:2] for row in get_rows(decode_message(topic, "1", subscription))] == [
        (source, channel)
    ]


def test_the_first_matching_subscription_reads_a_message():
    payload_decoder = make_decoder(
        {"topic": "tm/{source}/dump/{channel}", "playback": True}, "tm/#", "tm/#"
    )
    messages = [
        make_message(topic, {"time": EPOCH_SECONDS, "value": 1})
        for topic in ("tm/K7/dump/v", "tm/K7/v")
    ]
    assert get_rows(payload_decoder.decode(messages)) == [
        DecodedRow("K7", "v", TIMESTAMP, 1, PLAYBACK),
        DecodedRow("K7", "v", TIMESTAMP, 1),
    ]


@given(st.text(min_size=1, max_size=20))
def test_any_name_is_one_safe_topic_level(name):
    level = escape_level(name)
    assert unescape_level(level) == name
    assert not set(level) & set("/+#\0")


NAMES = st.text(min_size=1, max_size=8)


@given(
    NAMES,
    st.integers(EARLIEST, LATEST),
    st.dictionaries(NAMES, st.floats(allow_nan=False, allow_infinity=False), min_size=1),
    st.dictionaries(NAMES, NAMES),
)
def test_packet_round_trips(source, time, numbers, categories):
    packet = {"time": format_time(time), "values": numbers, "words": categories}
    expected = [
        DecodedRow(source, name, time, value)
        for name, value in [*numbers.items(), *categories.items()]
    ]
    assert get_rows(decode_message(f"telemetry/{escape_level(source)}", packet)) == expected
