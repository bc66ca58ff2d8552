"""`midwatch mark`."""

import click

from midwatch.cli.client import Client, audit_options, pass_client, quote_path_segment
from midwatch.cli.terminal import escape_unprintable


@click.command()
@click.argument("episode")
@click.argument("verdict", type=click.Choice(["nominal", "anomaly"], False), required=False)
@click.option("--name", default="", help="What to call the anomaly when it recurs.")
@click.option("--undo", is_flag=True, help="Remove the episode's mark.")
@audit_options
@pass_client
def command(
    client: Client, episode: str, verdict: str | None, name: str, undo: bool, who: str, why: str
) -> None:
    """Teach Midwatch that an episode was nominal, or a known anomaly.

    A nominal pattern stops alarming when it recurs, while a different fault on its channels
    still does. A marked anomaly is recognised by name.
    """
    if undo == bool(verdict):
        raise click.UsageError("give one of nominal, anomaly and --undo")
    path = f"episodes/{quote_path_segment(episode)}"
    if undo:
        client.post_json(f"{path}/unmark", who=who, why=why)
        click.echo(f"Removed the mark on {escape_unprintable(episode)}.")
    else:
        client.post_json(f"{path}/mark", verdict=verdict, name=name, who=who, why=why)
        click.echo(f"Marked {escape_unprintable(episode)} as {verdict}.")
