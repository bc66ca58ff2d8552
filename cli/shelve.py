"""`midwatch shelve`."""

from typing import Any

import click

from midwatch.cli.client import Client, audit_options, pass_client, quote_path_segment
from midwatch.cli.terminal import print_table, truncate_to_seconds


@click.command()
@click.argument("episode", required=False)
@click.option("--for", "duration", metavar="DURATION", help="How long, such as 30m, 8h or 2d.")
@click.option("--source", help="Shelve a window on this source instead of one episode.")
@click.option("--channel", "channels", multiple=True, help="A name or pattern; all by default.")
@click.option("--from", "start", metavar="TIME", help="When the window opens, in UTC.")
@click.option("--undo", metavar="ID", help="Remove a shelf, by its own id or its episode's.")
@click.option("--notification", type=int, metavar="N", help="Refuse if it has notified since N.")
@audit_options
@pass_client
def command(
    client: Client,
    episode: str | None,
    duration: str | None,
    source: str | None,
    channels: tuple[str, ...],
    start: str | None,
    undo: str | None,
    notification: int | None,
    who: str,
    why: str,
) -> None:
    """Suppress notifications for an episode or channels for a time. Without options, list shelves.

    What is shelved is still recorded, and every shelf expires.

    \b
    midwatch shelve EPISODE --for 2h --why "known, being worked"
    midwatch shelve --source K7 --channel 'wheel_*' --from '2030-03-17 18:00' --for 1h
    """
    if sum(map(bool, (episode, source, undo))) > 1:
        raise click.UsageError("give only one of EPISODE, --source and --undo")
    if (channels or start) and not source:
        raise click.UsageError("--channel and --from go with --source")
    if notification is not None and not episode:
        raise click.UsageError("--notification goes with EPISODE")
    if bool(duration) != bool(episode or source):
        raise click.UsageError("give EPISODE or --source, and say how long with --for")
    audit_fields = {"who": who, "why": why}
    if undo:
        client.post_json(f"shelves/{quote_path_segment(undo)}/remove", **audit_fields)
        click.echo("Unshelved.")
    elif episode:
        _print_shelves(
            [
                client.post_json(
                    f"episodes/{quote_path_segment(episode)}/shelve",
                    duration=duration,
                    notification=notification,
                    **audit_fields,
                )
            ]
        )
    elif source:
        window = {"source": source, "channels": channels or ["*"], "start": start}
        _print_shelves([client.post_json("shelves", duration=duration, **window, **audit_fields)])
    else:
        sources = client.get("status")["sources"]
        _print_shelves(
            [
                shelf | {"source": status["name"]}
                for status in sources
                for shelf in status["shelves"]
            ]
        )


def _print_shelves(shelves: list[dict[str, Any]]) -> None:
    rows = [
        [
            shelf["shelf_id"],
            shelf["source"],
            shelf["episode_id"] or ",".join(shelf["channels"]),
            truncate_to_seconds(shelf["start"]),
            truncate_to_seconds(shelf["until"]),
            shelf["who"],
            shelf["why"],
        ]
        for shelf in shelves
    ]
    if rows:
        print_table(["SHELF", "SOURCE", "COVERS", "FROM", "UNTIL", "WHO", "WHY"], rows)
    else:
        click.echo("Nothing is shelved.")
