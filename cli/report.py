"""`midwatch report`."""

from pathlib import Path

import click
import msgspec

from midwatch.cli.backtesting import OUTPUT, check_outputs
from midwatch.cli.client import Client, pass_client
from midwatch.daemon.handover.document import Report
from midwatch.daemon.handover.html import render_html
from midwatch.daemon.handover.markdown import render_markdown

_RENDERERS = {".html": render_html, ".htm": render_html, ".md": render_markdown}


@click.command()
@click.option("--last", metavar="DURATION", help="The interval's length. [default: 12h]")
@click.option("--from", "start", metavar="TIME", help="Its start in UTC, instead of --last.")
@click.option("--to", "end", metavar="TIME", help="Its end. [default: now]")
@click.option("--source", "sources", multiple=True, help="Only this source. May be repeated.")
@click.option(
    "--output",
    "-o",
    "outputs",
    type=OUTPUT,
    multiple=True,
    help="A .html or .md file. May be repeated. [default: Markdown on standard output]",
)
@pass_client
def command(
    client: Client,
    last: str | None,
    start: str | None,
    end: str | None,
    sources: tuple[str, ...],
    outputs: tuple[Path, ...],
) -> None:
    """Write the handover for a shift, a day or any interval.

    \b
    midwatch report --last 8h -o handover.html -o handover.md
    midwatch report --from 2030-03-17 --to 2030-03-18 --source K7
    """
    for path in outputs:
        if path.suffix.lower() not in _RENDERERS:
            raise click.BadParameter(f"{path} must end in .html or .md", param_hint="--output")
    check_outputs(outputs, [])
    interval = {"from": start, "to": end, "last": last}
    report = msgspec.convert(
        client.get("report", format="json", source=sources, **interval), Report
    )
    for path in outputs:
        path.write_text(_RENDERERS[path.suffix.lower()](report), encoding="utf-8")
        click.echo(f"Wrote {path}")
    if not outputs:
        click.echo(render_markdown(report).encode(), nl=False)
