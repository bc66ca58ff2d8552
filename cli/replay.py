"""`midwatch replay`: runs the engine on an archive."""

from collections import Counter
from pathlib import Path

import click
lazy import msgspec

from midwatch.cli.backtesting import INPUT, OUTPUT, check_outputs, pool_options, print_note
from midwatch.cli.options import archive_options, config_option, load_archive
from midwatch.cli.progress import progress_bar
lazy from midwatch.backtest.archives import ReadOptions
lazy from midwatch.backtest.pool import WorkerPool
lazy from midwatch.backtest.replay import ReplayJob, ReplayResult, collect_advisories, replay_source
lazy from midwatch.backtest.variants import apply_detector_spec
lazy from midwatch.daemon.settings.schema import load_settings
lazy from midwatch.detectors.common.threads import use_threads
lazy from midwatch.engine.models.auto_detector import has_fitted_models

_MAX_LISTED_PROBLEMS = 5
# Without fits, fewer samples take less time to replay than worker processes take to start.
_MIN_PARALLEL_SAMPLES = 5_000_000


@click.command()
@click.argument("path", metavar="ARCHIVE", type=INPUT)
@click.option("--episodes", type=OUTPUT, help="The file to write. [default: standard output]")
@click.option("--advisories", type=OUTPUT, help="Also write a JSON line for each advisory here.")
@config_option
@click.option("--detector", metavar="NAME[:KEY=VALUE,...]", help="In place of the settings' own.")
@pool_options
@archive_options
def command(
    path: Path,
    episodes: Path | None,
    advisories: Path | None,
    config: Path | None,
    detector: str | None,
    jobs: int | None,
    cluster: str | None,
    read_options: ReadOptions,
) -> None:
    """Run an archive through the engine, and write a JSON line for each episode as it ended."""
    episodes = None if episodes == Path("-") else episodes
    check_outputs([episodes, advisories], [path, config])
    settings = load_settings(config)
    if detector is not None:
        settings = apply_detector_spec(settings, detector)
    pool = WorkerPool(jobs, cluster)
    with use_threads(pool.core_count):
        archive = load_archive(path, read_options)
    replay_jobs = [ReplayJob(archive, source, settings) for source in archive.sources]
    sample_counts = list(map(archive.get_sample_count, archive.sources))
    if not jobs and sum(sample_counts) < _MIN_PARALLEL_SAMPLES and not has_fitted_models(settings):
        pool = WorkerPool(1, cluster)
    with pool, progress_bar("Replaying") as pool.on_progress:
        results = pool.map_jobs(replay_source, replay_jobs, sample_counts)
    with click.open_file(episodes or "-", "wb") as file:
        for result in results:
            file.write(msgspec.json.Encoder().encode_lines(result.episodes))
    messages = collect_advisories(results)
    if advisories:
        with click.open_file(advisories, "wb") as file:
            file.write(msgspec.json.Encoder().encode_lines(messages))
    _print_totals(results, len(messages))


def _print_totals(results: list[ReplayResult], advisory_count: int) -> None:
    totals = {
        "sources": len(results),
        "samples": sum(result.accepted_count for result in results),
        "model swaps": sum(result.swap_count for result in results),
        "episodes": sum(len(result.episodes) for result in results),
    }
    if advisory_count:
        totals["advisories"] = advisory_count
    print_note("Replayed. " + ", ".join(f"{name}: {count:,}" for name, count in totals.items()))
    if outcomes := sum((result.outcomes for result in results), Counter[str]()):
        counts = (f"{name}: {count:,}" for name, count in sorted(outcomes.items()))
        print_note(
            f"Note: samples that were not scored as ordinary live samples: {', '.join(counts)}"
        )
    gaps = [f"{result.source}: {gap}" for result in results for gap in result.monitoring_gaps]
    for gap in gaps[:_MAX_LISTED_PROBLEMS]:
        print_note(f"Note: {gap}")
    if len(gaps) > _MAX_LISTED_PROBLEMS:
        print_note(f"Note: {len(gaps) - _MAX_LISTED_PROBLEMS:,} more monitoring gaps")
    problems = [
        f"{result.source}: {problem}" for result in results for problem in result.fit_problems
    ]
    for problem in problems[:_MAX_LISTED_PROBLEMS]:
        print_note(f"Note: a fit was not activated on {problem}")
    if len(problems) > _MAX_LISTED_PROBLEMS:
        print_note(f"Note: {len(problems) - _MAX_LISTED_PROBLEMS:,} more fits were not activated")
