"""`midwatch run`."""

import os
import sys
from pathlib import Path

import click

from midwatch.cli.options import config_option
lazy from midwatch.daemon.run import run
lazy from midwatch.daemon.runtime import logs


@click.command("run")
@config_option
@click.option(
    "--log-level",
    type=click.Choice(["info", "warning", "error"], case_sensitive=False),
    default="info",
    show_default=True,
)
@click.option(
    "--log-format",
    type=click.Choice(["json", "text"], case_sensitive=False),
    help="[default: text on a terminal, json otherwise]",
)
def command(config: Path | None, log_level: str, log_format: str | None) -> None:
    """Run the daemon until SIGTERM or Ctrl-C. SIGHUP reloads the settings."""
    # Blocks are too small to gain from thread pools. The libraries read these at import.
    for library in ("OMP", "OPENBLAS", "MKL", "NUMBA"):
        os.environ.setdefault(f"{library}_NUM_THREADS", "1")
    logs.configure_logging(
        log_level, log_format == "json" if log_format else not sys.stderr.isatty()
    )
    run(config)
