"""`midwatch state`."""

from contextlib import AbstractContextManager
from pathlib import Path

import click

from midwatch.cli.options import config_option
from midwatch.cli.progress import print_progress_lines
lazy from midwatch.daemon.runtime import logs
lazy from midwatch.daemon.settings.schema import load_settings
lazy from midwatch.daemon.sources.state_editor import StateEditor, open_state_editor
lazy from midwatch.daemon.store.backup import copy_state, restore_state

_EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


@click.group("state")
@click.pass_context
def command(context: click.Context) -> None:
    """Back up the daemon's state, or move a source to another instance.

    All but `backup` need the daemon to be stopped.
    """
    context.with_resource(print_progress_lines(lambda: "Still working on the state"))


@command.command("backup")
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@config_option
def back_up_state(directory: Path, config: Path | None) -> None:
    """Copy the state to a new DIRECTORY. The daemon may be running."""
    state_directory = load_settings(config).state_dir
    copy_state(state_directory, directory)
    click.echo(f"Copied {state_directory} to {directory}.")


@command.command("restore")
@click.argument("directory", type=_EXISTING_DIRECTORY)
@click.option("--replace", is_flag=True, help="Move the existing state into a subdirectory.")
@config_option
def restore_backup(directory: Path, replace: bool, config: Path | None) -> None:
    """Copy the backup in DIRECTORY into state_dir."""
    state_directory = load_settings(config).state_dir
    replaced_directory = restore_state(directory, state_directory, replace)
    click.echo(f"Copied {directory} to {state_directory}.")
    if replaced_directory:
        click.echo(f"The previous state is in {replaced_directory}.")


@command.command("import")
@click.argument("directory", type=_EXISTING_DIRECTORY)
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--replace", is_flag=True, help="Discard what the state holds of these sources.")
@config_option
def import_sources(
    directory: Path, sources: tuple[str, ...], replace: bool, config: Path | None
) -> None:
    """Import sources from another instance's state or backup."""
    with _open_editor(config) as editor:
        for name in sources:
            editor.import_source(name, directory, replace)
            click.echo(f"Imported {name!r}.")


@command.command("forget")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--moved", is_flag=True, help="Another instance has them: leave their episodes open.")
@config_option
def forget_sources(sources: tuple[str, ...], moved: bool, config: Path | None) -> None:
    """Delete sources, with their history and models."""
    with _open_editor(config) as editor:
        for name in sources:
            editor.forget_source(name, withdraw=not moved)
            click.echo(f"Forgot {name!r}.")


def _open_editor(config: Path | None) -> AbstractContextManager[StateEditor]:
    logs.configure_logging("warning", as_json=False)
    settings = load_settings(config)
    return open_state_editor(settings.state_dir, settings if config else None)
