"""Preloaded by the fork server of `benchmarks.live_kills`. Each child process runs the daemon."""

import os
from pathlib import Path

from midwatch.daemon.run import run
from midwatch.daemon.runtime import logs
from midwatch.daemon.runtime.warm_up import load_arrow, run_kernels
from support.synthetic_telemetry import FAST_TRAINING_SETTINGS, SyntheticTelemetry

run_kernels()
load_arrow()
SyntheticTelemetry(400).replay_messages(FAST_TRAINING_SETTINGS)


def run_daemon(config_path: Path, log_path: Path) -> None:
    os.dup2(os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    logs.configure_logging("warning", as_json=True)
    run(config_path)
