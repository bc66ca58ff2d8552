from datetime import datetime

import openpyxl
import pandas as pd
import pytest

from midwatch.backtest.archives import ReadOptions, open_archive
from midwatch.backtest.labels import read_labels
from midwatch.engine.errors import InputError
from support.archive_rows import write_files

START, END = pd.Timestamp("2030-03-17 10:00").value, pd.Timestamp("2030-03-17 12:30").value
START_END = "2030-03-17 10:00,2030-03-17 12:30"


def read_label_text(directory, text, archive=None):
    path = write_files(directory, {"events.csv": text}) / "events.csv"
    return read_labels(path, archive=archive)


def open_two_source_archive(directory, **options):
    text = "source,time,volts,amps\nK7,2030-03-01,1,1\nK7,2030-04-01,1,1\nK8,2030-03-01,1,1\n"
    return open_archive(write_files(directory, {"t.csv": text}) / "t.csv", ReadOptions(**options))


@pytest.mark.parametrize(
    "text",
    [
        f"start,end\n{START_END}\n",
        f"Anomaly log\nDate,2031-01-01\n\nStart time (UTC),End time (UTC),Remarks\n"
        f"{START_END}\n,,\n",
        f'From,To,Remarks\n{START_END},"wheel stalled,\nthen recovered"\n',
        "Date;Start;End\n17.03.2030;10:00;12:30\n",
        "Start date,Start time,End date,End time\n3/17/2030,10:00 AM,3/17/2030,12:30 PM\n",
        "time,duration\n2030-03-17T11:00+01:00,2h30m\n",
        f"start,end\n{START // 10**9},{END // 10**9}\n",
    ],
)
def test_label_table_variants(tmp_path, text):
    (event,) = read_label_text(tmp_path, text).get_events("any source")
    assert (event.start, event.end, event.category, event.channels) == (START, END, "anomaly", [])


def test_date_only_end_includes_entire_day(tmp_path):
    (event,) = read_label_text(tmp_path, "start,end\n2030-03-17,2030-03-17\n").events
    assert event.end == pd.Timestamp("2030-03-18").value - 1


def test_workbook_midnight_end_is_not_extended(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (
        ["Start", "End", "Type"],
        [datetime(2030, 3, 17, 10), datetime(2030, 3, 18), "Planned"],
    ):
        workbook.active.append(row)
    workbook.save(tmp_path / "log.xlsx")
    (event,) = read_labels(tmp_path / "log.xlsx").events
    assert (event.end, event.category) == (pd.Timestamp("2030-03-18").value, "rare_event")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start,end\n2030-03-17 12:00,2030-03-17 10:00\n", "row 2: the end.*before the start"),
        (f"start,end\n{START_END}\n2030-03-17,ongoing\n", "row 3: 'ongoing' is not a time"),
        ("start,end\n,2030-03-17\n", "row 2: the start is missing"),
        ("start,end\n01/02/2030,02/02/2030\n", "--date-order"),
        ("start,duration\n2030-03-17,90\n", "row 2: '90' is not a duration"),
        (f"a,b\n{START_END}\n", "no column named 'start'"),
        (f"source,start,end\nK77,{START_END}\n", r"'K77'.*is it 'K7'"),
    ],
)
def test_invalid_labels_are_rejected_with_location(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_label_text(tmp_path, text, open_two_source_archive(tmp_path))


def test_names_are_normalized_to_archive_names(tmp_path):
    text = f'Spacecraft,ID,Channels,Start,End\nk7,1,"Volts, amps",{START_END}\n'
    text += f"K7,1,volt,{START_END}\n"
    labels = read_label_text(
        tmp_path, text + f"K8,1,,{START_END}\n", open_two_source_archive(tmp_path)
    )
    assert [event.channels for event in labels.get_events("K7")] == [["volts", "amps", "volt"]]
    assert "no channel 'volt' (is it 'volts'?)" in labels.notes[0]
    assert "outside the archive's time" in labels.notes[1]


def test_events_of_unselected_sources_are_dropped(tmp_path):
    text = f"source,start,end\nK7,{START_END}\nK8,{START_END}\n"
    labels = read_label_text(tmp_path, text, open_two_source_archive(tmp_path, source=("K7",)))
    assert [event.source for event in labels.events] == ["K7"]


def test_possible_end_column_is_reported(tmp_path):
    assert "'Cleared'" in read_label_text(tmp_path, f"Start,Cleared\n{START_END}\n").notes[0]


@pytest.mark.parametrize(
    ("name", "event_count", "source_count"),
    [("smap_msl", 104, 81), ("asd", 77, 12), ("lasp_faults", 132, 2)],
)
def test_public_sets(public_data, name, event_count, source_count):
    labels = read_labels(public_data / name / "labels.csv")
    assert (len(labels.events), len(labels.scored), labels.notes) == (event_count, source_count, [])
