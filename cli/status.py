"""`midwatch status`."""

import json
from typing import Any

import click

from midwatch.cli.client import Client, pass_client
from midwatch.cli.terminal import escape_unprintable, print_table, truncate_to_seconds
from midwatch.engine.times import SECOND, format_duration

_DEFAULT_LIMIT = 100
_MAX_LIMIT = 1_000_000


@click.command()
@click.argument("source", required=False)
@click.option("--all", "show_all", is_flag=True, help=f"List more than {_DEFAULT_LIMIT} channels.")
@click.option("--json", "as_json", is_flag=True, help="Print everything as JSON.")
@click.option("--link", is_flag=True, help="Print a link that signs in to the operator page.")
@pass_client
def command(client: Client, source: str | None, show_all: bool, as_json: bool, link: bool) -> None:
    """Show the daemon's health, its active episodes, and how each channel is watched.

    Channels that are not watched come first. Naming a SOURCE lists all of its channels.
    Exits with 1 if the daemon is unhealthy or cannot be reached.
    """
    if link:
        click.echo(client.get_sign_in_url())
        return
    limit = _MAX_LIMIT if show_all or as_json or source else _DEFAULT_LIMIT
    status = client.get("status", source=source, channels=limit)
    episodes = client.get("episodes", source=source, limit=limit, recent=0)
    if as_json:
        click.echo(json.dumps(status | {"active": episodes["active"]}))
    else:
        _print_daemon(client, status)
        _print_episodes(episodes)
        for source_status in status["sources"]:
            _print_source(source_status)
    if not status["healthy"]:
        raise SystemExit(1)


def _print_daemon(client: Client, status: dict[str, Any]) -> None:
    health = "healthy" if status["healthy"] else click.style("UNHEALTHY", fg="red", bold=True)
    click.echo(f"Midwatch at {client.url} is {health}, {status['behind']:.1f} s behind.")
    for problem in status["problems"]:
        click.echo(f"  ! {escape_unprintable(problem['text'])}")
    if not status["sources"]:
        click.echo("No telemetry has arrived yet.")


def _print_episodes(episodes: dict[str, Any]) -> None:
    active = episodes["active"]
    if not active:
        click.echo("No active episodes.")
        return
    click.echo()
    rows = []
    for episode in active:
        responses = [flag for flag in ("acknowledged", "shelved") if episode[flag]] or [
            "unanswered"
        ]
        rows.append(
            [
                episode["episode_id"],
                episode["severity"],
                str(episode["notification"]),
                ",".join(responses),
                episode["source"],
                episode["summary"],
            ]
        )
    print_table(["EPISODE", "SEVERITY", "NOTIFICATION", "ANSWER", "SOURCE", "SUMMARY"], rows)
    _print_omitted_count(episodes["active_count"] - len(active), "episodes")


def _print_source(source: dict[str, Any]) -> None:
    coverage = ", ".join(f"{count} {name}" for name, count in source["coverage"].items() if count)
    model = f"model {source['model']}" if source["model"] else "no model yet"
    click.secho(f"\n{escape_unprintable(source['name'])}: {coverage.replace('_', ' ')}", bold=True)
    click.echo(
        f"At {truncate_to_seconds(source['time']) or 'no time yet'}; {escape_unprintable(model)}"
        f"{' (pinned)' if source['pinned'] else ''}; "
        f"budget spent in 30 days: {source['episodes_this_month']} of {source['budget']:g}"
    )
    if warming_count := source["coverage"]["warming_up"]:
        seconds = source["warmup_left"]
        left = "unknown" if seconds is None else format_duration(round(seconds * SECOND))
        click.echo(
            f"  Warm-up left: {left}; limits already check "
            f"{source['limit_checked']['warming_up']} of those {warming_count} channels"
        )
    if source["fit_problem"]:
        click.echo(f"  ! The newest fit is not in use: {escape_unprintable(source['fit_problem'])}")
    if source["open_advisories"]:
        click.echo(f"  Open advisories: {source['open_advisories']}; see `midwatch advisories`")
    if source["backlog"]:
        click.echo(f"  ! {source['backlog']:,} samples await a model")
    rows = [
        [
            channel["name"],
            channel["coverage"].replace("_", " "),
            ",".join(channel["watched_by"]),
            _format_value(channel),
            truncate_to_seconds(channel["time"]),
        ]
        for channel in source["channels"]
    ]
    over_cap_rows = [[name, "over the cap", None, None, None] for name in source["over_cap"]]
    if over_cap_rows or rows:
        print_table(["CHANNEL", "COVERAGE", "WATCHED BY", "VALUE", "AT"], over_cap_rows + rows)
    _print_omitted_count(source["channel_count"] - len(rows), "channels")


def _format_value(channel: dict[str, Any]) -> str | None:
    if channel["text"] is not None or channel["value"] is None:
        return channel["text"] and str(channel["text"])
    return f"{channel['value']:.7g} {channel['unit'] or ''}".rstrip()


def _print_omitted_count(count: int, noun: str) -> None:
    if count:
        click.echo(f"... {count:,} {noun} not listed; --all lists them")
