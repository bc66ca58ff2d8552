"""`make bench`: runs the named benchmarks, or all of them, each in its own process."""

import os
import platform
import subprocess
import sys

BENCHMARKS = (
    "live_intake",
    "live_fleet",
    "live_interference",
    "live_retraining",
    "novelty_speed",
    "autoencoder",
    "cluster_lof",
    "retraining",
    "lab_detectors",
    "threshold_reuse",
    "evaluation_reuse",
    "replay_year",
    "replay_against_release",
    "recoveries",
    "payload_formats",
    "mission_database",
    "archive_readers",
    "archive_memory",
    "report_speed",
    "similar_search",
    "commands",
    "consoles",
    "episode_storm",
    "alarm_cost",
    "advisories",
)


def main(names):
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    failed = []
    for name in names:
        print(f"\n== {name}", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode:
            failed.append(name)
    return f"Failed benchmarks: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or BENCHMARKS))
