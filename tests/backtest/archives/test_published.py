"""Tests of the SMAP/MSL and ESA layout readers."""

import os
import pickle
import shutil
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from midwatch.backtest.archives import ReadOptions, open_archive
from midwatch.backtest.archives.files import InputPath
from midwatch.backtest.archives.pickled_frames import read_series
from midwatch.backtest.labels import read_labels
from midwatch.engine.errors import InputError
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.times import MINUTE
from support.archive_rows import read_all_samples, to_rows
from support.esa_directory import COUNTERS, write_esa_directory

START = pd.Timestamp("2020-01-01").value


def write_smap(directory):
    for part, rows in (("train", [[0.0, 0, 1], [0.5, 0, 0]]), ("test", [[1.0, 1, 0]] * 4)):
        (directory / part).mkdir(parents=True)
        np.save(directory / part / "A-1.npy", np.array(rows))
    table = 'chan_id,spacecraft,anomaly_sequences\nA-1,SMAP,"[[1, 2]]"\nA-1,SMAP,"[[2, 3]]"\n'
    (directory / "labeled_anomalies.csv").write_text(table)
    return directory


def test_smap_commands_split_and_labels(tmp_path):
    archive = open_archive(write_smap(tmp_path))
    assert [row[:3] for row in to_rows(read_all_samples(archive, "A-1"))[:5]] == [
        (START, "value", 0),
        (START, "command_2", 1),
        (START + MINUTE, "value", 0.5),
        (START + 2 * MINUTE, "value", 1),
        (START + 2 * MINUTE, "command_1", 1),
    ]
    assert archive.get_test_start("A-1") == START + 2 * MINUTE
    command = archive.apply_channel_settings(EngineSettings()).get_channel_settings("command_2")
    assert (command.kind, command.role) == ("command", "input")
    table = tmp_path / "labeled_anomalies.csv"
    for labels in (archive.labels, read_labels(table), read_labels(table, archive=archive)):
        time_ranges = [(event.start, event.end) for event in labels.get_events("A-1")]
        assert time_ranges == [(START + 3 * MINUTE, START + 5 * MINUTE)]


def test_object_array_is_not_unpickled(tmp_path):
    np.save(write_smap(tmp_path) / "test" / "A-1.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(InputError, match=r"A-1\.npy"):
        open_archive(tmp_path)


def test_published_smap_msl_equals_the_long_table(public_data):
    directory = public_data / "smap_msl"
    published, long = (
        open_archive(directory / name) for name in ("published.tar.xz", "telemetry.parquet")
    )
    assert published.sources == long.sources
    assert len(published.sources) == 81
    labels = read_labels(directory / "labels.csv")
    for source in long.sources:
        actual, expected = read_all_samples(published, source), read_all_samples(long, source)
        actual = actual[actual.channel == actual.names.index("value")]
        assert np.array_equal(actual.time, expected.time)
        assert np.array_equal(actual.value, expected.value)
        assert published.get_test_start(source) + 200 * MINUTE == labels.scored[source][0]
        intervals = (
            [event.intervals for event in label_set.get_events(source)]
            for label_set in (published.labels, labels)
        )
        assert next(intervals) == sorted(next(intervals))


def test_esa_roles_kinds_and_labels(tmp_path):
    archive = open_archive(write_esa_directory(tmp_path / "Mission"))
    settings = archive.apply_channel_settings(
        EngineSettings(channels={"telecommand_?": {"unit": "x"}})
    )
    channel_settings = {
        name: settings.get_channel_settings(name) for name in archive.get_channels("Mission")
    }
    assert {
        name: (channel.kind, channel.role, channel.unit)
        for name, channel in channel_settings.items()
    } == {
        "channel_1": (None, "monitored", None),
        "channel_2": ("state", "input", None),
        "channel_4": ("counter", "input", None),
        "telecommand_1": ("command", "excluded", "x"),
        "telecommand_2": ("command", "input", "x"),
    }
    configured = EngineSettings(channels={"channel_*": {"role": "excluded"}})
    assert (
        archive.apply_channel_settings(configured).get_channel_settings("channel_1").role
        == "excluded"
    )
    samples = read_all_samples(archive, "Mission")
    assert (len(samples), sorted(samples.categories)) == (304, ["state_1", "state_2"])
    assert archive.get_test_start("Mission") == pd.Timestamp("2007-01-01").value
    assert archive.subsystems["channel_4"] == "subsystem_2"
    for labels in (archive.labels, read_labels(archive.path / "labels.csv", archive=archive)):
        assert [
            (event.id, event.category, event.channels) for event in labels.get_events("Mission")
        ] == [
            ("id_1", "rare_event", ["channel_1", "channel_2"]),
            ("id_2", "anomaly", ["channel_2"]),
        ]


def test_channel_selection_filters_events(tmp_path):
    archive = open_archive(write_esa_directory(tmp_path), ReadOptions(channel=("channel_1",)))
    assert [event.channels for event in archive.labels.events] == [["channel_1"]]


def test_esa_with_real_metadata_tables(tmp_path, public_data):
    archive = open_archive(
        write_esa_directory(tmp_path / "M1", tables_directory=public_data / "esa_mission1")
    )
    settings = archive.apply_channel_settings(EngineSettings()).channels
    assert [name for name, channel in settings.items() if channel.kind == "counter"] == COUNTERS
    roles = Counter(channel.role for channel in settings.values())
    assert roles == {"monitored": 58, "input": 18 + 11, "excluded": 698 - 11}
    assert [event.category for event in archive.labels.events] == ["rare_event", "anomaly"]


@pytest.mark.parametrize(("name", "values"), [("numbers", [0.5, 1.5]), ("categories", ["a", "b"])])
def test_frames_pickled_by_pandas_1(name, values):
    """The fixtures were written by pandas 1.5.3 and NumPy 1.24, contemporary with the data set."""
    series = read_series(InputPath(Path(__file__).with_name("pandas_1") / f"{name}.zip", name))
    assert (series.tolist(), series.index[1]) == (values, pd.Timestamp("2000-01-01 00:00:30"))


@pytest.mark.parametrize("kind", ["category", "string", object])
def test_text_column_dtypes(tmp_path, kind):
    index = pd.date_range("2000-01-01", periods=3, freq="30s", tz="UTC")
    frame = pd.DataFrame({"x": ["a", None, "b"]}, index, dtype=kind)
    frame.to_pickle(write_esa_directory(tmp_path / "M") / "channels" / "channel_2.zip")
    archive = open_archive(tmp_path / "M", ReadOptions(channel=("channel_2",)))
    assert [row[2] for row in to_rows(read_all_samples(archive, "M"))] == ["a", "b"]


def test_disallowed_pickle_global_is_rejected(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with zipfile.ZipFile(
        write_esa_directory(tmp_path) / "channels" / "channel_1.zip", "w"
    ) as zip_file:
        zip_file.writestr("channel_1", pickle.dumps(DirectoryCreator()))
    with pytest.raises(InputError, match=r"channel_1\.zip.*mkdir"):
        open_archive(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x80\x04Nr\x00\x00\x10\x00.", "corrupt"),
        (b"\x80\x05\x96\x00\x00\x10\x00\x00\x00\x00\x00.", "expected 1048576 bytes"),
    ],
    ids=["memo index", "length"],
)
def test_oversized_pickle_allocation_is_rejected(tmp_path, content, message):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as zip_file:
        zip_file.writestr("t", content)
    with pytest.raises(InputError, match=message):
        read_series(InputPath(tmp_path / "t.zip", "t.zip"))


def test_missing_channels_directory_is_reported(tmp_path):
    shutil.rmtree(write_esa_directory(tmp_path) / "channels")
    with pytest.raises(InputError, match="no channels/ directory"):
        open_archive(tmp_path)


def test_pickled_arrow_array_with_corrupt_offsets_is_rejected(tmp_path):
    content = pickle.dumps(pd.DataFrame({"channel": [1.0]}, pd.to_datetime(["2030-01-01"])))
    offsets = np.array([0, len("channel")], np.int64).tobytes()
    assert content.count(offsets) == 1
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zip_file:
        zip_file.writestr("a", content.replace(offsets, np.array([9, 7], np.int64).tobytes()))
    with pytest.raises(InputError, match="offset"):
        read_series(InputPath(tmp_path / "a.zip", "a.zip"))
