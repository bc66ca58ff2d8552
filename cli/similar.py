"""`midwatch similar`."""

from functools import partial
from pathlib import Path

import click
import msgspec

from midwatch.cli.backtesting import INPUT
from midwatch.cli.client import connection_options, find_daemon, quote_path_segment
from midwatch.cli.options import archive_options, load_archive, load_labels
from midwatch.cli.progress import show_activity
from midwatch.cli.terminal import escape_unprintable, truncate_to_seconds
from midwatch.engine.errors import InputError
from midwatch.engine.similarity.result import (
    DEFAULT_MATCH_COUNT,
    MAX_MATCH_COUNT,
    Interval,
    Query,
    SearchResult,
)
from midwatch.engine.times import parse_time
lazy from midwatch.backtest.archive_corpus import ArchiveCorpus, read_episode_file
lazy from midwatch.backtest.archives import ReadOptions
lazy from midwatch.daemon.settings.schema import load_settings
lazy from midwatch.engine.similarity.search import find_similar


@click.command()
@click.argument("episode", required=False)
@click.option("--source", help="The source of --channel.")
@click.option("--channel", help="Search for an interval of this channel instead of an episode.")
@click.option("--from", "start", metavar="TIME", help="The interval's start, in UTC.")
@click.option("--to", "end", metavar="TIME", help="The interval's end.")
@click.option(
    "--limit",
    type=click.IntRange(1, MAX_MATCH_COUNT),
    default=DEFAULT_MATCH_COUNT,
    show_default=True,
    help="How many matches to list.",
)
@click.option("--fleet/--no-fleet", default=True, help="Also search the other sources (default).")
@click.option("--later", is_flag=True, help="Also search after the interval.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@click.option("--archive", "path", type=INPUT, help="Search this instead of the daemon's history.")
@click.option("--episodes", type=INPUT, help="The archive's episodes, from `midwatch replay`.")
@click.option("--labels", type=INPUT, help="Its known events. [default: its own, if any]")
@connection_options
@partial(archive_options, omitted=("source", "channel"))
def command(
    episode: str | None,
    source: str | None,
    channel: str | None,
    start: str | None,
    end: str | None,
    limit: int,
    fleet: bool,
    later: bool,
    as_json: bool,
    path: Path | None,
    episodes: Path | None,
    labels: Path | None,
    config: Path | None,
    url: str | None,
    token_file: Path | None,
    read_options: ReadOptions,
) -> None:
    """Find when an episode or an interval happened before, and which other channels changed.

    \b
    midwatch similar EPISODE
    midwatch similar --source K7 --channel bus_volts --from '2030-03-17 18:00' --to '2030-03-17 19:00'
    midwatch similar EPISODE --archive telemetry.parquet --episodes episodes.jsonl
    """  # noqa: E501
    if any((source, channel, start, end)) if episode else not all((channel, start, end)):
        raise click.UsageError("give either EPISODE, or --channel, --from and --to")
    if path is None:
        if episodes or labels:
            raise click.UsageError("--episodes and --labels go with --archive")
        client = find_daemon(config, url, token_file)
        options = {"limit": limit, "fleet": str(fleet).lower(), "later": str(later).lower()}
        if episode:
            document = client.get(f"episodes/{quote_path_segment(episode)}/similar", **options)
        else:
            source = source or _get_only_source(
                [s["name"] for s in client.get("status")["sources"]]
            )
            interval = {"source": source, "channel": channel, "from": start, "to": end}
            document = client.get("similar", **interval, **options)
        result = msgspec.convert(document, SearchResult)
    else:
        messages = read_episode_file(episodes) if episodes else []
        if episode and not episodes:
            raise click.UsageError(
                "with --archive, EPISODE needs --episodes from `midwatch replay`"
            )
        selected = [
            message for message in messages if message.episode_id == (episode or "").strip()
        ]
        if episode and not selected:
            raise InputError(f"{episodes} has no episode {episode!r}")
        times = [parse_time(text) for text in (start, end) if text]
        settings, archive = load_settings(config), load_archive(path, read_options)
        query = (
            Query(source or _get_only_source(archive.sources), channel, *times)
            if channel
            else Query.from_episode(selected[0])
        )
        events = load_labels(labels, read_options, archive) if labels else archive.labels
        with show_activity("Searching"):
            corpus = ArchiveCorpus(archive, query, settings, messages, events)
            result = find_similar(corpus, query, archive.sources if fleet else [], limit, later)
    if as_json:
        click.echo(msgspec.json.encode(result))
    else:
        _print_result(result)


def _get_only_source(names: list[str]) -> str:
    if len(names) != 1:
        raise click.UsageError(f"give --source: there are {len(names)} sources")
    return names[0]


def _print_result(result: SearchResult) -> None:
    _print_interval("Query", result.query, is_match=False)
    for rank, match in enumerate(result.matches, 1):
        size = "" if match.size_ratio is None else f", {match.size_ratio:.2f} times the size"
        _print_interval(f"{rank}. Similarity {match.similarity:.2f}{size}", match, is_match=True)
    if not result.matches:
        click.echo("Nothing similar was found.")
    if searched := result.searched:
        first = truncate_to_seconds(min(item.start for item in searched))
        last = truncate_to_seconds(max(item.end for item in searched))
        sources = searched[0].source if len(searched) == 1 else f"{len(searched)} sources"
        click.echo(escape_unprintable(f"Searched {sources}, from {first} to {last}."))
    else:
        click.echo("There is no earlier history of this channel.")
    for note in result.notes:
        click.echo(escape_unprintable(note))


def _print_interval(title: str, interval: Interval, is_match: bool) -> None:
    start, end = map(truncate_to_seconds, (interval.start, interval.end))
    heading = f"{title}: {interval.source} {interval.channel}, {start} to {end}"
    click.secho(escape_unprintable(heading), bold=True)
    lines = [f"Labelled {label}" for label in interval.labels]
    for episode in interval.episodes:
        lines.append(f"Episode {episode.episode_id} ({episode.severity}): {episode.summary}")
        if mark := episode.mark:
            name, why = mark.name and f' "{mark.name}"', mark.why and f": {mark.why}"
            lines.append(f"  Marked {mark.verdict}{name} by {mark.who}{why}")
    for change in interval.changed_channels:
        suffix = "; also changed in the query" if is_match and change.in_query else ""
        lines.append(f"{change.channel} {change.summary}{suffix}")
    click.echo("".join(f"   {escape_unprintable(line)}\n" for line in lines))
