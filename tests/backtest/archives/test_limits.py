import gzip
import io
import tarfile
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from midwatch.backtest.archives import limits, open_archive
from midwatch.engine.errors import InputError
from support.archive_fuzzing import fuzz_archives
from support.archive_rows import read_csv_rows

ROW = b"2030-01-01,1\n"


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet.gz", "t.zip", "t.xlsx", "t.tgz"])
def test_expansion_limit(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 10**5)
    path, content = tmp_path / name, ROW * 200_000
    if name.endswith(".gz"):
        path.write_bytes(gzip.compress(content))
    elif name.endswith(".tgz"):
        with tarfile.open(path, "w:gz") as tar:
            (member := tarfile.TarInfo("t.csv")).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    else:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as zip_file:
            zip_file.writestr("t.csv", content)
    with pytest.raises(InputError, match="more than 250 times its size"):
        open_archive(path)


def test_parquet_cell_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PARQUET_CELLS", 1000)
    ones = np.ones(2**20, np.int32)
    pq.write_table(
        pa.table({"time": ones, "a": ones}), tmp_path / "t.parquet", max_rows_per_page=2**20
    )
    with pytest.raises(InputError, match="claims"):
        open_archive(tmp_path / "t.parquet")


def test_sparse_sheet_exceeds_cell_limit(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["XFD1048576"] = "time", 1
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="1,048,576 rows by 16,384 columns"):
        open_archive(tmp_path / "t.xlsx")


def test_zip_member_outside_root_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as zip_file:
        zip_file.writestr("../t.csv", ROW)
    with pytest.raises(InputError, match="points outside"):
        open_archive(tmp_path / "t.zip")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"x" * 5_000_000, "line of over"),
        (b"2030-01-01" + b",1" * 20_000, "more than 20,000 columns"),
        (b"time,a\n2030-01-01," + b"x" * 1001, "row 2, column 'a'.*longer than 1,000"),
        (b"time,a\n" + b"".join(b"2030-01-01,w%d\n" % n for n in range(60)), "'a' is free text"),
    ],
    ids=["line", "columns", "cell", "categories"],
)
def test_text_size_limits(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(limits, "MAX_CATEGORIES", 50)
    with pytest.raises(InputError, match=message):
        read_csv_rows(tmp_path, content)


def test_corrupt_files_are_read_or_rejected(tmp_path):
    outcomes = fuzz_archives(tmp_path, round_count=300, seed=0)
    assert set(outcomes) == {"read", "rejected", "packets read"}, outcomes
