"""The `midwatch` command. Each subcommand is a module, loaded only when it is called."""

import atexit
import gc
import os
import sys
from importlib import import_module
from typing import Any, cast, override

import click

from midwatch.cli.progress import CompilationNotice
from midwatch.detectors.common.compilation import observe_compilation
from midwatch.engine.errors import InputError

COMMANDS = {
    "demo": "Watch Midwatch learn a simulated spacecraft and catch a fault.",
    "init": "Write a commented settings file and the deployment files.",
    "check": "Validate settings, or show how live messages decode.",
    "seed": "Load an archive into the daemon's state, so that it starts trained.",
    "run": "Run the daemon.",
    "status": "Show what is being watched, and what is not.",
    "ack": "Acknowledge an episode.",
    "advisories": "List, acknowledge and accept reports of slow changes.",
    "shelve": "Suppress notifications for an episode or channels for a time.",
    "mark": "Teach Midwatch that an episode was nominal, or a known anomaly.",
    "similar": "Find when an episode happened before, and what else changed.",
    "report": "Write the handover for a shift, as HTML or Markdown.",
    "models": "List, pin and roll back models.",
    "state": "Back up the daemon's state, or move a source to another instance.",
    "replay": "Run an archive through the engine and write its episodes.",
    "evaluate": "Compare detectors on an archive.",
    "tune": "Search for the settings that score best against labels.",
    "profile": "Describe a mission's statistics, or compare two missions.",
    "convert": "Rewrite any readable archive as one long Parquet table.",
    "play": "Publish an archive to the broker as telemetry.",
    "simulate": "Write an archive from the spacecraft simulator.",
}


class LazyGroup(click.Group):
    @override
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Skip pydantic's plugin search and most garbage collection: a third of `check`'s time."""
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
        if sys.argv[1:2] in (["check"], ["status"], ["replay"]):
            gc.set_threshold(200_000)
            atexit.register(gc.freeze)
        return super().__call__(*arguments, **options)

    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    @override
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return cast(click.Command, import_module(f"midwatch.cli.{cmd_name}").command)

    @override
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    @override
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Click exits without a message when the reader closes the pipe.
        except (InputError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="midwatch")
@click.pass_context
def main(context: click.Context) -> None:
    """Midwatch keeps watch over spacecraft telemetry."""
    if context.invoked_subcommand != "run":  # The daemon logs it, and shows it in its status.
        context.with_resource(observe_compilation(CompilationNotice()))
