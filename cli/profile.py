"""`midwatch profile`: a mission's statistics, and the detector that they select."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import click

from midwatch.cli.backtesting import INPUT, OUTPUT, check_outputs, print_note
from midwatch.cli.options import archive_options, config_option, load_archive
from midwatch.cli.progress import show_activity
from midwatch.cli.terminal import escape_unprintable
from midwatch.engine.errors import InputError
lazy from midwatch.backtest.archives import Archive, ReadOptions
lazy from midwatch.backtest.profile import SourceProfile, compare_profiles, profile_source
lazy from midwatch.backtest.profile_plots import save_profile_plots
lazy from midwatch.backtest.profile_text import format_comparison, format_profile
lazy from midwatch.daemon.settings.schema import load_settings
lazy from midwatch.detectors.protocol import DegenerateFitError
lazy from midwatch.engine.settings.schema import EngineSettings

_MAX_PLOTTED_SOURCES = 12
_FORMATS = (".png", ".svg", ".pdf")


@click.command()
@click.argument("path", metavar="ARCHIVE", type=INPUT)
@click.argument("second_path", metavar="[ARCHIVE2]", type=INPUT, required=False)
@click.option(
    "--plots",
    type=OUTPUT,
    default="midwatch-profile.png",
    show_default=True,
    help="Where to draw the plots: a PNG, SVG or PDF file.",
)
@click.option("--no-plots", is_flag=True, help="Only print the figures.")
@click.option("--second-source", metavar="PATTERN", help="For ARCHIVE2, in place of --source.")
@config_option
@archive_options
def command(
    path: Path,
    second_path: Path | None,
    plots: Path,
    no_plots: bool,
    second_source: str | None,
    config: Path | None,
    read_options: ReadOptions,
) -> None:
    """Describe each source of an archive, and say which model suits it and why.

    Given two archives, compare one source of each.
    """
    if second_source and not second_path:
        raise click.UsageError("--second-source needs ARCHIVE2, which may be ARCHIVE again")
    if plots.suffix.lower() not in _FORMATS:
        raise click.UsageError(f"--plots must end in one of {', '.join(_FORMATS)}")
    check_outputs([None if no_plots else plots], [path, second_path, config])

    settings, archive, comparison = load_settings(config), load_archive(path, read_options), None
    if second_path is None:
        profiles = _profile_sources(archive, archive.sources, settings)
    else:
        read_options = (
            replace(read_options, source=(second_source,)) if second_source else read_options
        )
        archives = archive, load_archive(second_path, read_options)
        profiles = [
            _profile_sources(
                compared, [_find_largest_source(compared)], settings, qualify_names=True
            )[0]
            for compared in archives
        ]
        comparison = compare_profiles(*profiles)
        _print_lines(format_comparison(comparison, *profiles))
    if no_plots:
        return

    with show_activity("Plotting"):
        save_profile_plots(plots, profiles, comparison)
    if len(archive.sources) > _MAX_PLOTTED_SOURCES and second_path is None:
        print_note(f"Note: only the first {_MAX_PLOTTED_SOURCES} sources are plotted; use --source")
    print_note(f"Plots are in {plots}")


def _profile_sources(
    archive: Archive, sources: list[str], settings: EngineSettings, qualify_names: bool = False
) -> list[SourceProfile]:
    """Print each source's profile as it is ready, and return those to be plotted."""
    profiles: list[SourceProfile] = []
    for source in sources:
        is_qualified = qualify_names and source != archive.path.stem
        name = escape_unprintable(f"{source} in {archive.path.name}" if is_qualified else source)
        try:
            with show_activity(f"Profiling {name}"):
                source_profile = profile_source(archive, source, settings, name)
        except (DegenerateFitError, InputError) as error:
            print_note(f"Note: {name} cannot be profiled: {error}")
            continue
        _print_lines(format_profile(source_profile))
        profiles = [*profiles, source_profile][:_MAX_PLOTTED_SOURCES]
    if not profiles:
        raise InputError(f"{archive.path} has too little data to profile")
    return profiles


def _find_largest_source(archive: Archive) -> str:
    source = max(archive.sources, key=archive.get_sample_count)
    if len(archive.sources) > 1:
        print_note(
            f"Note: {source} has the most samples of the {len(archive.sources)} sources in "
            f"{archive.path}, and represents it; --source and --second-source select others"
        )
    return source


def _print_lines(lines: Iterable[str]) -> None:
    click.echo("\n".join(lines) + "\n")
