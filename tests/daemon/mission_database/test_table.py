"""The CSV table of channels and limits."""

import pytest
from pydantic import ValidationError

from midwatch.daemon.settings.schema import Settings
from support.xtce import DEMO_DATABASE


def load_table(directory, text, **database):
    (directory / "limits.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return Settings(database={"csv": directory / "limits.csv"} | database)


def list_levels(entry):
    return [(level.low, level.high, level.severity) for level in entry.get_levels()]


@pytest.mark.parametrize(
    "text",
    [
        "channel,unit,warning_low,warning_high,critical_low\nvolts,V,26.5,30,-24\n",
        "\ufeffLimits, rev. 4\r\n\r\nName;Units;Yellow Low;Yellow High;Red Low;\r\n"
        " volts ;V;26,5;30;\u221224;\r\n;;;;;\r\n",
        "Mnemonic\tUnit\tsoftLow\tHi soft limit\tHARD_LO\tHARD_HI\nvolts\tV\t2.65E1\t30\t-24\tN/A",
        "channel,unit,low,high,severity\nvolts,V,26.5,30,S\n# A comment\nvolts,,-24,,critical\n",
    ],
)
def test_spellings_give_the_same_limits(tmp_path, text):
    entry = load_table(tmp_path, text).get_channel_settings("volts")
    assert (entry.unit, list_levels(entry)) == (
        "V",
        [(26.5, 30, "WARNING"), (-24, None, "CRITICAL")],
    )


def test_modes_states_and_rates(tmp_path):
    settings = load_table(
        tmp_path,
        "channel,low,rate_high,mode_channel,mode,min_violations,enumeration,expected_states\n"
        "volts,24,0.5,,,3\nvolts,20,,mode,SAFE\nmode,,,,,,0=SAFE|1=ON,ON\n",
    )
    volts, mode = map(settings.get_channel_settings, ("volts", "mode"))
    assert (volts.limits[0].min_violations, volts.rate_limits[0].high) == (3, 0.5)
    assert volts.contexts[0].when[0].value == "SAFE"
    assert list_levels(volts.contexts[0]) == [(20, None, "CRITICAL")]
    assert (mode.enumeration, mode.limits[0].expected_states) == ({0: "SAFE", 1: "ON"}, ["ON"])


def test_table_overrides_xtce_under_every_name(tmp_path):
    settings = load_table(tmp_path, "channel,high\nbus_volts,40\n", xtce=DEMO_DATABASE)
    entry = settings.get_channel_settings("Demo/EPS/bus_volts")
    assert (entry.unit, list_levels(entry)) == ("V", [(None, 40, "CRITICAL")])


def test_unknown_columns_are_reported(tmp_path):
    database = load_table(tmp_path, "channel,unit,Orange Low,Owner\nv,V,1,me\n").database
    omissions = database.load_database().omissions
    assert [omission.affects_limits for omission in omissions] == [True, False]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("a,b\n1,2\n", "no header row"),
        ("channel,low\nv,26 V\n", "line 2: 'v': '26 V' is not a number"),
        ('channel,low\nv,"1,234"\n', "'1,234' is ambiguous"),
        ("channel;low;high\nv;0,5;1.234\n", "'1.234' is ambiguous"),
        ("channel;low\nv;4.500\n", "'4.500' is ambiguous"),
        ("channel,low\nv,26,5\n", "line 2: more cells than headers"),
        ("channel,low,high\nv,2,1\n", r"low \(2\) is above high"),
        ("channel,low\n,2\n", "line 2: expected the exact name"),
        ("channel,red_low,hard_low\n", "mean the same"),
        ("channel,unit\nv,V\nv,A\n", "line 3: 'v': unit differs"),
        ("channel,low,mode\nv,1,SAFE\n", "mode and mode_channel go together"),
        (b"channel,unit\nt,\xb0C\n", "line 2: not UTF-8"),
    ],
)
def test_invalid_table_is_refused_with_its_cause(tmp_path, text, problem):
    with pytest.raises(ValidationError, match=problem):
        load_table(tmp_path, text)


def test_nanoamperes_are_not_a_blank_unit(tmp_path):
    settings = load_table(tmp_path, "channel,unit,high\nleak,nA,5\nflag,NA,1\n")
    assert [settings.get_channel_settings(name).unit for name in ("leak", "flag")] == ["nA", None]


@pytest.mark.parametrize(
    ("row", "is_channel"), [("Total,,-1,7.5", False), ("total,A,-1,7.5", True), ("total,,,9", True)]
)
def test_a_row_of_totals_is_reported_and_is_no_channel(tmp_path, row, is_channel):
    settings = load_table(tmp_path, f"channel,unit,low,high\na,A,-1,2.5\nb,A,,5\n{row}\n")
    database = settings.database.load_database()
    assert len(database.names) == 2 + is_channel
    assert [item.channels for item in database.omissions] == ([] if is_channel else [["Total"]])


def test_a_spreadsheet_error_in_the_first_column_is_not_a_comment(tmp_path):
    with pytest.raises(ValidationError, match="line 2: a cell has the formula error #REF!"):
        load_table(tmp_path, "subsystem,channel,high\n#REF!,volts,5\n")


def test_a_mode_without_limits_is_reported(tmp_path):
    settings = load_table(tmp_path, "channel,high,mode_channel,mode\nv,5,,\nv,,mode,OFF\n")
    [omission] = settings.database.load_database().omissions
    assert (omission.line, omission.channels, omission.affects_limits) == (3, ["v"], True)
