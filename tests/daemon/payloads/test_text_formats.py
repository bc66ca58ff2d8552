import re
from pathlib import Path

import pytest
import yaml

from midwatch.engine.telemetry.samples import INVALID, NO_TIMESTAMP, PLAYBACK, STALE
from midwatch.engine.times import SECOND
from support.payload_decoding import (
    EPOCH_SECONDS,
    RECEIVED_AT,
    TIMESTAMP,
    DecodedRow,
    decode_message,
    get_reject_reasons,
    get_rows,
    get_values,
)


def test_paths_into_a_batch_of_records():
    paths = {
        "records": "body.parameters",
        "source": "$.header.craft",
        "time": "$.header.utc",
        "channel": "name",
        "value": "readings[0]",
        "unit": "u",
        "valid": "q",
        "valid_when": ["good", "old"],
        "stale": "q",
        "stale_when": "OLD",
        "playback": '$.header."virtual-channel"',
        "playback_when": [2],
    }
    parameters = [
        {"name": "volts", "readings": [27.9], "u": "V", "q": "GOOD"},
        {"readings": [0]},
        {"name": 1042, "readings": [1], "q": "BAD"},
        {"name": "temp", "readings": [2], "q": "OLD"},
    ]
    header = {"craft": "K9", "utc": EPOCH_SECONDS, "virtual-channel": 2}
    frame = {"header": header, "body": {"parameters": parameters}}
    result = decode_message("frames", frame, {"topic": "frames", "paths": paths})
    assert get_rows(result) == [
        DecodedRow("K9", "volts", TIMESTAMP, 27.9, PLAYBACK),
        DecodedRow("K9", "1042", TIMESTAMP, 1, PLAYBACK | INVALID),
        DecodedRow("K9", "temp", TIMESTAMP, 2, PLAYBACK | STALE),
    ]
    assert result.samples["K9"].units == {"volts": "V"}
    assert get_reject_reasons(result) == ["bad_name"]


def test_a_flat_record_does_not_turn_its_header_into_channels():
    paths = {"time": "head.t", "source": "sat", "valid": '"is-ok"', "values": "@"}
    record = {
        "head": {"t": EPOCH_SECONDS},
        "sat": "K9",
        "is-ok": True,
        "volts": 28,
        "eps": {"amps": 2},
    }
    result = decode_message("telemetry/x", [record], {"paths": paths})
    assert get_rows(result) == [
        DecodedRow("K9", "volts", TIMESTAMP, 28),
        DecodedRow("K9", "eps/amps", TIMESTAMP, 2),
    ]


@pytest.mark.parametrize(
    ("paths", "reason"),
    [
        ({"time": "absent", "values": "@"}, "bad_time"),
        ({"records": "absent", "values": "@"}, "no_values"),
        ({"values": "v"}, "no_values"),
        ({"value": "sum(v)"}, "malformed"),
    ],
)
def test_reject_names_the_path_that_does_not_match(paths, reason):
    (reject,) = decode_message("telemetry/K7/c", {"v": 1}, {"paths": paths}).rejects
    assert reject.reason == reason
    assert repr(next(iter(paths.values()))) in reject.detail


def test_line_protocol():
    line = rf'eps,sat=K\ 7 volts=27.9,boots=4u,n=-2i,heater=t,mode="SA\"FE, x=1" {TIMESTAMP}'
    result = decode_message(
        "in", f"# note\r\n{line}\r\n\r\n", {"topic": "in", "format": "influx", "source": "{sat}"}
    )
    assert get_values(result) == {
        "eps/volts": 27.9,
        "eps/boots": 4,
        "eps/n": -2,
        "eps/heater": 1,
        "eps/mode": 'SA"FE, x=1',
    }
    assert {(row.source, row.time) for row in get_rows(result)} == {("K 7", TIMESTAMP)}
    assert not result.rejects


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        ('m s="a\nb",v=1\nn v=2', {"m/s": "a\nb", "m/v": 1, "n/v": 2}),
        ('m s="a\r\n# b\n\nn v=2"\r\n', {"m/s": "a\r\n# b\n\nn v=2"}),
        ('m s="a\\"\nb",v=NaN', {"m/s": 'a"\nb', "m/v": None}),
        ('m s="a\\\\"\nn v=2', {"m/s": "a\\", "n/v": 2}),
        ('# s="\nm v=1\n# "', {"m/v": 1}),
        ('m,t="a v=1\nn,t=b" v=2', {'m/t="a/v': 1, 'n/t=b"/v': 2}),
        ('m s="truncated\nn v=2\no s="x"', {"n/v": 2, "o/s": "x"}),
        (r'"m"\ 1,k\,\ =\=é "f"\==-1.5e+3', {'"m" 1/k, ==é/"f"=': -1500}),
        (f"m a={-(2**63)}i,b={2**64 - 1}u", {"m/a": -(2**63), "m/b": 2**64}),
        ("m a=T,b=TRUE,c=True,d=f,e=false", {"m/a": 1, "m/b": 1, "m/c": 1, "m/d": 0, "m/e": 0}),
    ],
)
def test_line_protocol_grammar(payload, expected):
    assert get_values(decode_message("telemetry/K7", payload, {"format": "influx"})) == expected


def test_series_that_differ_in_a_tag_are_separate_channels():
    lines = "adcs,wheel=1,box=a rpm=10\nadcs,box=a,wheel=2 rpm=20"
    default_names = get_values(decode_message("telemetry/K7", lines, {"format": "influx"}))
    assert default_names == {"adcs/box=a/wheel=1/rpm": 10, "adcs/box=a/wheel=2/rpm": 20}
    templated = decode_message(
        "telemetry/K7", lines, {"format": "influx", "channel": "{name}_{wheel}"}
    )
    assert get_values(templated) == {"rpm_1": 10, "rpm_2": 20}
    missing_tag = decode_message("telemetry/K7", lines, {"format": "influx", "source": "{sat}"})
    assert get_reject_reasons(missing_tag) == ["bad_name"]


def test_invalid_line_or_field_does_not_discard_the_others():
    lines = (
        f'oops\neps a=NaN,s="x y,z",b=2,c=what {TIMESTAMP}\neps d=4 {EPOCH_SECONDS}'.encode()
        + b"\ne\xff v=1"
    )
    result = decode_message("telemetry/K7", lines, {"format": "influx"})
    assert get_rows(result) == [
        DecodedRow("K7", "eps/a", TIMESTAMP, None),
        DecodedRow("K7", "eps/s", TIMESTAMP, "x y,z"),
        DecodedRow("K7", "eps/b", TIMESTAMP, 2),
    ]
    assert set(get_reject_reasons(result)) == {
        "malformed",
        "not_utf8",
        "not_finite",
        "bad_value",
        "bad_time",
    }


def test_telegraf_single_and_batched_metrics():
    subscription = {"format": "telegraf", "source": "{sat}"}
    metric = {
        "name": "eps",
        "tags": {"sat": "K9"},
        "fields": {"volts": 27.9},
        "timestamp": EPOCH_SECONDS,
    }
    expected = [DecodedRow("K9", "eps/volts", TIMESTAMP, 27.9)]
    assert get_rows(decode_message("telemetry/x", metric, subscription)) == expected
    batched = decode_message(
        "telemetry/x", {"metrics": [metric | {"fields": {}}, 5, metric]}, subscription
    )
    assert get_rows(batched) == expected
    assert get_reject_reasons(batched) == ["malformed", "no_values"]


def test_senml_base_fields_apply_until_replaced():
    pack = [
        {
            "bn": "eps/",
            "bt": EPOCH_SECONDS,
            "bu": "V",
            "bv": 20,
            "bver": 10,
            "n": "volts",
            "v": 7.5,
        },
        {"n": "heater", "t": -2, "vb": True, "u": "/", "extra": 1},
        {"bn": "obc/", "bs": 100},
        {"n": "mode", "vs": "SAFE"},
        {"n": 5, "v": 1},
        {"n": "energy", "s": 5},
        {"n": "image", "vd": "aGk"},
        {"bt": 0, "n": "late", "t": -5, "v": 0},
    ]
    result = decode_message("telemetry/K7", pack, {"format": "senml"})
    assert get_rows(result) == [
        DecodedRow("K7", "eps/volts", TIMESTAMP, 27.5),
        DecodedRow("K7", "eps/heater", TIMESTAMP - 2 * SECOND, 1),
        DecodedRow("K7", "obc/mode", TIMESTAMP, "SAFE"),
        DecodedRow("K7", "obc/energy", TIMESTAMP, 105),
        DecodedRow("K7", "obc/late", RECEIVED_AT - 5 * SECOND, 20, NO_TIMESTAMP),
    ]
    assert result.samples["K7"].units.items() >= {"eps/volts": "V", "eps/heater": "/"}.items()
    assert get_reject_reasons(result) == ["bad_value", "malformed"]


@pytest.mark.parametrize("label", [{"bver": 11}, {"scale_": 10}])
def test_senml_pack_with_unsupported_feature_is_rejected(label):
    pack = [{"n": "a", "v": 1}, {"n": "b", "v": 2} | label]
    result = decode_message("telemetry/K7", pack, {"format": "senml"})
    assert (get_rows(result), get_reject_reasons(result)) == ([], ["malformed"])


def test_the_example_in_the_manual():
    manual = (Path(__file__).resolve().parents[3] / "docs/telemetry.md").read_text()
    payload, settings = re.search(
        r"```json\n(.*?)```\s+```yaml\n(.*?)```", manual, re.DOTALL
    ).groups()
    (subscription,) = yaml.safe_load(settings)["subscriptions"]
    assert get_rows(decode_message("frames/a", payload, subscription)) == [
        DecodedRow("K7", "volts", TIMESTAMP, 27.9)
    ]
