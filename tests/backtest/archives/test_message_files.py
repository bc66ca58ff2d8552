"""JSON Lines and line protocol, read through the live decoders."""

import gzip
import json

import pytest
from click.testing import CliRunner

from midwatch.cli.main import main
from support.archive_advice import get_advised_option, get_refusal, read_series, write_file

POINTS = "eps,sat=A volts=28 1900000000000000000\neps,sat=B volts=12 1900000001000000000\n"
TIME = "2030-03-17T17:46:40Z"


def write_records(directory, *records):
    return write_file(directory, "".join(f"{json.dumps(row)}\n" for row in records), "K7.jsonl")


def write_config(directory, *subscriptions):
    text = json.dumps({"subscriptions": subscriptions})
    return f"--config {write_file(directory, text, 'settings.yaml')}"


@pytest.mark.parametrize(
    ("record", "channel"),
    [
        ({"time": TIME, "values": {"volts": 28}}, "volts"),
        ([{"time": 1900000000, "values": {"eps": {"volts": 28}}}], "eps/volts"),
        (
            {"name": "eps", "tags": {}, "fields": {"volts": 28}, "timestamp": 1900000000},
            "eps/volts",
        ),
        ([{"bn": "eps/", "bt": 1900000000, "n": "volts", "v": 28}], "eps/volts"),
        (
            {
                "id": {"name": "/eps/volts"},
                "engValue": {"type": "FLOAT", "floatValue": 28},
                "generationTime": TIME,
            },
            "eps/volts",
        ),
        ({"timestamp": TIME, "eps": {"volts": 28}}, "eps/volts"),
        ({"time": TIME, "channel": "volts", "value": 28}, "volts"),
    ],
    ids=["packet", "list", "telegraf", "senml", "yamcs", "wide record", "long record"],
)
def test_json_lines_formats_are_recognized(tmp_path, record, channel):
    assert read_series(write_records(tmp_path, record)) == {("K7", channel): [(0, 28)]}


def test_compressed_message_files_in_a_directory(tmp_path):
    (directory := tmp_path / "K7").mkdir()
    (directory / "a.lp.gz").write_bytes(gzip.compress(POINTS.encode()))
    write_records(directory, {"summary": "not telemetry"})
    assert read_series(directory, "--channel '*=B/*'") == {("K7", "eps/sat=B/volts"): [(1, 12)]}


def test_settings_name_the_series_as_they_do_live(tmp_path):
    subscription = {"topic": "lp/#", "format": "influx", "source": "{sat}", "channel": "{name}"}
    config = write_config(tmp_path, "telemetry/#", subscription)
    arguments = [str(write_file(tmp_path, POINTS, "K7.lp")), str(tmp_path / "out.parquet")]
    assert CliRunner().invoke(main, ["convert", *arguments, *config.split()]).exit_code == 0
    assert read_series(tmp_path / "out.parquet") == {
        ("A", "volts"): [(0, 28)],
        ("B", "volts"): [(1, 12)],
    }


def test_json_paths_from_the_settings_apply(tmp_path):
    paths = {"time": "at", "source": "craft", "values": "readings"}
    config = write_config(tmp_path, "telemetry/#", {"topic": "frames/#", "paths": paths})
    path = write_records(tmp_path, {"at": TIME, "craft": "A", "readings": {"volts": 28}})
    assert read_series(path, config) == {("A", "volts"): [(0, 28)]}


@pytest.mark.parametrize("other_subscriptions", [[], [{"topic": "x/#", "format": "influx"}]])
def test_topic_option_selects_the_subscription(tmp_path, other_subscriptions):
    subscription = {"topic": "{fleet}/tm", "format": "influx", "source": "{fleet}-{sat}"}
    config = write_config(tmp_path, subscription, *other_subscriptions)
    path = write_file(tmp_path, POINTS, "K7.lp")
    assert "--topic" in get_refusal(path, config)
    assert list(read_series(path, f"{config} --topic K/tm --source K-A")) == [("K-A", "eps/volts")]


@pytest.mark.parametrize("timestamp", [1900000000, 1900000000000])
def test_wrong_precision_is_refused_with_the_right_unit(tmp_path, timestamp):
    message = get_refusal(path := write_file(tmp_path, f"eps volts=28 {timestamp}\n", "K7.lp"))
    assert f"row 1: 'eps volts=28 {timestamp}'" in message
    series = read_series(path, get_advised_option(message, "--time-unit"))
    assert series == {("K7", "eps/volts"): [(0, 28)]}


def test_infinity_in_a_message_is_a_sample(tmp_path):
    path = write_records(tmp_path, {"time": TIME, "values": {"a": float("-inf")}})
    assert read_series(path) == {("K7", "a"): [(0, float("-inf"))]}


def test_truncated_first_line_does_not_change_the_format(tmp_path):
    text = 'a": 0}}\n{"time": 1900000000, "values": {"a": 1}}\n'
    path = write_file(tmp_path, text, "K7.jsonl")
    assert read_series(path, "--skip-bad-rows") == {("K7", "a"): [(0, 1)]}


def test_indented_json_is_refused(tmp_path):
    path = write_file(tmp_path, json.dumps([{"time": TIME, "a": 1}], indent=1), "K7.json")
    assert "one record on each line" in get_refusal(path)
    write_file(tmp_path, json.dumps({"time": TIME, "a": 1}), "K7.json")
    assert read_series(path) == {("K7", "a"): [(0, 1)]}


def test_line_protocol_string_may_span_lines(tmp_path):
    path = write_file(tmp_path, f'obc log="a\nb",n=1 1900000000000000000\n{POINTS}', "K7.lp")
    series = read_series(path)
    assert (series["K7", "obc/log"], len(series)) == ([(0, "a\nb")], 4)


def test_elapsed_time_needs_a_unit(tmp_path):
    path = write_records(tmp_path, {"time": 500, "values": {"a": 1}})
    assert "--time-unit" in get_refusal(path)
    assert read_series(path, f"--time-unit ms --epoch {TIME}") == {("K7", "a"): [(0.5, 1)]}


@pytest.mark.parametrize("line", ["eps volts=28", "eps,sat="])
def test_unreadable_line_is_refused_or_skipped(tmp_path, line):
    path = write_file(tmp_path, f"{POINTS}\n{line}\n", "K7.lp")
    message = get_refusal(path)
    assert f"row 4: '{line}'" in message
    assert "--skip-bad-rows" in message
    assert len(read_series(path, "--skip-bad-rows")) == 2


def test_extra_key_of_a_packet_distinguishes_series(tmp_path):
    packets = [{"time": TIME, "craft": name, "values": {"a": 1}} for name in "AB"]
    message = get_refusal(path := write_records(tmp_path, *packets))
    assert "'craft' has 'B' as well as 'A'" in message
    for option, expected in {
        "--source-column": [("A", "a"), ("B", "a")],
        "--tag-column": [("K7", "craft=A/a"), ("K7", "craft=B/a")],
        "--skip-column": [("K7", "a")],
    }.items():
        assert list(read_series(path, get_advised_option(message, option))) == expected


def test_second_database_in_a_dump_is_refused(tmp_path):
    text = f"# CONTEXT-DATABASE:flight\n{POINTS}# CONTEXT-DATABASE:flatsat\n{POINTS}"
    assert "'flatsat' is a second database" in get_refusal(write_file(tmp_path, text, "K7.lp"))
