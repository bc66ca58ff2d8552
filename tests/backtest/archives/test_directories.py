import csv
import gc
import io
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from midwatch.backtest.archives import ReadOptions, open_archive
from midwatch.cli.main import main
from midwatch.engine.errors import InputError
from support.archive_rows import read_all_samples, to_rows, write_files

JANUARY, FEBRUARY = "2030-01-01,1\n2030-01-31,2\n", "2030-02-01,3\n2030-02-28,4\n"
OVERLAPPING_FILES = {"a.csv": f"time,volts\n{JANUARY}", "b.csv": f"time,volts\n{JANUARY}"}


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        ({"a.csv": f"time,value\n{JANUARY}", "b.csv": JANUARY}, {}, {"K7": ["a", "b"]}),
        ({"a.csv": f"time,v\n{JANUARY}", "b.csv": f"time,v\n{FEBRUARY}"}, {}, {"K7": ["v"]}),
        ({"A/v.csv": JANUARY, "B/v.csv": JANUARY}, {}, {"A": ["v"], "B": ["v"]}),
        ({"2030/01/v.csv": JANUARY, "2030/02/v.csv": FEBRUARY}, {}, {"K7": ["v"]}),
        ({"source=a%2Fb/channel=v/0.csv": JANUARY}, {}, {"a/b": ["v"]}),
        ({"v.csv": JANUARY, ".v.csv": "", "labels.csv": JANUARY}, {"name": "X"}, {"X": ["v"]}),
        (OVERLAPPING_FILES, {"files_are": "sources"}, {"a": ["volts"], "b": ["volts"]}),
        (OVERLAPPING_FILES, {"files_are": "channels"}, {"K7": ["a", "b"]}),
        (OVERLAPPING_FILES, {"files_are": "parts"}, {"K7": ["volts"]}),
        (OVERLAPPING_FILES, {"files_are": "sources", "source": ("b*",)}, {"b": ["volts"]}),
        (OVERLAPPING_FILES, {"files_are": "channels", "skip_channel": ("a",)}, {"K7": ["b"]}),
    ],
)
def test_sources_and_channels_are_derived_from_paths(tmp_path, files, options, expected):
    archive = open_archive(write_files(tmp_path / "K7", files), ReadOptions(**options))
    assert {source: archive.get_channels(source) for source in archive.sources} == expected


@pytest.mark.parametrize(
    ("zips", "expected"),
    [
        ({"a.csv.zip": ["data.csv"], "b.zip": ["b.csv"]}, {"K7": ["a", "b"]}),
        ({"A.zip": ["v.csv"], "B.zip": ["v.csv", "w.csv"]}, {"A": ["v"], "B": ["v", "w"]}),
    ],
)
def test_zips_in_a_directory_are_read(tmp_path, zips, expected):
    (directory := tmp_path / "K7").mkdir()
    for name, members in zips.items():
        with zipfile.ZipFile(directory / name, "w") as zip_file:
            for member in members:
                zip_file.writestr(member, JANUARY)
    archive = open_archive(directory)
    assert {source: archive.get_channels(source) for source in archive.sources} == expected


def test_zip_beside_its_unpacked_files_is_skipped(tmp_path):
    with zipfile.ZipFile(write_files(tmp_path, {"v.csv": JANUARY}) / "sent.zip", "w") as zip_file:
        zip_file.writestr("v.csv", JANUARY)
    archive = open_archive(tmp_path)
    assert [archive.get_sample_count(source) for source in archive.sources] == [2]
    assert "sent.zip is not read" in archive.notes[0]


def test_zip_with_the_same_file_names_and_other_content_is_read(tmp_path):
    with zipfile.ZipFile(write_files(tmp_path, {"K7/v.csv": JANUARY}) / "K8.zip", "w") as zip_file:
        zip_file.writestr("v.csv", JANUARY.replace(",2", ",5"))
    assert open_archive(tmp_path).sources == ["K7", "K8"]


def test_linked_directories_are_read_once(tmp_path):
    write_files(tmp_path, {"fleet/K7/v.csv": JANUARY, "elsewhere/v.csv": JANUARY})
    for name, target in {"K8": "../elsewhere", "A": "K7", "K7/loop": "../.."}.items():
        (tmp_path / "fleet" / name).symlink_to(target)
    archive = open_archive(tmp_path / "fleet")
    assert {name: archive.get_sample_count(name) for name in archive.sources} == {"K7": 2, "K8": 2}


@pytest.mark.parametrize(
    "export_time", ["2030-03-01 10_20_30", "2030-03-01 10 20 30 (1)", "3_1_2030, 10_20_30 AM"]
)
@pytest.mark.parametrize(
    ("headers", "expected"),
    [("K7.mean", ["Bus", "Panel"]), ("min,max", ["Bus/min", "Bus/max", "Panel/min", "Panel/max"])],
)
def test_grafana_files_that_share_headers_are_named_after_their_panels(
    tmp_path, export_time, headers, expected
):
    cells = ",1" * len(headers.split(","))
    text = f"Time,{headers}\n2030-01-01{cells}\n2030-01-02{cells}\n"
    files = {f"{panel}-data-{export_time}.csv": text for panel in ("Bus", "Panel")}
    assert open_archive(write_files(tmp_path / "K7", files)).get_channels("K7") == expected


def test_overlapping_files_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"both contain 'volts'.*--files-are"):
        open_archive(write_files(tmp_path, OVERLAPPING_FILES))


@pytest.mark.parametrize("option", ["source", "channel"])
def test_unmatched_selection_is_rejected(tmp_path, option):
    with pytest.raises(InputError, match=f"{option} 'typo'"):
        open_archive(write_files(tmp_path, {"v.csv": JANUARY}), ReadOptions(**{option: ("typo",)}))


def test_skipped_files_are_reported(tmp_path):
    files = {"v.csv": JANUARY, "channels.csv": "name,meaning\nv,volts\n", "more.json": "{}"}
    notes = " ".join(open_archive(write_files(tmp_path, files)).notes)
    assert "channels.csv" in notes
    assert "more.json" in notes


def test_pickled_archive_is_readable_without_spool_file(tmp_path, monkeypatch):
    """A cluster worker cannot access the spool file, so it must read the archive again."""
    (temporary_directory := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))
    archive = open_archive(write_files(tmp_path / "K7", {"v.csv": JANUARY}))
    expected, copy = to_rows(read_all_samples(archive, "K7")), pickle.loads(pickle.dumps(archive))
    del archive
    gc.collect()
    assert list(temporary_directory.iterdir()) == []
    assert to_rows(read_all_samples(copy, "K7")) == expected


def test_convert_is_lossless_and_readable_by_pandas(tmp_path):
    text = "time,volts,mode\n2030-01-02,28 V,SAFE\n2030-01-01,27 V,\n"
    original, output_path = (
        write_files(tmp_path, {"K7.csv": text}) / "K7.csv",
        tmp_path / "out.parquet",
    )
    result = CliRunner().invoke(main, ["convert", str(original), str(output_path)])
    assert "Wrote 3 samples" in result.output
    before, after = (
        to_rows(read_all_samples(open_archive(path), "K7")) for path in (original, output_path)
    )
    assert before == after
    frame = pd.read_parquet(output_path)
    assert list(frame["value"][:2]) == [27, 28]
    assert (frame["unit"][0], frame["text"][2]) == ("V", "SAFE")
    for invalid_output in (original, tmp_path / "absent" / "out.parquet"):
        assert (
            CliRunner().invoke(main, ["convert", str(original), str(invalid_output)]).exit_code == 1
        )
    assert original.read_text() == text


def test_grafana_exports(public_data):
    directory = public_data / "exports" / "enso"
    expected = {}
    for path in directory.glob("*.csv"):
        _, *lines = csv.reader(path.read_text("utf-8-sig").splitlines())
        lines = sorted(filter(None, lines), key=lambda line: line[0])
        cells = [cell.removesuffix(" V").removesuffix(" mA") for _, cell in lines]
        timestamps = pd.to_datetime([timestamp for timestamp, _ in lines]).as_unit("ns").asi8
        values = list(map(float, cells)) if all(cell[0].isdigit() for cell in cells) else cells
        expected[path.name.split("-data-")[0]] = list(zip(timestamps, values, strict=True))
    samples = read_all_samples(open_archive(directory), "enso")
    actual = {name: [] for name in samples.names}
    for timestamp, name, value, _, _ in to_rows(samples):
        actual[name].append((timestamp, value))
    assert actual == expected
    assert samples.units == {"Battery Current": "mA", "Battery Voltage": "V"}


def test_webmust_exports(public_data):
    directory = public_data / "exports" / "opssat"
    samples = read_all_samples(open_archive(directory), "opssat")
    assert len(samples) == 179_466 + 179_172  # The counts in the files' preambles.
    for path in directory.glob("*.csv"):
        table = io.StringIO(path.read_text().split("# DATE ")[1])
        frame = pd.read_csv(table, index_col=0, parse_dates=True, na_values=" ")
        for name, column in frame.items():
            channel_samples, column = (
                samples[samples.channel == samples.names.index(name)],
                column.dropna(),
            )
            assert np.array_equal(channel_samples.time, column.index.as_unit("ns").asi8)
            assert np.allclose(channel_samples.value, column, rtol=1e-12)


def test_export_without_header(public_data):
    archive = open_archive(public_data / "exports" / "lasp" / "TotalBusCurrent.csv")
    rows = to_rows(read_all_samples(archive, "TotalBusCurrent"))
    assert (len(rows), rows[0][0]) == (5346, pd.Timestamp("2004-02-13").value)
