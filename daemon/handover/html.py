"""The report as one HTML file, with no script and no reference to another file."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from midwatch.daemon.handover import plot
from midwatch.daemon.handover.document import Report, escape_control_characters


def render_html(report: Report) -> str:
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_control_characters(str(value)),
    )
    template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(report=report, plot=plot)
