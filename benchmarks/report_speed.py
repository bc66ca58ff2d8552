"""Measures the cost of the HTML report in `evaluate` and in Chromium, for two archive sizes.

The detector is limits with no margin, which raises the most episodes to plot.

python -m benchmarks.report_speed
"""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import Page, sync_playwright

from benchmarks.commands import run_midwatch, simulate_archive
from benchmarks.measure import report_measurement

MISSIONS = {"a month": (30, "5m"), "ten months": (300, "5m")}
DETECTOR_SPEC = "limits:margin=0"
TIMEOUT_MILLISECONDS = 300_000


def create_cpu_clock(page: Page) -> Callable[[], float]:
    """Return a function that reads the CPU seconds of the page's main thread since now."""
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def read_cpu_seconds() -> float:
        metrics = session.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    return read_cpu_seconds


def time_in_browser(path: Path) -> None:
    """Report the CPU time of the page's main thread."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu"]
        )
        page = browser.new_page()
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        read_cpu_seconds = create_cpu_clock(page)

        def load() -> None:
            page.goto(path.as_uri())
            page.wait_for_selector("#case-plots svg")

        def select_episode() -> None:
            page.locator("#cases button").last.dispatch_event("click")
            page.wait_for_selector("#cases button:last-child[aria-current]")

        actions = {
            "from opening to the first plots": load,
            "to another case's plots": select_episode,
            "to zoom": lambda: page.locator("#zoom-out").dispatch_event("click"),
            "to print": page.pdf,
        }
        start_seconds = 0.0
        for name, action in actions.items():
            action()
            end_seconds = read_cpu_seconds()
            report_measurement(f"  {name}", end_seconds - start_seconds, "CPU s")
            start_seconds = end_seconds


def main() -> None:
    for mission_name, (days, step) in MISSIONS.items():
        with TemporaryDirectory() as name:
            directory = Path(name)
            archive = simulate_archive(directory, "--days", days, "--step", step)
            arguments = (
                "evaluate",
                *archive,
                "--detector",
                DETECTOR_SPEC,
                "--threshold-replays",
                0,
                "--json",
                directory / "out.json",
            )
            json_only = run_midwatch(*arguments)
            with_report = run_midwatch(*arguments, "--report", directory / "out.html")
            summary = json.loads((directory / "out.json").read_text())
            samples, episodes = summary["sources"][0]["samples"], summary["rows"][0]["episodes"]
            report_measurement(
                f"{mission_name}: {samples:,} samples, {len(episodes):,} episodes",
                json_only.cpu_seconds,
                "CPU s",
            )
            report_measurement("  with the report", with_report.cpu_seconds, "CPU s")
            report_measurement("  size", (directory / "out.html").stat().st_size / 1e6, "MB")
            time_in_browser(directory / "out.html")


if __name__ == "__main__":
    main()
