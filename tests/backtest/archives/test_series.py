"""Series that a column distinguishes are never merged."""

import numpy as np
import pandas as pd
import pytest

from midwatch.backtest.archives import delimited, series_detection
from support.archive_advice import get_advised_option, get_refusal, read_series, write_file
from support.archive_rows import write_files

START = 1_900_000_000
LEVELS = (20.5, -40.5)


def make_frame(keys, offset, row_count=12, intervals=(1, 1)):
    """Return two series in time order. The second is `offset` seconds later than the first."""
    rows = [
        (START + second + index * offset, key, level + second / 1000)
        for index, (key, level, interval) in enumerate(zip(keys, LEVELS, intervals, strict=True))
        for second in range(0, row_count, interval)
    ]
    return pd.DataFrame(sorted(rows), columns=["time", "which", "temp"])


def to_layout(frame, layout):
    if "source" in layout:
        frame = frame.assign(source="K7")
    if "long" in layout:
        frame = frame.rename(columns={"temp": "value"}).assign(channel="temp")
    return frame.sort_values("which", kind="stable") if "blocks" in layout else frame


@pytest.mark.parametrize("keys", [("A", "B"), (1, 2)], ids=["text", "numbers"])
@pytest.mark.parametrize("offset", [0, 0.25], ids=["same times", "staggered"])
@pytest.mark.parametrize("layout", ["wide", "wide source", "wide blocks", "long", "long blocks"])
def test_unknown_key_column_is_refused_and_the_advice_separates_it(tmp_path, keys, offset, layout):
    path = write_file(tmp_path, to_layout(make_frame(keys, offset), layout).to_csv(index=False))
    message = get_refusal(path)
    assert f"column 'which' has '{keys[1]}' as well as '{keys[0]}'" in message
    series = read_series(path, get_advised_option(message, "--tag-column"))
    assert {name: samples[0][1] for name, samples in series.items()} == {
        ("K7", f"which={key}/temp"): level for key, level in zip(keys, LEVELS, strict=True)
    }
    if "source" not in layout:
        series = read_series(path, get_advised_option(message, "--source-column"))
        assert list(series) == [(str(key), "temp") for key in keys]


def test_other_advice_for_a_key_column_works(tmp_path):
    frame = make_frame("AB", 0)
    message = get_refusal(path := write_file(tmp_path, frame.to_csv(index=False)))
    series = read_series(path, get_advised_option(message, "--channel-column"))
    assert list(series) == [("K7", "A"), ("K7", "B")]
    assert "--wide" in message
    assert list(read_series(path, "--wide")) == [("K7", "which"), ("K7", "temp")]
    message = get_refusal(write_file(tmp_path, to_layout(frame, "long").to_csv(index=False)))
    assert len(read_series(path, get_advised_option(message, "--skip-column"))["K7", "temp"]) == 24


def test_selecting_a_channel_does_not_hide_the_key_column(tmp_path):
    make_frame("AB", 0).to_parquet(tmp_path / "K7.parquet")
    assert "'which'" in get_refusal(tmp_path / "K7.parquet", "--channel temp")


def test_misspelled_column_option_is_refused(tmp_path):
    path = write_file(tmp_path, "time,v\n2030-01-01,1\n")
    assert "no column 'typo'" in get_refusal(path, "--tag-column typo")


def test_series_with_different_rates_are_refused(tmp_path):
    frame = make_frame("AB", 0.25, row_count=200, intervals=(1, 20))
    assert "interleaved" in get_refusal(write_file(tmp_path, frame.to_csv(index=False)))


def test_series_that_starts_beyond_the_sample_size_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(series_detection, "_MAX_SAMPLE_CELLS", 0)
    monkeypatch.setattr(delimited, "CHUNK_CHARACTERS", 20_000)
    frame = to_layout(make_frame("AB", 0.25, row_count=5000), "blocks").drop(
        index=range(1, 6000, 2)
    )
    assert "'which'" in get_refusal(write_file(tmp_path, frame.to_csv(index=False)))


def test_two_key_columns_are_found_one_after_the_other(tmp_path):
    frame = pd.concat(make_frame((1, 2), 0).assign(craft=name) for name in ("K7", "K8"))
    path = write_file(tmp_path, frame.to_csv(index=False))
    arguments = get_advised_option(get_refusal(path), "--source-column")
    arguments += " " + get_advised_option(get_refusal(path, arguments), "--tag-column")
    assert list(read_series(path, arguments)) == [
        (source, f"which={key}/temp") for source in ("K7", "K8") for key in (1, 2)
    ]


def test_identifier_that_differs_between_files_is_refused(tmp_path):
    files = {f"{month}.csv": f"time,sat,v\n2030-0{month}-01,K{month},1\n" for month in (7, 8)}
    message = get_refusal(write_files(tmp_path, files))
    series = read_series(tmp_path, get_advised_option(message, "--source-column"))
    assert list(series) == [("K7", "v"), ("K8", "v")]


def test_partition_directories_act_as_columns(tmp_path):
    text = "time,source,rpm\n2030-01-01,K7,1\n2030-01-02,K7,2\n"
    message = get_refusal(write_files(tmp_path, {"wheel=1/0.csv": text, "wheel=2/0.csv": text}))
    series = read_series(tmp_path, get_advised_option(message, "--tag-column"))
    assert list(series) == [("K7", "wheel=1/rpm"), ("K7", "wheel=2/rpm")]


@pytest.mark.parametrize("rows_per_timestamp", [1, 10])
def test_ordinary_channels_are_not_taken_for_keys(tmp_path, rows_per_timestamp):
    generator, row = np.random.default_rng(0), np.arange(600)
    heater = generator.integers(0, 2, 600)
    frame = pd.DataFrame(
        {
            "time": START + row // rows_per_timestamp,
            "frame_count": row % 4,
            "heater": heater,
            "amps": heater * 2 + generator.normal(0, 0.01, 600),
            "pointing": np.where(row // 45 % 2, "SUN", "NADIR"),
            "error": np.where(row % 97 == 50, "CRC", "OK"),
            "volts": [f"{value:.2f} V" for value in generator.normal(28, 0.02, 600)],
        }
    )
    assert len(read_series(write_file(tmp_path, frame.to_csv(index=False)))) == 6


def test_station_that_received_the_same_samples_is_not_a_key(tmp_path):
    rows = [f"{START + second},v,{second},{name}" for second in range(9) for name in ("N", "S")]
    path = write_file(tmp_path, "\n".join(["time,channel,value,station", *rows]))
    assert len(read_series(path)["K7", "v"]) == 18
