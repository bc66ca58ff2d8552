"""Files of space packets."""

import gzip

import pytest
import yaml
from click.testing import CliRunner

from midwatch.backtest.archives import ReadOptions, open_archive
from midwatch.cli.main import main
from support.archive_advice import get_refusal, read_series
from support.payload_decoding import EPOCH_SECONDS
from support.xtce import DEMO_DATABASE, DEMO_SUBSCRIPTION, make_packet, make_power_packet

PACKETS = [make_power_packet(EPOCH_SECONDS + index, 27 + index, count=index) for index in range(4)]


def write_config(directory, subscription=DEMO_SUBSCRIPTION):
    settings = {"database": {"xtce": str(DEMO_DATABASE)}, "subscriptions": [subscription]}
    (directory / "midwatch.yaml").write_text(yaml.safe_dump(settings))
    return directory / "midwatch.yaml"


@pytest.mark.parametrize("name", ["K7.ccsds", "K7.DAT1", "K7.dat", "K7.bin.gz"])
def test_packet_file_is_recognized_by_its_suffix_or_content(tmp_path, name):
    content = b"".join(PACKETS)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    series = read_series(tmp_path / name, f"--config {write_config(tmp_path)}")
    assert [value for _, value in series["K7", "bus_volts"]] == [27, 28, 29, 30]


def test_unknown_short_and_missing_packets_are_counted(tmp_path):
    unknown = make_packet(bytes(9), apid=5)
    (tmp_path / "K7.pkts").write_bytes(
        unknown + PACKETS[0] + unknown + PACKETS[2] + PACKETS[3][:-1]
    )
    archive = open_archive(tmp_path / "K7.pkts", ReadOptions(config=write_config(tmp_path)))
    assert archive.get_sample_count("K7") == 4
    assert [note.split(": ")[1] for note in archive.notes] == [
        "2 unknown_packet, first at packet 1",
        "1 sequence_gap, first at packet 4",
        "1 short_packet, first at packet 5",
    ]


def test_refusals_name_what_is_missing(tmp_path):
    (path := tmp_path / "K7.bin").write_bytes(b"".join(PACKETS))
    assert "Pass --config" in str(get_refusal(path))
    config = write_config(tmp_path, {"format": "ccsds"})
    assert "needs time.fields" in str(get_refusal(path, f"--config {config}"))
    path.write_bytes(b"".join(PACKETS) + b"\xff" * 20)
    refusal = get_refusal(path, f"--config {write_config(tmp_path)} --format ccsds")
    assert "row 5" in str(refusal)


def test_archive_command_notes_a_database_that_matches_no_channel(tmp_path):
    (tmp_path / "K7.csv").write_text("time,volts\n2030-01-01T00:00:00Z,1\n")
    arguments = [tmp_path / "K7.csv", tmp_path / "out.parquet", "--config", write_config(tmp_path)]
    result = CliRunner().invoke(main, ["convert", *map(str, arguments)])
    assert "the mission database has none of the channels" in result.output
