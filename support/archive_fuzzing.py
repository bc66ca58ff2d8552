"""Randomly corrupts small files of every format. Each must be read, or raise InputError."""

import gzip
import io
import json
import random
import shutil
import tarfile
import traceback
import warnings
import zipfile
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd

from midwatch.backtest.archives import ReadOptions, open_archive
from midwatch.backtest.labels import read_labels
from midwatch.engine.errors import InputError
from midwatch.engine.storage.arrow import to_arrow
from midwatch.engine.times import EARLIEST, LATEST
from support.esa_directory import write_esa_directory
from support.xtce import DEMO_DATABASE, DEMO_SUBSCRIPTION, make_log_packet, make_power_packet

_SEED_TEXTS = {
    "long.csv": "source,time,channel,value,text,unit,valid,received\n"
    "K7,2030-03-17T17:46:40Z,a,1.5,,V,true,2030-03-18\nK8,2030-03-17T17:46:41Z,b,,ON,,0,\n",
    "wide.csv": "Export\n\ntime,a,b,c\nUTC,V,,\n"
    '1900000000.5,1,3 mA,"x, y"\n1900000001,NULL,2 A,z\n',
    "german.csv": "Date;Time;a\n17.03.2030;17:46:40,5;1.227,5\n18.03.2030;5:00 PM;(2)\n",
    "bare.csv": "2030-076T17:46:40,1\n17 Mar 2030,0x1F\n20300317,-2e3\n",
    "cosmos.csv": "TIME,TARGET,PACKET,A,A,B\n"
    '2030-03-17T17:46:40Z,K7,EPS,1\n2030-03-17T17:46:41Z,K8,EPS,,2,"[1,2]"\n',
    "yamcs.csv": "Time\t/a\t/a_MONITORING\t/b\t/b_MONITORING\n2030-03-17T17:46:40Z\t\tx : 1\t\n",
    "flux.csv": "#default,_result,,,,,\n,result,table,_time,_value,_field,sat\n"
    ",,0,2030-03-17T17:46:40Z,1,a,K7\n",
    "influxql.csv": "name,tags,time,a\neps,sat=K7,1900000000000000000,1\n",
    "points.lp": 'eps,sat=K7 a=1,b="x" 1900000000000000000\n',
    "packets.jsonl": '{"time": 1900000000, "source": "K7", "values": {"a": 1}}\n',
    "records.jsonl": '{"time": 1900000000, "a": [1, 2], "b": "x"}\n',
    "events.csv": "source,id,channel,start,end,duration,type\n"
    "K7,1,a,2030-03-17 10:00,2030-03-18,,Anomaly\nK7,2,,17/03/2030,,2h,Planned\n",
}
_TOKENS = [*'",;\t\n\r\0#-.:/ ()9eE+', "NaN", "inf", "1e999", "9" * 19, "9" * 30, "time", "value"]
_TOKENS += ["channel", "date", "NULL", "\ufeff", "\u0663", "\u00b2", "\u2212", "2030-01-01", ",,"]
_OPTIONS = [{}] * 6 + [
    {"skip_bad_rows": True},
    {"timezone": "Europe/Berlin"},
    {"date_order": "ymd", "decimal": "comma"},
    {"time_unit": "days", "epoch": "0001-01-01"},
    {"time_unit": "ns", "epoch": "2100-01-01"},
    {"wide": True, "files_are": "channels"},
    {"time_format": "%d.%m.%Y %H:%M", "tag_column": ("a",)},
    {"date": "2030-03-17", "time_column": "2"},
    {"value_column": "a", "time_column": "time"},
]


def fuzz_archives(directory, round_count, seed):
    """Return the count of each outcome: `read`, `rejected`, or a traceback with its input.

    `packets read` counts the packet files among those that were read.
    """
    generator, outcomes, cases = random.Random(seed), Counter(), _write_cases(directory)
    for _ in range(round_count):
        archive, path = generator.choice(cases)
        original, options = path.read_bytes(), ReadOptions(**generator.choice(_OPTIONS))
        if is_packet_file := path.suffix == ".ccsds":
            options = replace(options, config=path.with_suffix(".yaml"))
        path.write_bytes(corrupted := _corrupt_file(original, generator))
        try:
            with warnings.catch_warnings(action="error", category=RuntimeWarning):
                _read_and_validate(archive, options)
            outcomes["read"] += 1
            outcomes["packets read"] += is_packet_file
        except InputError:
            outcomes["rejected"] += 1
        except Exception:
            outcomes[f"{path.name} {corrupted[:300]!r} {options}\n{traceback.format_exc(-3)}"] += 1
        path.write_bytes(original)
    return outcomes


def _read_and_validate(path, options):
    if path.stem == "events":
        assert all(event.start <= event.end for event in read_labels(path, options).events)
        return
    archive = open_archive(path, options)
    for source in archive.sources:
        blocks = list(archive.read_blocks(source))
        assert sum(len(to_arrow(source, block)) for block in blocks) == archive.get_sample_count(
            source
        )
        assert all(EARLIEST <= block.time.min() <= block.time.max() <= LATEST for block in blocks)


def _write_cases(directory):
    """Write the seed archives, and return (archive path, file to corrupt) pairs."""
    for name, text in _SEED_TEXTS.items():
        (directory / name).write_text(text)
    frame = pd.read_csv(directory / "long.csv", parse_dates=["time"])
    frame.to_parquet(directory / "t.parquet", compression=None)
    frame.assign(time=frame["time"].dt.tz_localize(None)).to_excel(
        directory / "t.xlsx", index=False
    )
    (directory / "t.csv.gz").write_bytes(gzip.compress(_SEED_TEXTS["long.csv"].encode(), mtime=0))
    with tarfile.open(directory / "t.tgz", "w:gz") as tar:
        tar.add(directory / "wide.csv", "wide.csv")
    with zipfile.ZipFile(directory / "t.zip", "w") as zip_file:
        zip_file.write(directory / "wide.csv", "wide.csv")
    packets = [make_power_packet(1_900_000_000 + count, count=count) for count in range(3)]
    packets.append(make_log_packet(1_900_000_003, [1.5, 2], "ok"))
    (directory / "t.ccsds").write_bytes(b"".join(packets))
    cases = [(path, path) for path in sorted(directory.iterdir())]
    settings = {"database": {"xtce": str(DEMO_DATABASE)}, "subscriptions": [DEMO_SUBSCRIPTION]}
    (directory / "t.yaml").write_text(json.dumps(settings))
    cases += [(directory / name, directory / name) for name in _SEED_TEXTS]
    esa, smap = write_esa_directory(directory / "esa", row_count=8), directory / "smap"
    shutil.rmtree(esa / "telecommands")
    for part in ("train", "test"):
        (smap / part).mkdir(parents=True)
        np.save(smap / part / "A.npy", np.eye(3))
    (smap / "labeled_anomalies.csv").write_text('chan_id,anomaly_sequences\nA,"[[0, 1]]"\n')
    members = {esa: ["channels.csv", "channels/channel_1.zip", "channels/channel_2.zip"]}
    members[smap] = ["test/A.npy", "labeled_anomalies.csv"]
    return cases + [(root, root / name) for root, names in members.items() for name in names]


def _corrupt_file(content, generator):
    """Corrupt a file. A zip is usually repacked, so that its checksums do not hide the change."""
    if not content.startswith(b"PK") or generator.random() < 0.3:
        return _mutate_bytes(content, generator)
    repacked = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(repacked, "w") as new:
        target = generator.choice([name for name in old.namelist() if "theme" not in name])
        for name in old.namelist():
            new.writestr(
                name, _mutate_bytes(old.read(name), generator) if name == target else old.read(name)
            )
    return repacked.getvalue()


def _mutate_bytes(content, generator):
    for _ in range(generator.randint(1, 4)):
        offset, size = generator.randrange(len(content) + 1), generator.randint(1, 12)
        before, after = content[:offset], content[offset:]
        content = before + generator.choice(
            [
                generator.choice(_TOKENS).encode() + after,
                generator.choice(_TOKENS).encode() + after[size:],
                generator.randbytes(1) + after[1:],
                after[size:],
                after[:size] + after,
                after[: len(after) // 2],
            ]
        )
    return content
