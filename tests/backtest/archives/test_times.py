"""Time units and formats: read from the file, or refused with an option that works."""

import pytest

from support.archive_advice import get_advised_option, get_refusal, read_series, write_file

EPOCH = "--epoch 2030-03-17T17:46:40Z"


def read_times(path, arguments=""):
    return [seconds for seconds, _ in next(iter(read_series(path, arguments).values()))]


@pytest.mark.parametrize(
    ("header", "arguments", "expected"),
    [
        ("Time (s),a", EPOCH, 30),
        ("time [msec],a", EPOCH, 0.03),
        ("time_millis,a", EPOCH, 0.03),
        ("elapsedTimeMs,a", EPOCH, 0.03),
        ("Time (\u00b5s),a", EPOCH, 30e-6),
        ("timestamp_ns,a", EPOCH, 30e-9),
        ("Time (min),a", EPOCH, 1800),
        ("time,a\nhours,V", EPOCH, 108_000),
        ("time,a\n[ms],V", EPOCH, 0.03),
        ("time (seconds since 2030-03-17 17:46:00),a", "", -10),
        ("Time (s),a", f"{EPOCH} --time-unit ms", 0.03),
    ],
)
def test_unit_is_taken_from_the_header_or_the_unit_row(tmp_path, header, arguments, expected):
    assert read_times(write_file(tmp_path, f"{header}\n30,1\n"), arguments) == [expected]


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        ("time,a\n0,1\n250,2\n", "0"),
        ("time (10 ms),a\n0,1\n250,2\n", "0"),
        ("time,a\n123456000,1\n123456250,2\n", "123456000"),
        ("time,a,b,a\n0.5,1,2,3\n250.5,2,3,4\n", "0.5"),
        ("0.00\t2\t71.0F\n250.00\t3\t71.1F\n", "0.00"),
    ],
)
def test_unstated_unit_is_refused_and_the_option_works(tmp_path, text, cell):
    path = write_file(tmp_path, text)
    for arguments in ("", EPOCH):
        message = get_refusal(path, arguments)
        assert f"'{cell}'" in message
        assert "--time-unit" in message
    first, second = read_times(path, f"--time-unit ms {EPOCH}")
    assert second - first == pytest.approx(0.25)


def test_time_column_of_a_headerless_table_is_selected_by_number(tmp_path):
    path = write_file(tmp_path, "71.0F,2030-03-17 17:46:40\n71.5F,2030-03-17 17:46:41\n")
    assert "--time-column" in get_refusal(path)
    assert read_series(path, "--time-column 2") == {("K7", "K7"): [(0, 71), (1, 71.5)]}


def test_headerless_long_table_is_read_with_the_advised_option(tmp_path):
    path = write_file(tmp_path, "2030-03-17 17:46:40,volts,28\n")
    arguments = get_advised_option(get_refusal(path), "--channel-column")
    assert read_series(path, arguments) == {("K7", "volts"): [(0, 28)]}


@pytest.mark.parametrize("header", ["Time,a\n", ""], ids=["header", "no header"])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["2030-3-17--17-46-40-316", "2030-3-17--17-46-41-34"], [0.316, 1.034]),
        (["2030_03_17_17_46_40.5"], [0.5]),
        (["2030-03-17 17:46:40:250"], [0.25]),
        (["17h46m40s 17/03/2030"], None),
        (["17:46:40 17/03/2030"], [0]),
        (["20300317-174640"], [0]),
        (["17-Mar-30 5:46:40 PM"], [0]),
        (["2030 076 17 46 40"], [0]),
    ],
)
def test_unknown_format_is_refused_with_a_pattern_that_works(tmp_path, header, cells, expected):
    path = write_file(tmp_path, header + "".join(f"{cell},1\n" for cell in cells))
    message = get_refusal(path)
    assert f"'{cells[0]}' is in an unknown time format" in message
    if expected is None:
        assert "Describe it with --time-format" in message
        assert read_times(path, "--time-format '%Hh%Mm%Ss %d/%m/%Y'") == [0]
    else:
        assert read_times(path, get_advised_option(message, "--time-format")) == expected


def test_zone_abbreviation_is_refused_with_both_options(tmp_path):
    message = get_refusal(path := write_file(tmp_path, "time,a\nSun Mar 17 18:46:40 CET 2030,1\n"))
    assert "--timezone" in message
    arguments = get_advised_option(message, "--time-format") + " --timezone Europe/Berlin"
    assert read_times(path, arguments) == [0]


def test_ambiguous_local_time_is_read_with_the_advised_offset(tmp_path):
    path = write_file(tmp_path, "time,a\n2030-10-27 02:30,1\n")
    arguments = get_advised_option(
        get_refusal(path, "--timezone Europe/Berlin"), "--timezone(?= \\+)"
    )
    assert read_times(path, arguments) == [read_times(path)[0] - 3600]


@pytest.mark.parametrize("time_format", ["%Q", "%Y %Y", "%Y-%m", "%"])
def test_invalid_time_format_is_refused(tmp_path, time_format):
    path = write_file(tmp_path, "time,a\n1-2,1\n")
    assert get_refusal(path, f"--time-format '{time_format}'").startswith("--time-format")


def test_time_of_day_needs_a_date_and_continues_past_midnight(tmp_path):
    path = write_file(tmp_path, "datetime,a\n5:46:40 PM,1\n11:46:40 PM,NULL\n1:46:40 AM,3\n")
    message = get_refusal(path)
    assert "'5:46:40 PM' is a time of day without a date. Pass --date" in message
    assert read_times(path, "--date 2030-03-17") == [0, 8 * 3600]


@pytest.mark.parametrize(("cell", "expected"), [("250 ms", 0.25), ("25:00:01.5", 90_001.5)])
def test_elapsed_time_with_its_own_unit_needs_an_epoch(tmp_path, cell, expected):
    path = write_file(tmp_path, f"time,a\n{cell},1\n")
    assert f"'{cell}' is an elapsed time. Pass --epoch" in get_refusal(path)
    assert read_times(path, EPOCH) == [expected]


@pytest.mark.parametrize(
    "cells", [("Mar 17 17:46:40", "Jan 1 17:46:40"), ("076:17:46:40.0", "001:17:46:40.0")]
)
def test_date_without_a_year_follows_the_date_option(tmp_path, cells):
    message = get_refusal(path := write_file(tmp_path, "time,a\n{},1\n{},2\n".format(*cells)))
    assert "and --date" in message
    arguments = get_advised_option(message, "--time-format") + " --date 2030-03-17"
    assert read_times(path, arguments) == [0, 290 * 86_400]


@pytest.mark.parametrize("cell", ["2030-W11-7T17:46:40", "46:40.5"])
def test_no_pattern_is_suggested_that_would_misread_the_cell(tmp_path, cell):
    assert "Pass --time-format" not in get_refusal(write_file(tmp_path, f"time,a\n{cell},1\n"))


def test_midnight_in_a_long_table_needs_a_date_column(tmp_path):
    path = write_file(tmp_path, "time,channel,value\n17:46:40,a,1\n01:46:40,b,1\n")
    assert "Add a column named `date`" in get_refusal(path, "--date 2030-03-17")
    write_file(tmp_path, "date,time,channel,value\n2030-03-18,01:46:40,b,1\n")
    assert read_times(path) == [8 * 3600]


def test_spreadsheet_dates_are_in_the_given_time_zone(tmp_path):
    serial = write_file(tmp_path, "time,a\n47559.75,1\n")  # 2030-03-17 18:00.
    assert read_times(serial, "--time-unit excel") == [800]
    assert read_times(serial, "--time-unit excel --timezone Europe/Berlin") == [800 - 3600]
