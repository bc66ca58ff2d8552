"""Names, types and files of an XTCE database, and its place in the settings."""

import pickle
import re

import pytest
from click.testing import CliRunner
from yamcs import pymdb

from midwatch.backtest.variants import apply_overrides, format_settings_yaml
from midwatch.cli.main import main
from midwatch.daemon.mission_database import loader
from midwatch.daemon.settings.schema import Settings, load_settings
from midwatch.engine.errors import InputError
from support.payload_decoding import decode_message, get_values
from support.xtce import DEMO_DATABASE, format_system, load_xtce, make_packet

ALARM = (
    '<DefaultAlarm><StaticAlarmRanges><WarningRange maxInclusive="9"/></StaticAlarmRanges>'
    "</DefaultAlarm>"
)


def list_levels(entry):
    return [(level.low, level.high, level.severity) for level in entry.get_levels()]


def write_settings(directory, text, document=None):
    (directory / "mission.xml").write_bytes(document or DEMO_DATABASE.read_bytes())
    (directory / "midwatch.yaml").write_text("database: {xtce: mission.xml}\n" + text)
    return directory / "midwatch.yaml"


def test_settings_override_the_database_key_by_key(tmp_path):
    text = "channels: {bus_volts: {limits: {severity: WARNING, high: 31}}}"
    entry = load_settings(write_settings(tmp_path, text)).get_channel_settings("bus_volts")
    assert (entry.unit, entry.subsystem, entry.description) == ("V", "EPS", "Main bus")
    assert list_levels(entry) == [(26, 31, "WARNING"), (24, 32, "CRITICAL")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "iso-8859-1"])
def test_namespace_and_encoding_do_not_matter(tmp_path, encoding):
    text = re.sub(r"(?<=[</])x:|:x(?==)", "", DEMO_DATABASE.read_text())
    text = text.replace("UTF-8", encoding.removesuffix("-sig")).replace("\n", "\r\n")
    settings = load_settings(write_settings(tmp_path, "", text.encode(encoding)))
    assert (
        settings.imported_channels == Settings(database={"xtce": DEMO_DATABASE}).imported_channels
    )


def test_name_is_the_shortest_unique_suffix(tmp_path):
    wheels = [format_system({"temp": ("Float", ALARM)}, name=name) for name in ("RW1", "RW2")]
    settings = load_xtce(tmp_path, format_system({"volts": ("Float", "")}, nested="".join(wheels)))
    assert settings.database.load_database().names == ["volts", "RW1/temp", "RW2/temp"]
    assert settings.get_channel_settings("Sat/RW2/temp").subsystem == "RW2"
    assert settings.get_channel_settings("volts").subsystem is None


def test_types_are_inherited_across_files_and_into_members_and_elements(tmp_path):
    base = format_system({"b": ("Float", f"<UnitSet><Unit>K</Unit></UnitSet>{ALARM}")}, name="Lib")
    dimension = (
        "<DimensionList><Dimension><StartingIndex><FixedValue>0</FixedValue></StartingIndex>"
        "<EndingIndex><FixedValue>1</FixedValue></EndingIndex></Dimension></DimensionList>"
    )
    types = {
        "temp": ("Float", "<UnitSet/>", 'baseType="/Lib/b_t"'),
        "pair": ("Array", dimension, 'arrayTypeRef="temp_t"'),
        "box": ("Aggregate", '<MemberList><Member name="t" typeRef="./pair_t"/></MemberList>'),
    }
    (tmp_path / "lib.xml").write_text(base)
    (tmp_path / "sat.xml").write_text(format_system(types))
    settings = Settings(database={"xtce": [tmp_path / "sat.xml", tmp_path / "lib.xml"]})
    for name in ("temp", "pair[0]", "box/t[1]"):
        entry = settings.get_channel_settings(name)
        assert (entry.unit, list_levels(entry)) == ("K", [(None, 9, "WARNING")])


def test_math_algorithm_becomes_a_derived_channel(tmp_path):
    algorithm = (
        '<MathAlgorithm name="a"><MathOperation outputParameterRef="{}">'
        '<ParameterInstanceRefOperand parameterRef="{}"/><ValueOperand>2</ValueOperand>'
        "<Operator>y^x</Operator></MathOperation></MathAlgorithm>"
    )
    algorithms = algorithm.format("b", "a") + algorithm.format("a", "b")
    document = format_system({"a": ("Float", ""), "b": ("Float", "")}, algorithms=algorithms)
    settings = load_xtce(tmp_path, document)
    assert settings.build_channel_resolver().get_derived_expressions() == {"b": "((2.0) ** `a`)"}
    assert "its own output" in settings.database.load_database().omissions[0].reason


def test_circular_type_loses_only_its_parameter(tmp_path):
    types = {"a": ("Float", "", 'baseType="a_t"'), "b": ("Array", "", 'arrayTypeRef="b_t"')}
    database = load_xtce(
        tmp_path, format_system(types | {"c": ("Float", "")})
    ).database.load_database()
    assert database.names == ["c"]
    assert [item.channels for item in database.omissions if item.affects_limits] == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("document", "problem"),
    [
        ('<!DOCTYPE a [<!ENTITY b "c">]><SpaceSystem name="&b;"/>', "line 1: XTCE has no DOCTYPE"),
        ("<SpaceSystem>\n<a></SpaceSystem>", "line 2: invalid XML: mismatched tag"),
        ("<a>" * 100, "nested more than 64 deep"),
        ("<html/>", "is not XTCE"),
        (" " * 3000, "the limit"),
        (format_system({}, nested=format_system({"a": ("Float", "")}) * 2), "is already defined"),
    ],
)
def test_unusable_file_is_refused_with_its_location(tmp_path, monkeypatch, document, problem):
    monkeypatch.setattr(loader, "MAX_FILE_BYTES", 2000)
    with pytest.raises(InputError, match=rf"line 1: database: .*mission\.xml.*{problem}"):
        load_settings(write_settings(tmp_path, "", document.encode()))


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ("time: {fields: {second: s}}", "no such parameter; did you mean seconds"),
        ("time: {fields: {seconds: weeks}}", "'weeks' is none of days"),
        ("time: {unit: ms}", "give each unit in time.fields"),
        ("container: Absent", "no container 'Absent'"),
        ("channel: x", "remove channel"),
    ],
)
def test_invalid_packet_subscription_is_refused(tmp_path, keys, problem):
    with pytest.raises(InputError, match=f"line 2: subscriptions.*{problem}"):
        load_settings(write_settings(tmp_path, f"subscriptions: [{{format: ccsds, {keys}}}]"))


def test_copies_of_the_settings_do_not_need_the_file(tmp_path):
    settings = load_settings(write_settings(tmp_path, ""))
    (tmp_path / "mission.xml").unlink()
    loader.import_database.cache_clear()
    for copy in (pickle.loads(pickle.dumps(settings)), apply_overrides(settings, {}, "test")):
        assert copy.get_channel_settings("bus_volts").get_levels()[0].high == 30
    assert format_settings_yaml(settings) == f"database:\n  xtce:\n  - {tmp_path}/mission.xml\n"


def test_check_lists_what_is_not_imported(tmp_path):
    document = DEMO_DATABASE.read_bytes().replace(b'value="SAFE"/></x:Con', b'value="X"/></x:Con')
    result = CliRunner().invoke(main, ["check", "--config", write_settings(tmp_path, "", document)])
    summary, _, omissions = result.output.partition("Limits that are NOT checked")
    assert re.search(r"with limits +2\n", summary)
    assert re.search(r"'X' is not a value of /Demo/mode.*\n +line \d+ \(bus_volts\)", omissions)
    assert "ValidRange: not applied" in omissions.partition("Not imported:")[2]


def test_database_written_by_pymdb(tmp_path):
    spacecraft = pymdb.System("Sat")
    header = pymdb.ccsds.add_ccsds_header(spacecraft)
    eps = pymdb.Subsystem(spacecraft, "EPS")
    mode = pymdb.EnumeratedParameter(
        eps,
        "mode",
        choices=[(0, "SAFE"), (1, "FAULT")],
        encoding=pymdb.uint8_t,
        alarm=pymdb.EnumerationAlarm({"FAULT": pymdb.AlarmLevel.SEVERE}),
    )
    volts = pymdb.FloatParameter(
        eps,
        "volts",
        units="V",
        encoding=pymdb.uint16le_t,
        calibrator=pymdb.Polynomial([1, 0.5]),
        alarm=pymdb.ThresholdAlarm(warning_low=26, critical_low=24, minimum_violations=2),
        context_alarms=[
            pymdb.ThresholdContextAlarm(pymdb.eq(mode, "SAFE"), pymdb.ThresholdAlarm(watch_low=20))
        ],
    )
    members = [
        pymdb.IntegerMember("count", encoding=pymdb.uint8_t),
        pymdb.ArrayMember(
            "cells",
            data_type=pymdb.IntegerDataType(encoding=pymdb.int8_t),
            length=pymdb.ParameterValue("count"),
        ),
    ]
    parameters = [mode, volts, pymdb.AggregateParameter(eps, "pack", members=members)]
    pymdb.Container(
        eps,
        "hk",
        base=header.tm_container,
        condition=pymdb.eq(header.tm_apid, 1),
        entries=list(map(pymdb.ParameterEntry, parameters)),
    )
    settings = load_xtce(tmp_path, spacecraft.dumps())
    entry = settings.get_channel_settings("volts")
    assert list_levels(entry) == [(26, None, "WARNING"), (24, None, "CRITICAL")]
    assert (entry.limits[0].min_violations, entry.unit, entry.subsystem) == (2, "V", "EPS")
    assert list_levels(entry.contexts[0]) == [(20, None, "WATCH")]
    assert settings.get_channel_settings("mode").limits[0].alarm_states == ["FAULT"]
    packet = make_packet(bytes([1, 54, 0, 2, 255, 7]))
    result = decode_message("telemetry/K7", packet, {"format": "ccsds"}, database=settings.database)
    expected = {"pack/count": 2, "pack/cells[0]": -1, "pack/cells[1]": 7}
    assert get_values(result) == {"mode": "FAULT", "volts": 28} | expected


def test_bogussat_imports_every_alarm(public_data):
    settings = Settings(database={"xtce": public_data / "xtce/BogusSAT-2.xml"})
    database = settings.database.load_database()
    assert sum(database.channels[name].has_checks for name in database.names) == 6
    assert [omission for omission in database.omissions if omission.affects_limits] == []
    battery = settings.get_channel_settings("Battery_Voltage")
    assert list_levels(battery) == [(12.35, 13.8, "WARNING"), (12.1, 14.34, "CRITICAL")]
    assert [context.when[0].value for context in battery.contexts] == ["CHARGE", "DISCHARGE"]
