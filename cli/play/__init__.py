"""`midwatch play`."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from midwatch.cli.options import (
    archive_options,
    config_option,
    load_archive,
    print_notes,
)
from midwatch.cli.progress import progress_bar
from midwatch.engine.times import format_duration
lazy from midwatch.backtest.archives import Archive, ReadOptions
lazy from midwatch.cli.play.daemon_monitor import DaemonMonitor
lazy from midwatch.cli.play.packets import PacketEncoder, find_topic
lazy from midwatch.cli.play.publisher import Publisher
lazy from midwatch.cli.play.schedule import iterate_due_samples
lazy from midwatch.cli.play.space_packets import open_packet_player
lazy from midwatch.daemon.settings.schema import Settings, load_settings


@click.command()
@click.argument("path", metavar="ARCHIVE", type=click.Path(path_type=Path))
@config_option
@click.option(
    "--speed",
    type=click.FloatRange(min=0),
    default=1.0,
    show_default=True,
    help="Multiple of real time. 0 is as fast as the broker and the daemon accept messages.",
)
@click.option(
    "--batch",
    type=click.IntRange(min=1),
    default=4000,
    show_default=True,
    help="The maximum packets per message, when several are due. 1 never sends a list.",
)
@click.option("--force", is_flag=True, help="Play a source that the daemon is receiving live.")
@archive_options
def command(
    path: Path,
    config: Path | None,
    speed: float,
    batch: int,
    force: bool,
    read_options: ReadOptions,
) -> None:
    """Publish an archive to the broker as telemetry, with its original timestamps."""
    if not math.isfinite(speed):
        raise click.BadParameter("must be a number", param_hint="--speed")
    settings = load_settings(config)
    archive = load_archive(path, read_options)
    messages = _open_messages(archive, settings, speed, batch)
    monitor = DaemonMonitor(settings)
    if not force:
        monitor.reject_live_sources(archive.sources)
    if speed:
        starts, ends = zip(*map(archive.get_time_range, archive.sources), strict=True)
        duration = format_duration(round((max(ends) - min(starts)) / max(speed, 1e-9)))
        print_notes([f"at --speed {speed:g} this takes about {duration}; --speed 0 does not wait"])
    total_count, sent_count = sum(map(archive.get_sample_count, archive.sources)), 0
    with Publisher(settings.mqtt, monitor) as publisher, progress_bar("Playing") as set_progress:
        for source, topic, payloads, sample_count in messages:
            for payload in payloads:
                publisher.send(source, topic, payload)
            sent_count += sample_count
            set_progress(sent_count / total_count)
        publisher.flush()
    click.echo(f"Published {total_count:,} samples in {publisher.sent_count:,} messages")


def _open_messages(
    archive: Archive, settings: Settings, speed: float, batch_size: int
) -> Iterator[tuple[str, str, Iterable[bytes], int]]:
    """Return the due payloads, with their source, topic and sample count. Raises before any."""
    has_packet_subscription = any(entry.format == "ccsds" for entry in settings.subscriptions)
    if has_packet_subscription and (player := open_packet_player(archive, settings)):
        return (
            (archive.sources[0], player.topic, [payload], sample_count)
            for payload, sample_count in player.iterate_due_payloads(speed, batch_size)
        )
    topics = {source: find_topic(source, settings) for source in archive.sources}
    encoder = PacketEncoder(settings, batch_size)
    return (
        (source, topics[source], encoder.encode_payloads(samples), len(samples))
        for source, samples in iterate_due_samples(archive, speed)
    )
