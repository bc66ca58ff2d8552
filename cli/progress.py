"""Progress on standard error, so that no long command looks hung."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
lazy from rich import progress
lazy from rich.console import Console

from midwatch.cli.terminal import escape_unprintable

# A short command prints no progress lines. Their interval then doubles, so that a log stays short.
FIRST_PROGRESS_LINE_SECONDS, _MAX_PROGRESS_INTERVAL_SECONDS = 3.0, 15.0
COMPILATION_NOTE = (
    "Note: compiling for this machine, once after each installation or upgrade. "
    "This takes about a minute of CPU time."
)


class CompilationNotice:
    """An observer that prints `COMPILATION_NOTE` when the first compilation starts."""

    def __init__(self) -> None:
        self._is_printed = False

    def __call__(self) -> None:
        if not self._is_printed:
            self._is_printed = True
            # Through `sys.stderr`, which a progress bar redirects to the lines above itself.
            print(COMPILATION_NOTE, file=sys.stderr, flush=True)


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[float], None]]:
    """Yield a function to call with the completed fraction."""
    with _show_progress(description, 1.0) as (display, task_id):
        yield lambda fraction: display.update(task_id, completed=fraction)


@contextmanager
def show_activity(description: str) -> Iterator[Callable[[str], None]]:
    """For work of unknown length. Yield a function that replaces the `description`."""
    with _show_progress(description, None) as (display, task_id):
        yield lambda text: display.update(task_id, description=text)


@contextmanager
def _show_progress(
    description: str, total: float | None
) -> Iterator[tuple[progress.Progress, progress.TaskID]]:
    """Show a bar on a terminal, and otherwise a line at intervals."""
    console = Console(stderr=True)
    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    display.add_task(description, total=total)
    [task] = display.tasks

    def describe_task() -> str:
        return task.description + (f": {task.percentage:.0f}%" if total else "")

    with display if console.is_terminal else print_progress_lines(describe_task):
        yield display, task.id


@contextmanager
def print_progress_lines(describe_work: Callable[[], str]) -> Iterator[None]:
    """Print from a thread, since a fit or a compilation reports nothing while it runs.

    Commands that are usually instant use this on a terminal too, as it does not import Rich.
    """
    start_time, finished = time.monotonic(), threading.Event()

    def print_until_finished() -> None:
        interval = FIRST_PROGRESS_LINE_SECONDS
        while not finished.wait(interval):
            text = f"{describe_work()} after {time.monotonic() - start_time:.0f} s"
            click.echo(escape_unprintable(text), err=True)
            interval = min(2 * interval, _MAX_PROGRESS_INTERVAL_SECONDS)

    thread = threading.Thread(target=print_until_finished, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
