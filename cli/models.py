"""`midwatch models`."""

import click

from midwatch.cli.client import Client, audit_options, pass_client
from midwatch.cli.terminal import print_table, truncate_to_seconds

_ACTIONS = ["list", "pin", "unpin", "rollback"]


@click.command()
@click.argument("action", type=click.Choice(_ACTIONS), default="list")
@click.argument("source", required=False)
@click.argument("model", required=False)
@audit_options
@pass_client
def command(
    client: Client, action: str, source: str | None, model: str | None, who: str, why: str
) -> None:
    """List, pin and roll back the daemon's models.

    \b
    midwatch models [list SOURCE]
    midwatch models pin SOURCE [MODEL]   Use MODEL, or keep the present one, until unpinned.
    midwatch models rollback SOURCE      Pin the model that was promoted before the present one.
    midwatch models unpin SOURCE         Let retraining replace it again.
    """
    if action != "list" and not source:
        raise click.UsageError(f"{action} needs a SOURCE")
    if model and action != "pin":
        raise click.UsageError(f"{action} takes no MODEL")
    if action != "list":
        model_argument = {"model": model} if model else {}
        client.post_json(f"models/{action}", source=source, who=who, why=why, **model_argument)
    rows = [
        [
            record["source"],
            record["model_id"],
            "pinned" if record["pinned"] else "in use" if record["current"] else None,
            truncate_to_seconds(record["data_start"]),
            truncate_to_seconds(record["data_end"]),
            ",".join(record["detectors"]),
            record["verdict"],
        ]
        for record in client.get("models", source=source)["models"]
    ]
    if rows:
        print_table(["SOURCE", "MODEL", "STATE", "DATA FROM", "TO", "DETECTORS", "VERDICT"], rows)
    else:
        click.echo("No model has been fitted yet.")
