"""`midwatch ack`."""

import click

from midwatch.cli.client import Client, audit_options, pass_client, quote_path_segment
from midwatch.cli.terminal import escape_unprintable


@click.command()
@click.argument("episodes", metavar="EPISODE...", nargs=-1, required=True)
@click.option("--notification", type=int, metavar="N", help="Refuse if it has notified since N.")
@audit_options
@pass_client
def command(
    client: Client, episodes: tuple[str, ...], notification: int | None, who: str, why: str
) -> None:
    """Acknowledge episodes, by the ids that `midwatch status` shows.

    An episode notifies again if it gets worse, or recurs after a return to normal.
    """
    for episode in episodes:
        path = f"episodes/{quote_path_segment(episode)}/acknowledge"
        client.post_json(path, notification=notification, who=who, why=why)
        click.echo(f"Acknowledged {escape_unprintable(episode)}.")
