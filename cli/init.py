"""`midwatch init`."""

import shlex
from importlib.resources import files
from pathlib import Path

import click

from midwatch.engine.errors import InputError

_SETTINGS_FILE_NAME = "midwatch.yaml"
_SUFFIXES = (".yaml", ".yml", ".json", ".js", ".conf", ".txt", ".service")
# The directory for each packaged file, by name prefix. Others go beside the settings file.
_DIRECTORY_BY_PREFIX = {
    "advisory": "schemas",
    "alertmanager": "alertmanager",
    "asyncapi": "schemas",
    "episode": "schemas",
    "grafana": "grafana",
    "lab": "presets",
    "mosquitto": "mosquitto",
    "openc3": "openc3",
    "openmct": "openmct",
    "paper": "presets",
    "prometheus": "prometheus",
}


def read_packaged_files() -> dict[Path, bytes]:
    contents = {}
    for package, default_directory in (("midwatch.config", ""), ("midwatch.systemd", "systemd")):
        for file in files(package).iterdir():
            if file.is_file() and file.name.endswith(_SUFFIXES):
                matches = (
                    target
                    for prefix, target in _DIRECTORY_BY_PREFIX.items()
                    if file.name.startswith(prefix)
                )
                contents[Path(next(matches, default_directory), file.name)] = file.read_bytes()
    return dict(sorted(contents.items()))


@click.command()
@click.argument("directory", default=".", type=click.Path(file_okay=False, path_type=Path))
@click.option("--force", is_flag=True, help="Replace files that are already there.")
def command(directory: Path, force: bool) -> None:
    """Write a commented settings file and the deployment files into DIRECTORY.

    Files that are already there are kept, so it is safe to run again after an upgrade.
    """
    for name, content in read_packaged_files().items():
        path = directory / name
        try:
            if path.exists() and not force:
                is_unchanged = path.read_bytes() == content
                click.echo(
                    f"kept   {path}{'' if is_unchanged else ' (differs; --force replaces it)'}"
                )
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        click.echo(f"wrote  {path}")
    settings = shlex.quote(str(directory / _SETTINGS_FILE_NAME))
    click.echo(f"\nName your broker and topics in {settings}, then:")
    click.echo(f"  midwatch check --config {settings} --listen")
    click.echo(f"  midwatch run --config {settings}")
