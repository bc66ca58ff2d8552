"""Tests of one small table, in the variants that users and programs produce."""

import bz2
import gzip
import lzma
import zipfile
from datetime import UTC, date, datetime, time

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from midwatch.backtest.archives import ReadOptions, delimited, open_archive
from midwatch.engine.errors import InputError
from midwatch.engine.telemetry.samples import INVALID, PLAYBACK, STALE
from support.archive_rows import T0, read_all_samples, read_csv_rows, to_rows

SECOND = 10**9
TIME_0, TIME_1 = "2030-03-17 17:46:40", "2030-03-17 17:46:41"
WIDE = f"time,volts,mode\n{TIME_0},1227.5,SAFE\n{TIME_1},-0.25,\n"
EXPECTED = [(T0, "volts", 1227.5), (T0, "mode", "SAFE"), (T0 + SECOND, "volts", -0.25)]
VARIANTS = {
    "wide": WIDE,
    "long": f"time,channel,value\n{TIME_1},volts,-0.25\n"
    f"{TIME_0},volts,1227.5\n{TIME_0},mode,SAFE\n",
    "long with text": f"value,text,channel,time\n1227.5,,volts,{TIME_0}\n"
    f"3,SAFE,mode,{TIME_0}\n-.25,,volts,{TIME_1}",
    "alternative headers": f"SCET,Mnemonic,Eng value\n{TIME_0},volts,1227.5\n"
    f"{TIME_0},mode,SAFE\n{TIME_1},volts,-0.25",
    "unknown time header": WIDE.replace("time", "Zeit"),
    "pandas index": f",time,volts,mode\n0,{TIME_0},1227.5,SAFE\n1,{TIME_1},-0.25,\n",
    "byte-order mark": "\ufeff" + WIDE.replace("\n", "\r\n"),
    "CR line endings": WIDE.replace("\n", "\r"),
    "tabs": WIDE.replace(",", "\t"),
    "padded": WIDE.replace(",", " , "),
    "quoted": f'"time", "volts", "mode"\n"{TIME_0}", "1,227.5", "SAFE"\n"{TIME_1}", "(0.25)", ""',
    "German": f"sep=;\ntime;volts;mode\n{TIME_0};1.227,5;SAFE\n{TIME_1};\u22120,25;n/a\n",
    "preamble": f"Export\nDate,2031-01-01\nTime zone,UTC\n\n{WIDE}",
    "long preamble": "setting,1\n" * 99 + WIDE,
    "remarks": f"time,volts,mode,Remarks\n{TIME_0},1227.5,SAFE,checked\n{TIME_1},-0.25,,\n",
    "padded preamble": f"# Start,,\n{TIME_0},,\n{WIDE}",
    "trailing separators": f"time,volts,mode\n{TIME_0},1227.5,SAFE,\n{TIME_1},-0.25,,\n,,,\n \n",
    "comments": WIDE.replace("SAFE\n", "SAFE\n# pass 2\n\n"),
    "joined files": WIDE.replace("SAFE\n", "SAFE\ntime,volts,mode\n"),
    "separate date column": WIDE.replace("time", "Date,Time (UTC)").replace("17 17", "17,17"),
}


@pytest.fixture(params=[10**6, 1], ids=["single chunk", "row by row"])
def chunk_size(request, monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_CHARACTERS", request.param)
    monkeypatch.setattr(delimited, "CHUNK_CHARACTERS_PER_COLUMN", 0)


@pytest.mark.usefixtures("chunk_size")
@pytest.mark.parametrize("variant", VARIANTS)
def test_table_variants_give_same_samples(tmp_path, variant):
    assert [row[:3] for row in read_csv_rows(tmp_path, VARIANTS[variant])] == EXPECTED


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        (".gz", gzip.compress),
        (".BZ2", bz2.compress),
        (".xz", lzma.compress),
        (".zst", lambda content: pa.compress(content, "zstd", asbytes=True)),
    ],
)
@pytest.mark.parametrize("kind", ["csv", "parquet", "xlsx"])
def test_every_format_compressed_and_zipped(tmp_path, kind, suffix, compress):
    frame = pd.DataFrame(
        {"volts": [1227.5, -0.25], "mode": ["SAFE", None]}, pd.to_datetime([TIME_0, TIME_1])
    )
    plain = tmp_path / f"K7.{kind}"
    getattr(frame, {"xlsx": "to_excel"}.get(kind, f"to_{kind}"))(plain)
    packed = tmp_path / f"K7.{kind}{suffix}"
    packed.write_bytes(compress(plain.read_bytes()))
    with zipfile.ZipFile(tmp_path / "sent.zip", "w") as zip_file:
        zip_file.write(plain, plain.name)
    for path in (plain, packed, tmp_path / "sent.zip"):
        assert [row[:3] for row in to_rows(read_all_samples(open_archive(path), "K7"))] == EXPECTED


@pytest.mark.parametrize(
    ("text", "options", "offset"),
    [
        ("2030-03-17T17:46:40.123456789Z", {}, 123456789),
        ("2030-03-17T23:16:40+05:30", {"timezone": "Asia/Tokyo"}, 0),
        ("2030-03-17 12:46:40 -0500", {}, 0),
        ("2030-03-17 13:46:40", {"timezone": "America/New_York"}, 0),
        ("2030/03/17 17:46:40.5 UTC", {}, SECOND // 2),
        ("2030-076T17:46:40", {}, 0),
        ("2030:076:17:46:40", {}, 0),
        ("20300317T174640Z", {}, 0),
        ("20300317174640", {}, 0),
        ("17.03.2030 17:46:40", {}, 0),
        ("3/17/2030 5:46:40 PM", {}, 0),
        ("17/03/30 17:46:40", {"date_order": "dmy"}, 0),
        ("17-Mar-2030 17:46:40", {}, 0),
        ('"March 17, 2030 17:46:40"', {}, 0),
        ("2030-03-17T17:46:60.5Z", {}, 20 * SECOND - 500),
        ("1900000000.123456789", {}, 123456789),
        ("1900000000001", {}, 10**6),
        ("1900000000000001", {}, 1000),
        ("1900000000000000001", {}, 1),
        ("47559.740740741", {"time_unit": "excel"}, 0),
        ("40000", {"time_unit": "ms", "epoch": "2030-03-17T17:46:00Z"}, 0),
    ],
)
def test_timestamp_formats(tmp_path, text, options, offset):
    assert read_csv_rows(tmp_path, f"time,a\n{text},1\n", **options)[0][0] == T0 + offset


@pytest.mark.usefixtures("chunk_size")
def test_late_row_determines_date_order_and_decimal_separator(tmp_path):
    rows = read_csv_rows(tmp_path, "time;a\n01/02/2030;1.250\n02/02/2030;7\n13/02/2030;2,5\n")
    assert (rows[0][0], rows[0][2]) == (pd.Timestamp("2030-02-01").value, 1250)


@pytest.mark.usefixtures("chunk_size")
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,a\n01/02/2030,1\n", r"'01/02/2030'.*--date-order"),
        ("time,a\n30/03/17,1\n", "--date-order"),
        ("time,a\n13/02/2030,1\n02/14/2030,1\n", "--date-order|row 3"),
        ("time,a\n47559.5,1\n", "--time-unit"),
        ("time,a\n1900000000000,1\n1900000000001,1\n1900000002,1\n", "row 4"),
        ("time,a\n1900000000,1\n1.9E+09,1\n", "row 3"),
        ("time,a\n2030-02-28,1\n2030-02-30,1\n", "row 3: '2030-02-30'"),
        ("time,a\n2030-02-28,1\n9999-01-01,1\n", "row 3"),
        (f"oops,1\n{TIME_0},2\n", "row 1: 'oops'"),
        (f"{WIDE}\nTotal,1227.25,\n", r"row 5: 'Total'.*--skip-bad-rows"),
        (f"{WIDE}{TIME_1},3", "row 4.*2 cells where 3"),
        (f"time;a\n{TIME_0};1.250\n", r"'1\.250'.*--decimal"),
        (f'time,a\n{TIME_0},"1,250"\n', "--decimal"),
        (f"time;a\n{TIME_0};1,5\n{TIME_1};2.5\n", "--decimal"),
        (f"time,a\n{TIME_0},1,5\n", "column 3 has values but no header"),
        (f'time,a\n{TIME_0},"SAFE\n{TIME_1},ON\n', "quote"),
        (f'time,a\n{TIME_0},"SAFE\n{TIME_1},ON"\n', "inside a quoted cell"),
        (f"time,a\n{TIME_0},3 V\n{TIME_1},3 rpm\n", "row 3: 'a' is in 'rpm' here and in 'V'"),
        (f"time,a\n{TIME_0},900\n{TIME_1},1.2 K\n", "'K' here"),
        (
            f"time,what,x\n{TIME_0},volts,1\n{TIME_1},volts,1\n{TIME_0},amps,2\n{TIME_1},amps,2\n",
            "--channel-column",
        ),
        (f"time,channel,raw\n{TIME_0},volts,1\n", "--value-column"),
        (f"time,channel,value\n{TIME_0},,1\n", "row 2: no channel"),
        (f"time,channel,value,valid\n{TIME_0},a,1,maybe\n", "'maybe' is neither true nor false"),
        (f"{TIME_0},volts,1\n", "'volts' and no header"),
        ("a,b\n1,2\n", "--time-column"),
        ("time,a\n", "no samples"),
        ("", "is empty"),
        (WIDE.encode("utf-16"), "--encoding"),
        (WIDE.encode("utf-16-le"), "--encoding"),
        (WIDE.replace("SAFE", "SÛR").encode("cp1252"), "--encoding"),
    ],
)
def test_ambiguous_or_invalid_input_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_csv_rows(tmp_path, text)


def test_long_table_with_unknown_headers_is_rejected(tmp_path):
    text = f"time,what,x\n{TIME_0},volts,1\n{TIME_0},amps,2\n"
    with pytest.raises(InputError, match=r"'what' has 'amps' as well as 'volts'.*share a time"):
        read_csv_rows(tmp_path, text)
    assert len(read_csv_rows(tmp_path, text, wide=True)) == 4


def test_options_resolve_ambiguity(tmp_path):
    text = "n;when;who;what;x\n1;01/02/2030;K7;Û;1.250\n2;oops;K7;Û;1\n"
    (tmp_path / "t.csv").write_bytes(text.encode("cp1252"))
    columns = {"time": "When", "source": "who", "channel": "what", "value": "x"}
    options = ReadOptions(
        **{f"{role}_column": header for role, header in columns.items()},
        date_order="mdy",
        decimal="comma",
        encoding="cp1252",
        skip_bad_rows=True,
    )
    archive = open_archive(tmp_path / "t.csv", options)
    assert to_rows(read_all_samples(archive, "K7"))[0][:3] == (
        pd.Timestamp("2030-01-02").value,
        "Û",
        1250,
    )
    assert "'n'" in archive.notes[0]
    assert "skipped 1 bad rows, such as row 3" in archive.notes[1]


def test_ambiguous_local_time_is_rejected(tmp_path):
    with pytest.raises(InputError, match="ambiguous"):
        read_csv_rows(tmp_path, "time,a\n2030-10-27 02:30,1\n", timezone="Europe/Berlin")


@pytest.mark.usefixtures("chunk_size")
def test_units_categories_and_placeholders(tmp_path):
    text = f"time,amps,error,count,mode\n{TIME_0},980 mA,NULL,NULL,3AXIS\n"
    text += f"{TIME_1},1.07A,HOT,0x1F,true\n"
    assert [row[1:4] for row in read_csv_rows(tmp_path, text)] == [
        ("amps", 980, "mA"),
        ("error", "NULL", None),
        ("mode", "3AXIS", None),
        ("amps", 1070, "mA"),
        ("error", "HOT", None),
        ("count", 31, None),
        ("mode", 1, None),
    ]


@pytest.mark.usefixtures("chunk_size")
@pytest.mark.parametrize("expected", [["51", "ON", "OFF"], [51, 52, "ON"]])
def test_numbers_in_mostly_categorical_channel_are_categories(tmp_path, expected):
    text = "time,a\n" + "".join(f"{TIME_0},{cell}\n" for cell in expected)
    assert [row[2] for row in read_csv_rows(tmp_path, text)] == expected


@pytest.mark.usefixtures("chunk_size")
def test_quoted_cells_may_span_lines(tmp_path):
    text = f'time,"bus\nvolts",mode,Remarks\n{TIME_0},1,"SUN\nPOINT","two\nlines, with a comma"\n'
    assert [row[1:3] for row in read_csv_rows(tmp_path, f"{text}{TIME_1},2,,")] == [
        ("bus volts", 1),
        ("mode", "SUN POINT"),
        ("bus volts", 2),
    ]
    with pytest.raises(InputError, match="row 3: 'oops'"):
        read_csv_rows(tmp_path, f"{text}oops,2,,")


@pytest.mark.parametrize("suffix", ["", " V"], ids=["plain numbers", "with units"])
def test_infinity_and_nan_are_samples(tmp_path, suffix):
    cells = [f"1{suffix}", "inf", "-Infinity", "", "NaN", "nan"]
    text = "time,a,b\n" + "".join(f"{TIME_0},{cell},\n" for cell in cells)
    values = [str(row[2]) for row in read_csv_rows(tmp_path, text)]
    assert values == ["1.0", "inf", "-inf", "nan", "nan"]


def test_nan_in_parquet_is_a_sample_and_null_is_not(tmp_path):
    table = pa.table({"time": [T0] * 3, "a": [float("nan"), None, float("-inf")]})
    pq.write_table(table, tmp_path / "K7.parquet")
    samples = read_all_samples(open_archive(tmp_path / "K7.parquet"), "K7")
    assert str(samples.value.tolist()) == "[nan, -inf]"


def test_nan_that_pads_a_slow_channel_is_no_sample(tmp_path):
    text = "time_s,slow,failed\n" + "".join(
        f"{second},{'NaN' if second % 4 else 1.5},{'NaN' if second > 9 else 2.5}\n"
        for second in range(16)
    )
    names = [row[1] for row in read_csv_rows(tmp_path, text)]
    assert (names.count("slow"), names.count("failed")) == (4, 16)


def test_duplicate_headers_are_separate_channels(tmp_path):
    rows = read_csv_rows(tmp_path, f"time,a,b,a,a (2)\n{TIME_0},1,2,3,4\n")
    assert [row[1:3] for row in rows] == [("a", 1), ("b", 2), ("a (3)", 3), ("a (2)", 4)]


def test_each_channel_may_have_its_own_time_column(tmp_path):
    text = f"time,a,time,b\n{TIME_0},1,{TIME_1},2\n{TIME_1},3,,\n"
    assert sorted(row[:3] for row in read_csv_rows(tmp_path, text)) == [
        (T0, "a", 1),
        (T0 + SECOND, "a", 3),
        (T0 + SECOND, "b", 2),
    ]


def test_text_with_numeric_prefix_is_category(tmp_path):
    assert (
        read_csv_rows(tmp_path, f"time,a\n{TIME_0},50 °C and rising\n")[0][2] == "50 °C and rising"
    )


def test_unit_row(tmp_path):
    rows = read_csv_rows(tmp_path, f"time,a,b\nUTC,[V],-\n{TIME_0},1,2\n")
    assert [row[1:4] for row in rows] == [("a", 1, "V"), ("b", 2, None)]


@pytest.mark.parametrize("text", [f"{TIME_0},1\n", f"{TIME_0},1,\n", f"{TIME_1},\n{TIME_0},1\n"])
def test_headerless_channel_is_named_after_file(tmp_path, text):
    assert [row[:3] for row in read_csv_rows(tmp_path, text)] == [(T0, "K7", 1)]


def test_flags_and_order_of_receipt(tmp_path):
    text = (
        "time,channel,value,valid,playback,stale,received\n"
        f"{TIME_0},a,1,TRUE,yes,,2031-01-03\n"
        f"{TIME_1},a,2,false,,,2031-01-01\n{TIME_1},a,,,,1,2031-01-02\n"
    )
    assert [row[4] for row in read_csv_rows(tmp_path, text)] == [INVALID, STALE, PLAYBACK]


def test_probable_entry_errors_are_reported(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("time_s,channel,value\n0,volts,1\n1,Volts,2\n2,volts,about 3\n")
    notes = " ".join(open_archive(path).notes)
    for part in ("s from 1970", "'about 3'", "'volts' and 'Volts'"):
        assert part in notes


@pytest.mark.parametrize(
    "timestamps",
    [
        pa.array([T0 // 10**6], pa.timestamp("ms", "Asia/Tokyo")),
        pa.array([T0]),
        pa.array([T0 / SECOND]),
        pa.array([TIME_0]),
    ],
)
def test_typed_columns(tmp_path, timestamps):
    table = pa.table({"time": timestamps, "source": [58470], "channel": [" a"], "value": [True]})
    pq.write_table(table, tmp_path / "t.parquet")
    archive = open_archive(tmp_path / "t.parquet")
    assert to_rows(read_all_samples(archive, "58470")) == [(T0, " a", 1.0, None, 0)]


def test_workbook_with_multiple_sheets(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Exported by", "the night shift"])
    volts, amps = workbook.create_sheet("volts"), workbook.create_sheet("amps")
    for row in (
        [],
        [None, "Date", "Time", "Value"],
        [None, date(2030, 3, 17), time(17, 46, 40), 28],
    ):
        volts.append(row)
    timestamp = datetime.fromtimestamp(T0 // SECOND, UTC).replace(tzinfo=None)
    for row in (["Time", "Value"], [timestamp, 0.1]):
        amps.append(row)
    workbook.save(tmp_path / "K7.xlsx")
    archive = open_archive(tmp_path / "K7.xlsx")
    rows = [row[:3] for row in to_rows(read_all_samples(archive, "K7"))]
    assert rows == [(T0, "volts", 28), (T0, "amps", 0.1)]
    assert "sheet 'Sheet' is not read" in archive.notes[0]


@pytest.mark.parametrize("rpm", ["1.250", "1.250 rpm"])
def test_a_decimal_comma_after_numbers_with_a_point_is_refused(tmp_path, rpm):
    content = f"time\trpm\tvolts\n{TIME_0}\t{rpm}\t27,5\n"
    with pytest.raises(InputError, match="--decimal"):
        read_csv_rows(tmp_path, content)
    assert [row[2] for row in read_csv_rows(tmp_path, content, decimal="comma")] == [1250, 27.5]
