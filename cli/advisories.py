"""`midwatch advisories`."""

import json

import click

from midwatch.cli.client import Client, audit_options, pass_client, quote_path_segment
from midwatch.cli.terminal import escape_unprintable, print_table


@click.command()
@click.argument("source", required=False)
@click.option("--ack", "acknowledged_ids", multiple=True, metavar="ID", help="Acknowledge one.")
@click.option(
    "--accept",
    "accepted_ids",
    multiple=True,
    metavar="ID",
    help="Close one, and make the present state of its channels their baseline.",
)
@click.option("--recent", type=click.IntRange(0), default=0, metavar="N", help="Add N closed ones.")
@click.option("--json", "as_json", is_flag=True, help="Print every field as JSON.")
@audit_options
@pass_client
def command(
    client: Client,
    source: str | None,
    acknowledged_ids: tuple[str, ...],
    accepted_ids: tuple[str, ...],
    recent: int,
    as_json: bool,
    who: str,
    why: str,
) -> None:
    """List the open advisories, which report slow changes, or answer some.

    An acknowledged advisory notifies again if it gets materially worse.
    """
    for action, result, advisory_ids in (
        ("acknowledge", "Acknowledged", acknowledged_ids),
        ("accept", "Accepted", accepted_ids),
    ):
        for advisory_id in advisory_ids:
            path = f"advisories/{quote_path_segment(advisory_id)}/{action}"
            client.post_json(path, who=who, why=why)
            click.echo(f"{result} {escape_unprintable(advisory_id)}.")
    if acknowledged_ids or accepted_ids:
        return
    listing = client.get("advisories", source=source, recent=recent)
    rows = [
        [
            advisory["advisory_id"],
            advisory["detected_at"][:10],
            advisory["close_reason"]
            or ("acknowledged" if advisory["acknowledged"] else "unanswered"),
            advisory["source"],
            advisory["summary"],
        ]
        for advisory in listing["open"] + listing["recent"]
    ]
    if as_json:
        click.echo(json.dumps(listing))
    elif rows:
        print_table(["ADVISORY", "DETECTED", "STATE", "SOURCE", "SUMMARY"], rows)
    else:
        click.echo("No open advisories.")
