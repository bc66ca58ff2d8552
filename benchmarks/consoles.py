"""The interactive commands, the API and the operator page, each on a small and a large input.

python -m benchmarks.consoles [fleet] [history]
"""

import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import psutil
from playwright.sync_api import Page, sync_playwright

from benchmarks.measure import report_measurement, time_call
from benchmarks.report_speed import create_cpu_clock
from midwatch.daemon.runtime.status import AuditDetails, AuditRecord
from midwatch.daemon.store.directory import HISTORY
from midwatch.daemon.store.event_log import add_episode_details
from midwatch.daemon.store.store import Store
from midwatch.engine.message import EpisodeMessage
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import DAY, HOUR, SECOND, format_time
from support.harness import DaemonHarness, run_midwatch, wait_until
from support.synthetic_telemetry import LIMITED_CHANNELS, SyntheticTelemetry

ROW_COUNT = 120
REPEATS = 10
# Source count, channels per source, and episodes per source.
FLEETS = [(1, 10, 1), (2, 500, 500), (20, 500, 500)]
# Channels in a week of history at 30 s, and closed episodes in a year's event log.
HISTORIES = [(50, 3_000), (500, 30_000)]
HISTORY_DAYS, HISTORY_STEP = 7, 30 * SECOND
SELECT_ALL_SCRIPT = """() => {
  const start = performance.now();
  document.getElementById("check:all").click();
  document.body.getBoundingClientRect();
  return performance.now() - start;
}"""


def populate_daemon(
    harness: DaemonHarness, source_count: int, channel_count: int, episode_count: int
) -> None:
    generator = np.random.default_rng(0)
    names = [f"volts_{index}" for index in range(channel_count)]
    for source in range(source_count):
        table = generator.normal(28, 0.1, (ROW_COUNT, channel_count)).round(2)
        table[-1, :episode_count] = 0
        packets = (
            {"time": 1_600_000_000 + 10 * row_index, "values": dict(zip(names, row, strict=True))}
            for row_index, row in enumerate(table.tolist())
        )
        harness.peer.publish_all((f"telemetry/K{source}", packet) for packet in packets)
    harness.wait_for_episodes(source_count * episode_count)


def measure_request_milliseconds(
    harness: DaemonHarness, paths: list[str], repeats: int = REPEATS
) -> float:
    daemon = psutil.Process(harness.daemon.process.pid)
    before = sum(daemon.cpu_times()[:2])
    for path in paths * repeats:
        assert harness.daemon.get(f"/api/{path}")[0] == 200
    return (sum(daemon.cpu_times()[:2]) - before) * 1e3 / repeats


def time_command(label: str, *arguments: object) -> None:
    timing = time_call(lambda: run_midwatch(*arguments).check_returncode(), 3)
    report_measurement(label, timing.wall_seconds, "s", at_most=0.3)
    report_measurement("  of which the command's own CPU time", timing.cpu_seconds, "s")


def measure_console(page: Page, harness: DaemonHarness, size: str) -> None:
    def load_page(route: str, selector: str) -> float:
        page.goto("about:blank")
        read_cpu_seconds = create_cpu_clock(page)
        page.goto(f"{harness.daemon.url}/#{route}")
        page.wait_for_function("selector => document.querySelector(selector)", arg=selector)
        return read_cpu_seconds()

    time_command(f"status, {size}", "status", "--config", harness.daemon.config_path)
    for label, route, selector in [
        ("episodes listed", "", "a.episode"),
        ("first chart drawn", "", "#chart .js-line"),
        ("one source's channels", "view=sources&source=K0", "#source tbody"),
    ]:
        report_measurement(f"page load, {label}", load_page(route, selector), "main thread CPU s")
    load_page("group=none", "a.episode")
    milliseconds = page.evaluate(SELECT_ALL_SCRIPT)
    report_measurement("selecting every episode, to the updated list", milliseconds, "ms")
    page.goto("about:blank")
    version = harness.daemon.call_api("active?rows=false")["version"]
    episode = f"episodes/{harness.get_episodes()[0]['episode_id']}"
    for label, paths in {
        "a page's poll, each second": [
            "status?lists=false",
            f"active?rows=false&version={version}",
        ],
        "an episode and its chart, every 5 s": [episode, f"{episode}/chart"],
        "status": ["status?channels=100", "episodes?limit=100&recent=0"],
    }.items():
        report_measurement(
            f"daemon CPU for {label}", measure_request_milliseconds(harness, paths), "ms"
        )


def write_history(store: Store, channel_count: int, end: int) -> None:
    history = store.open_history(HISTORY, "K7", 0)
    names = [f"volts_{index}" for index in range(channel_count)]
    generator = np.random.default_rng(0)
    for day in range(HISTORY_DAYS):
        times = end - (HISTORY_DAYS - day) * DAY + np.arange(0, DAY, HISTORY_STEP)
        table = generator.normal(28, 0.1, (len(times), channel_count)).round(2)
        table[1000:1060, :3] += 2
        history.append(Samples.from_table(names, times, table))
        history.stage_flush(day + 1)
        history.commit_flush()


def write_event_log(store: Store, episode_count: int, end: int) -> None:
    """Each episode has three messages and an acknowledgement."""
    [message, *_] = SyntheticTelemetry(130).replay_messages({"channels": LIMITED_CHANNELS})
    template = msgspec.convert(message, EpisodeMessage)
    for index in range(episode_count):
        start = (
            end
            - DAY // 24
            - (episode_count - index) * (365 * DAY // SECOND // episode_count) * SECOND
        )
        for state in ("opened", "updated", "closed"):
            episode = msgspec.structs.replace(
                template,
                episode_id=f"{index:016x}",
                message_id=f"{index:016x}-{state}",
                state=state,
                close_reason="recovered" if state == "closed" else None,
                start=format_time(start),
                detected_at=format_time(start),
                end=format_time(start + HOUR // 2),
                channel=f"volts_{index % 50}",
                channels=[f"volts_{index % 50}"],
            )
            store.event_log.add_message(episode)
        details = add_episode_details(AuditDetails(), episode)
        store.event_log.add_audit_record(
            AuditRecord(
                at=start, source="K7", action="acknowledge", who="ops", why="", details=details
            )
        )
    store.database.commit()


@contextmanager
def serve_history(channel_count: int, episode_count: int, end: int) -> Iterator[DaemonHarness]:
    with tempfile.TemporaryDirectory() as directory:
        harness = DaemonHarness(Path(directory), detector="novelty")
        with Store(harness.daemon.state_directory) as store:
            write_history(store, channel_count, end)
            write_event_log(store, episode_count, end)
        with harness:
            values = {f"volts_{index}": 28 for index in range(channel_count)}
            harness.send("K7", end // SECOND, **values)
            wait_until(lambda: harness.daemon.call_api("status")["sources"])
            yield harness


def measure_histories() -> None:
    end = time.time_ns() // HOUR * HOUR
    pulse_start = end - DAY + 1000 * HISTORY_STEP
    pulse = f"from={format_time(pulse_start)}&to={format_time(pulse_start + HOUR // 2)}"
    channel = "source=K7&channel=volts_0"
    requests = {
        "the ten latest closed episodes": "episodes?limit=0&recent=10",
        "a search of the episodes by text": "episodes?limit=0&recent=100&text=volts_7",
        "a search of the episodes by time": f"episodes?limit=0&from={format_time(end - DAY)}",
        "the latest actions": "audit?limit=100",
        "one episode with its actions": f"episodes/{1:016x}",
        "every episode as CSV": "episodes.csv",
        "every action as CSV": "audit.csv",
        "a channel's last day": f"telemetry?{channel}&from={format_time(end - DAY)}",
        "a channel's week": f"telemetry?{channel}",
        "a similar-event search": f"similar?{channel}&{pulse}",
        "a shift report": "report",
        "a report on the year": "report?last=366d",
    }
    for channel_count, episode_count in HISTORIES:
        print(f"{channel_count} channels, {episode_count:,} episodes: the daemon's CPU time")
        with serve_history(channel_count, episode_count, end) as harness:
            for label, path in requests.items():
                for suffix in ("", ", again"):
                    milliseconds = measure_request_milliseconds(harness, [path], 1)
                    report_measurement(f"  {label}{suffix}", milliseconds, "ms")


def measure_fleets() -> None:
    time_command("--help", "--help")
    time_command("check", "check", "--config", Path(__file__).parents[1] / "config/midwatch.yaml")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for source_count, channel_count, episode_count in FLEETS:
            with (
                tempfile.TemporaryDirectory() as directory,
                DaemonHarness(Path(directory), channels={"*": {"limits": {"low": 24}}}) as harness,
            ):
                populate_daemon(harness, source_count, channel_count, episode_count)
                size = f"{source_count * channel_count:,} channels, "
                size += f"{source_count * episode_count:,} episodes"
                measure_console(browser.new_page(), harness, size)


if __name__ == "__main__":
    sections = {"fleet": measure_fleets, "history": measure_histories}
    for name in sys.argv[1:] or sections:
        sections[name]()
