"""Shared by the live daemon's benchmarks: telemetry, a trained state and process statistics."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from midwatch.backtest.simulator import Mission, Simulation
from midwatch.daemon.runtime import logs
from midwatch.daemon.settings.schema import load_settings
from midwatch.daemon.sources.managed_source import ManagedSource
from midwatch.daemon.sources.state_editor import StateEditor, open_state_editor
from midwatch.daemon.store.directory import HISTORY, MODELS, SCORES
from midwatch.detectors.protocol import Floats, Ints
from midwatch.engine.source import SourceState
from midwatch.engine.storage.envelope import pack, unpack
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import DAY, SECOND
from support.harness import wait_until

START = Mission().start // SECOND
MAX_IDLE_PERCENT = 3  # Of a core.


class TelemetryTable(NamedTuple):
    names: Sequence[str]
    unix_seconds: Ints
    values: Floats


def generate_tables(
    channel_count: int, start_offset: int, row_count: int, step: int = 1
) -> Iterator[TelemetryTable]:
    """Yield `row_count` fault-free rows of a mission that starts at `START + start_offset`."""
    mission = Mission(
        channels=channel_count,
        days=row_count * step * SECOND / DAY,
        step=step * SECOND,
        start=(START + start_offset) * SECOND,
        faults_per_month=0,
    )
    simulation = Simulation(mission)
    for time, values in simulation.generate_tables():
        yield TelemetryTable(simulation.names, time // SECOND, values)


def generate_packets(channel_count: int, start_offset: int, row_count: int) -> Iterator[dict]:
    """Yield packets in the default format, which continue a seeded mission at `start_offset`."""
    for names, times, values in generate_tables(channel_count, 0, start_offset + row_count):
        is_due = times >= START + start_offset
        for time, row in zip(times[is_due].tolist(), values[is_due].tolist(), strict=True):
            yield {"time": time, "values": dict(zip(names, row, strict=True))}


def build_messages(channel_count: int, start_offset: int, row_count: int) -> list[tuple[str, str]]:
    return [
        ("telemetry/K0", json.dumps(packet))
        for packet in generate_packets(channel_count, start_offset, row_count)
    ]


def seed_state(config_path: Path, sources: Sequence[str], channel_count: int, seconds: int) -> None:
    """Train the first source on the mission's first `seconds`, and copy it to the others."""
    logs.configure_logging("warning", as_json=False)
    blocks = (
        Samples.from_table(names, time * SECOND, values)
        for names, time, values in generate_tables(channel_count, 0, seconds)
    )
    settings = load_settings(config_path)
    with open_state_editor(settings.state_dir, settings) as editor:
        status = editor.seed_source(sources[0], blocks, ()).status
        assert status.model, status.fit_problem
        for name in sources[1:]:
            copy_source(editor, editor.sources[sources[0]], name)


def copy_source(editor: StateEditor, original: ManagedSource, name: str) -> None:
    """The files are immutable, so they are linked."""
    state = unpack("source snapshot", original.source.to_snapshot(), SourceState)
    state.name = name
    for kind in (HISTORY, SCORES, MODELS):
        directories = (
            editor.store.get_source_directory(kind, key) for key in (original.name, name)
        )
        shutil.copytree(*directories, copy_function=os.link)
    managed = editor.sources.add_source(name)
    managed.restore_snapshot(pack("source snapshot", state), editor.sources.settings)
    prepared = managed.prepare_checkpoint()
    prepared.write_files()
    managed.commit_checkpoint(prepared)
    editor.sources.remove_source(name, withdraw=False)  # From memory only.


def get_process_cpu_seconds(pid: int, *, children: bool = True) -> float:
    process = psutil.Process(pid)
    cpu_times = process.cpu_times()
    if not children:
        return cpu_times.user + cpu_times.system
    return sum(cpu_times[:4]) + sum(
        get_process_cpu_seconds(child.pid) for child in process.children()
    )


def wait_until_idle(pid: int) -> None:
    """Wait for background work to end, such as the imports that follow the daemon's start."""
    process = psutil.Process(pid)
    wait_until(lambda: process.cpu_percent(1) <= MAX_IDLE_PERCENT, "the daemon to be idle")


def get_resident_megabytes(pid: int) -> float:
    return psutil.Process(pid).memory_info().rss / 1e6
