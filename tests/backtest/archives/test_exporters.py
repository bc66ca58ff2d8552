"""Exports laid out as the source code of COSMOS, Yamcs and InfluxDB writes them."""

import pytest

from midwatch.backtest.archives import delimited
from support.archive_advice import get_advised_option, get_refusal, read_series, write_file

T = [f"2030-03-17T17:46:4{second}.000Z" for second in range(6)]
COSMOS_SERIES = {
    ("A", "EPS/TEMP"): [(0, 20), (3, 21)],
    ("A", "CAM/TEMP"): [(2, 75)],
    ("B", "EPS/TEMP"): [(1, -40)],
    ("B", "EPS/VOLTS"): [(1, 12)],
}
COSMOS_ROWS = [f"{T[0]},A,EPS", f"{T[1]},B,EPS", f"{T[2]},A,CAM", f"{T[3]},A,EPS"]


def make_cosmos_export(items, cells):
    rows = [f"{row},{values}" for row, values in zip(COSMOS_ROWS, cells, strict=True)]
    return "\n".join([f"TIME,TARGET,PACKET,{items}", *rows])


NORMAL_COLUMNS = make_cosmos_export("TEMP,TEMP,VOLTS,TEMP", ["20", ",-40,12", ",,,75", "21"])
COSMOS_EXPORTS = {
    "normal columns": NORMAL_COLUMNS,
    "tabs and Matlab header": "% " + NORMAL_COLUMNS.replace(",", "\t"),
    "shared columns": make_cosmos_export("TEMP,VOLTS", ["20,", "-40,12", "75,", "21,"]),
    "fill down": make_cosmos_export(
        "TEMP,TEMP,VOLTS,TEMP", ["20", "20,-40,12", "20,-40,12,75", "21,-40,12,75"]
    ),
    "no TIME column": "TARGET,PACKET,PACKET_TIMESECONDS,TEMP,VOLTS\nA,EPS,1900000000,20\n"
    "B,EPS,1900000001,-40,12\nA,CAM,1900000002,75\nA,EPS,1900000003,21",
    "full column names": "A EPS PACKET_TIMESECONDS,A EPS TEMP,B EPS PACKET_TIMESECONDS,B EPS TEMP,"
    "B EPS VOLTS,A CAM TEMP,A CAM PACKET_TIMEFORMATTED\n1900000000,20\n,,1900000001,-40,12\n"
    ",,,,,75,2030/03/17 17:46:42.000\n1900000003,21",
}


@pytest.mark.parametrize("variant", COSMOS_EXPORTS)
def test_cosmos_targets_and_packets_stay_separate(tmp_path, variant):
    assert read_series(write_file(tmp_path, COSMOS_EXPORTS[variant])) == COSMOS_SERIES


def test_cosmos_arrays_and_infinities(tmp_path):
    text = f"TIME,TARGET,PACKET,Q,VALUE\n{T[0]},A,ADCS,\"[1,2.5]\",'-Infinity'"
    assert read_series(write_file(tmp_path, text), "--channel 'ADCS/*'") == {
        ("A", "ADCS/Q[0]"): [(0, 1)],
        ("A", "ADCS/Q[1]"): [(0, 2.5)],
        ("A", "ADCS/VALUE"): [(0, float("-inf"))],
    }


def test_cosmos_export_without_times_is_refused(tmp_path):
    path = write_file(tmp_path, "TARGET,PACKET,TEMP\nA,EPS,20")
    assert "PACKET_TIMESECONDS" in get_refusal(path)


def test_yamcs_rows_without_a_monitoring_cell_are_realigned(tmp_path):
    text = (
        "Time,/K7/a,/K7/a_MONITORING,/K7/b,/K7/b_MONITORING,/K7/c,/K7/c_MONITORING\n"
        f"{T[0]},1,IN_LIMITS,2,WARNING,3,\n{T[1]},,,4,\n{T[2]},,5,IN_LIMITS,\n"
    )
    assert read_series(write_file(tmp_path, text.replace(",", "\t"))) == {
        ("K7", "/K7/a"): [(0, 1)],
        ("K7", "/K7/b"): [(0, 2), (2, 5)],
        ("K7", "/K7/c"): [(0, 3), (1, 4)],
    }


def test_yamcs_aggregates_are_flattened(tmp_path):
    text = f"Time\t/K7/r\t/K7/mode\n{T[0]}\tx : 1.5, q : [2, 3], w : [a : 4, b : 5, a : 6]\tSAFE\n"
    assert {name: rows for (_, name), rows in read_series(write_file(tmp_path, text)).items()} == {
        "/K7/mode": [(0, "SAFE")],
        "/K7/r/x": [(0, 1.5)],
        "/K7/r/q[0]": [(0, 2)],
        "/K7/r/q[1]": [(0, 3)],
        "/K7/r/w[0]/a": [(0, 4)],
        "/K7/r/w[0]/b": [(0, 5)],
        "/K7/r/w[1]/a": [(0, 6)],
    }


RANGE = f"{T[0]},{T[5]}"
FLUX = f"""\
#group,false,false,true,true,false,false,true,true,true,true
#datatype,string,long,dateTime:RFC3339,dateTime:RFC3339,dateTime:RFC3339,double,string,string,string,string
#default,_result,,,,,,,,,
,result,table,_start,_stop,_time,_value,_field,_measurement,wheel,sat
,,0,{RANGE},{T[0]},100,rpm,adcs,1,A
,,1,{RANGE},{T[0]},200,rpm,adcs,2,A

#group,false,false,true,true,true,false,false
#datatype,string,long,string,string,string,dateTime:RFC3339,string
#default,_result,,,,,,
,result,table,_field,_measurement,sat,_time,_value
,,2,mode,obc,B,{T[1]},SAFE

"""
INFLUX_EXPORTS = {
    "annotated": FLUX.replace("\n", "\r\n"),
    "no annotations": "".join(line for line in FLUX.splitlines(True) if line[0] != "#"),
    "pivoted": "#group,false,false,false,true,true,true,false,false\n"
    ",result,table,_time,_measurement,sat,wheel,rpm,mode\n"
    f",,0,{T[0]},adcs,A,1,100,\n,,1,{T[0]},adcs,A,2,200,\n,,2,{T[1]},obc,B,,,SAFE\n",
    "InfluxQL": 'name,tags,time,rpm\nadcs,"sat=A,wheel=1",1900000000000000000,100\n'
    'adcs,"sat=A,wheel=2",1900000000000000000,200\n\n'
    "name,tags,time,mode\nobc,sat=B,1900000001000000000,SAFE\n",
    "line protocol": "# DDL\nCREATE DATABASE tm WITH NAME autogen\n# DML\n# CONTEXT-DATABASE:tm\n"
    "adcs,sat=A,wheel=1 rpm=100 1900000000000000000\nadcs,sat=A,wheel=2 rpm=200i "
    '1900000000000000000\nobc,sat=B mode="SAFE" 1900000001000000000\n',
}


@pytest.mark.parametrize("chunk_size", [10**6, 1])
@pytest.mark.parametrize("variant", INFLUX_EXPORTS)
def test_influx_exports_have_the_live_channel_names(tmp_path, monkeypatch, variant, chunk_size):
    monkeypatch.setattr(delimited, "CHUNK_CHARACTERS", chunk_size)
    path = write_file(tmp_path, INFLUX_EXPORTS[variant], "K7.txt")
    assert read_series(path) == {
        ("K7", "adcs/sat=A/wheel=1/rpm"): [(0, 100)],
        ("K7", "adcs/sat=A/wheel=2/rpm"): [(0, 200)],
        ("K7", "obc/sat=B/mode"): [(1, "SAFE")],
    }
    assert list(read_series(path, "--source-column sat")) == [
        ("A", "adcs/wheel=1/rpm"),
        ("A", "adcs/wheel=2/rpm"),
        ("B", "obc/mode"),
    ]


def test_flux_table_saved_by_a_spreadsheet(tmp_path):
    text = FLUX.split("\n\n")[0].replace(",", ";")
    assert list(read_series(write_file(tmp_path, text), "--source-column sat")) == [
        ("A", f"adcs/wheel={wheel}/rpm") for wheel in (1, 2)
    ]


def test_flux_results_stay_separate(tmp_path):
    text = "\n".join(
        f"#default,{result},,,,,\n,result,table,_time,_value,_field,_measurement\n"
        f",,0,{T[0]},{value},volts,eps\n"
        for result, value in (("mean", 28), ("max", 30))
    )
    assert read_series(write_file(tmp_path, text)) == {
        ("K7", "eps/volts"): [(0, 28)],
        ("K7", "eps/result=max/volts"): [(0, 30)],
    }


def test_flux_errors_name_the_cause_and_the_row(tmp_path):
    path = write_file(tmp_path, f"{FLUX}#datatype,string,string\n,error,reference\n,timed out,\n")
    assert "timed out" in get_refusal(path)
    assert "row 12: 'oops'" in get_refusal(write_file(tmp_path, FLUX.replace(T[1], "oops")))


def test_influxql_tag_among_the_fields_is_refused(tmp_path):
    text = "name,time,box,volts\neps,1900000000000000000,a,1\neps,1900000000000000000,b,2\n"
    path = write_file(tmp_path, text)
    arguments = get_advised_option(get_refusal(path), "--tag-column")
    assert list(read_series(path, arguments)) == [("K7", f"eps/box={box}/volts") for box in "ab"]
