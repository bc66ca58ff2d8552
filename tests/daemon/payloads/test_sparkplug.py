import msgspec
import pytest

from midwatch.daemon.payloads import aliases
from midwatch.daemon.payloads.sparkplug_schema import Payload
from midwatch.engine.storage.envelope import StoredStateError
from midwatch.engine.telemetry.samples import INVALID, ON_CHANGE, PLAYBACK, STALE
from midwatch.engine.times import HOUR, MINUTE, SECOND
from support.payload_decoding import (
    EPOCH_SECONDS,
    RECEIVED_AT,
    TIMESTAMP,
    DecodedRow,
    get_reject_reasons,
    get_rows,
    get_values,
    make_decoder,
    make_message,
    make_sparkplug_message,
)

SPARKPLUG = {"topic": "spBv1.0/#", "format": "sparkplug"}
SESSION_METRIC = {"name": "bdSeq", "datatype": 4, "long_value": 3}
BIRTHS = [
    make_sparkplug_message(
        "NBIRTH",
        SESSION_METRIC,
        {"name": "Node Control/Rebirth", "datatype": 11, "boolean_value": False},
        {"name": "temp", "alias": 0, "datatype": 2, "int_value": 20},
        seq=0,
    ),
    make_sparkplug_message(
        "DBIRTH", {"name": "v", "alias": 1, "datatype": 10, "double_value": 28}, device="eps", seq=1
    ),
]
# A birth of every scalar type, as written by pysparkplug 0.6.1 from Eclipse Tahu's schema.
PYSPARKPLUG_BIRTH = bytes.fromhex(
    "0880f0cc86a637120f0a01611880f0cc86a637200150fb0112100a01621880f0cc86a637200250d4fd0312120a01"
    "631880f0cc86a63720035090ddfbff0f12170a01641880f0cc86a6372004588080808080e0ffffff01120f0a0165"
    "1880f0cc86a637200550c80112110a01661880f0cc86a6372009650000c03f12150a01671880f0cc86a637200a69"
    "6666666666e63b40120e0a01681880f0cc86a637200b700112120a01691880f0cc86a637200c7a04534146451800"
)


@pytest.fixture
def decoder_with_births():
    payload_decoder = make_decoder(SPARKPLUG)
    result = payload_decoder.decode(BIRTHS)
    assert get_values(result) == {"bus/temp": 20, "bus/eps/v": 28}
    assert (result.rejects, result.rebirth_requests) == ([], [])
    return payload_decoder


def test_bytes_from_another_implementation():
    result = make_decoder(SPARKPLUG).decode(
        [make_message("spBv1.0/K7/NBIRTH/n", PYSPARKPLUG_BIRTH)]
    )
    expected = {"a": -5, "b": -300, "c": -70_000, "d": -(2**40), "e": 200, "f": 1.5, "g": 27.9}
    expected |= {"h": 1, "i": "SAFE"}
    assert get_rows(result) == [
        DecodedRow("K7", f"n/{key}", TIMESTAMP, value) for key, value in expected.items()
    ]
    assert (result.samples["K7"].flags == ON_CHANGE).all()


@pytest.mark.parametrize("unsigned_value", [2**32 - 5, 2**16 - 5])
def test_aliases_and_signs_survive_a_restart(decoder_with_births, unsigned_value):
    restarted = make_decoder(SPARKPLUG)
    restarted.restore_snapshot(decoder_with_births.create_snapshot())
    result = restarted.decode(
        [make_sparkplug_message("NDATA", {"alias": 0, "int_value": unsigned_value}, seq=2)]
    )
    assert (get_rows(result), result.rebirth_requests) == (
        [DecodedRow("K7", "bus/temp", TIMESTAMP, -5)],
        [],
    )


def test_corrupt_snapshot_is_rejected(decoder_with_births):
    with pytest.raises(StoredStateError):
        make_decoder(SPARKPLUG).restore_snapshot(decoder_with_births.create_snapshot()[:-9])


def test_historical_null_and_quality(decoder_with_births):
    def make_properties(code):
        property_values = [{"int_value": code}, {"string_value": "V"}]
        return {"keys": ["Quality", "engUnit"], "values": property_values}

    metrics = [
        {
            "alias": 1,
            "double_value": 1,
            "is_historical": True,
            "timestamp": (EPOCH_SECONDS - 9) * 1000,
        },
        {"alias": 1, "is_null": True},
        *(
            {"alias": 1, "double_value": code, "properties": make_properties(code)}
            for code in (192, 0, 500)
        ),
    ]
    result = decoder_with_births.decode([make_sparkplug_message("DDATA", *metrics, device="eps")])
    assert [row[2:] for row in get_rows(result)] == [
        (TIMESTAMP - 9 * SECOND, 1, PLAYBACK),
        (TIMESTAMP, 192, 0),
        (TIMESTAMP, 0, INVALID),
        (TIMESTAMP, 500, STALE),
    ]
    assert get_reject_reasons(result) == ["null"]
    assert result.samples["K7"].units == {"bus/eps/v": "V"}


def test_data_without_a_birth_requests_one_rebirth():
    data = make_sparkplug_message(
        "NDATA", {"alias": 0, "int_value": 1}, {"name": "x", "double_value": 2}
    )
    result = make_decoder(SPARKPLUG).decode([data, data])
    assert (get_values(result), get_reject_reasons(result)) == ({"bus/x": 2}, ["unknown_alias"] * 2)
    ((topic, payload),) = result.rebirth_requests
    (metric,) = Payload.FromString(payload).metrics
    assert topic == "spBv1.0/K7/NCMD/bus"
    assert (metric.name, metric.datatype, metric.boolean_value) == (
        "Node Control/Rebirth",
        11,
        True,
    )
    assert not make_decoder(SPARKPLUG | {"rebirth": False}).decode([data]).rebirth_requests


def test_sequence_gap_requests_a_rebirth_but_wraparound_does_not(decoder_with_births):
    def make_data_message(seq):
        return make_sparkplug_message("NDATA", {"alias": 0, "int_value": 1}, seq=seq % 256)

    assert not decoder_with_births.decode(
        [make_data_message(seq) for seq in range(2, 300)]
    ).rebirth_requests
    assert decoder_with_births.decode([make_data_message(310)]).rebirth_requests


def test_new_birth_removes_old_aliases(decoder_with_births):
    data = make_sparkplug_message("DDATA", {"alias": 1, "double_value": 1}, device="eps")
    assert get_reject_reasons(decoder_with_births.decode([BIRTHS[0], data])) == ["unknown_alias"]


def test_only_the_death_of_the_current_session_makes_channels_stale(decoder_with_births):
    assert not decoder_with_births.decode(
        [make_sparkplug_message("NDEATH", SESSION_METRIC | {"long_value": 2})]
    ).samples
    stale = [DecodedRow("K7", name, TIMESTAMP, None, STALE) for name in ("bus/temp", "bus/eps/v")]
    assert (
        get_rows(decoder_with_births.decode([make_sparkplug_message("DDEATH", device="eps")]))
        == stale[1:]
    )
    assert (
        get_rows(
            decoder_with_births.decode(
                [
                    make_sparkplug_message(
                        "NDEATH", SESSION_METRIC, timestamp=1000 * (EPOCH_SECONDS - 999)
                    )
                ]
            )
        )
        == stale
    )


def test_template_members_become_channels():
    member = {"name": "rpm", "datatype": 3, "int_value": 2**32 - 7}
    definition = {"name": "Wheel", "template_value": {"metrics": [member], "is_definition": True}}
    birth = make_sparkplug_message(
        "NBIRTH", definition, {"name": "w", "alias": 4, "template_value": {"metrics": [member]}}
    )
    data = make_sparkplug_message(
        "NDATA", {"alias": 4, "template_value": {"metrics": [member | {"datatype": 0}]}}
    )
    result = make_decoder(SPARKPLUG | {"source": "{node}"}).decode([birth, data])
    assert get_rows(result) == [DecodedRow("bus", "w/rpm", TIMESTAMP, -7)] * 2


def test_commands_and_host_states_are_not_telemetry(decoder_with_births):
    command = make_sparkplug_message("NCMD", {"name": "temp", "double_value": 1})
    result = decoder_with_births.decode(
        [command, make_message("spBv1.0/STATE/host", {"online": True})]
    )
    assert (result.samples, result.rejects) == ({}, [])


def test_flood_of_births_does_not_evict_known_aliases(decoder_with_births, monkeypatch):
    monkeypatch.setattr(aliases, "MAX_ALIASES", 100)
    metric = {"name": "x", "alias": 9, "datatype": 10, "double_value": 1}
    flood = [make_sparkplug_message("NBIRTH", metric, node=f"n{index}") for index in range(100)]
    assert set(get_reject_reasons(decoder_with_births.decode(flood))) == {"too_large"}
    assert get_values(
        decoder_with_births.decode([make_sparkplug_message("NDATA", {"alias": 0, "int_value": 1})])
    ) == {"bus/temp": 1}


def delay_message(message, delay, queued=False):
    return msgspec.structs.replace(message, received_at=RECEIVED_AT + delay, queued=queued)


def make_volts_message(seq, delay=0, queued=False):
    timestamp_ms = (TIMESTAMP + delay) // 10**6
    metric = {"alias": 1, "double_value": 3000}
    message = make_sparkplug_message("DDATA", metric, device="eps", seq=seq, timestamp=timestamp_ms)
    return delay_message(message, delay, queued)


@pytest.mark.parametrize(
    "death",
    [
        make_sparkplug_message("NDEATH", SESSION_METRIC),
        make_sparkplug_message("DDEATH", device="eps"),
    ],
    ids=["node", "device"],
)
def test_aliases_are_void_after_a_death_although_seq_continues(decoder_with_births, death):
    decoder_with_births.decode([death])
    restarted = make_decoder(SPARKPLUG)
    restarted.restore_snapshot(decoder_with_births.create_snapshot())
    result = restarted.decode([make_volts_message(2)])
    assert (result.samples, get_reject_reasons(result)) == ({}, ["unknown_alias"])
    assert len(result.rebirth_requests) == 1


@pytest.mark.parametrize("seq", [1, 3, 200])
def test_a_gap_that_hides_a_death_and_a_birth_suspends_the_aliases(decoder_with_births, seq):
    result = decoder_with_births.decode([make_volts_message(seq, SECOND)])
    assert (result.samples, len(result.rebirth_requests)) == ({}, 1)
    rpm = {"name": "rpm", "alias": 1, "datatype": 10, "double_value": 0}
    births = [BIRTHS[0], make_sparkplug_message("DBIRTH", rpm, device="eps", seq=1)]
    decoder_with_births.decode([delay_message(birth, SECOND) for birth in births])
    result = decoder_with_births.decode([make_volts_message(2, 2 * SECOND)])
    assert get_values(result) == {"bus/eps/rpm": 3000}


def test_a_node_that_ignores_the_request_is_suspended_only_once(decoder_with_births):
    messages = [
        make_volts_message(seq, seconds * SECOND) for seq, seconds in ((9, 1), (10, 7), (50, 99))
    ]
    assert [len(get_rows(decoder_with_births.decode([message]))) for message in messages] == [
        0,
        1,
        1,
    ]


def test_a_gap_within_the_rate_limit_gets_its_request_later(decoder_with_births):
    decoder_with_births.decode([make_volts_message(9), *BIRTHS])
    assert not decoder_with_births.decode([make_volts_message(9, SECOND)]).rebirth_requests
    assert decoder_with_births.decode([make_volts_message(10, MINUTE)]).rebirth_requests


def test_redelivered_messages_are_not_a_gap(decoder_with_births):
    decoder_with_births.decode([make_volts_message(seq, seq * SECOND) for seq in (2, 3, 4)])
    result = decoder_with_births.decode(
        [make_volts_message(seq, seq * SECOND, queued=True) for seq in (3, 4, 5)]
    )
    assert (len(get_rows(result)), result.rebirth_requests) == (3, [])


@pytest.mark.parametrize(
    ("metrics", "is_current"),
    [
        ([], True),
        ([{"alias": 9, "long_value": 3}], True),
        ([{"alias": 9, "long_value": 2}], False),
        ([SESSION_METRIC | {"long_value": 4}], True),
        ([SESSION_METRIC | {"long_value": 77}], False),
    ],
)
def test_a_death_makes_channels_stale_or_is_a_listed_reject(metrics, is_current):
    temp = {"name": "temp", "datatype": 10, "double_value": 20}
    decoder = make_decoder(SPARKPLUG)
    decoder.decode([make_sparkplug_message("NBIRTH", SESSION_METRIC | {"alias": 9}, temp)])
    result = decoder.decode([make_sparkplug_message("NDEATH", *metrics)])
    expected = ({"bus/temp": None}, []) if is_current else ({}, ["unmatched_death"])
    assert (get_values(result), get_reject_reasons(result)) == expected


@pytest.mark.parametrize(("queued", "expected_delay"), [(False, HOUR), (True, 0)])
def test_a_death_is_dated_on_each_device_clock(decoder_with_births, queued, expected_delay):
    skew = SECOND // 2
    lagging = {"name": "rpm", "double_value": 1, "timestamp": (TIMESTAMP - skew) // 10**6}
    decoder_with_births.decode([make_sparkplug_message("DBIRTH", lagging, device="wheel")])
    death = delay_message(make_sparkplug_message("NDEATH", SESSION_METRIC), HOUR, queued)
    rows = get_rows(decoder_with_births.decode([death]))
    assert {row.channel: row.time - TIMESTAMP - expected_delay for row in rows} == {
        "bus/temp": 0,
        "bus/eps/v": 0,
        "bus/wheel/rpm": 0 if queued else -skew,
    }


def test_a_metric_that_no_birth_listed_becomes_stale_too():
    decoder = make_decoder(SPARKPLUG)
    decoder.decode([make_sparkplug_message("NDATA", {"name": "x", "double_value": 2})])
    result = decoder.decode([make_sparkplug_message("NDEATH", SESSION_METRIC)])
    assert get_rows(result) == [DecodedRow("K7", "bus/x", TIMESTAMP, None, STALE)]


def test_an_alias_given_to_two_metrics_resolves_to_neither():
    metrics = [{"name": name, "alias": 1, "datatype": 10, "double_value": 1} for name in "ab"]
    decoder = make_decoder(SPARKPLUG)
    decoder.decode([make_sparkplug_message("NBIRTH", *metrics)])
    result = decoder.decode([make_sparkplug_message("NDATA", {"alias": 1, "double_value": 2})])
    assert (result.samples, get_reject_reasons(result)) == ({}, ["unknown_alias"])


def test_known_nodes_are_listed_for_a_rebirth_unless_it_is_disabled(decoder_with_births):
    (request,) = decoder_with_births.list_rebirth_requests(RECEIVED_AT)
    assert request.topic == "spBv1.0/K7/NCMD/bus"
    passive = make_decoder(SPARKPLUG | {"rebirth": False})
    passive.restore_snapshot(decoder_with_births.create_snapshot())
    assert passive.list_rebirth_requests(RECEIVED_AT) == []
