"""The chart component of the operator page and the evaluation report.

`chart.js` draws with plotly.js, which is read from the installed `plotly` package.
"""

from pathlib import Path

lazy from plotly.offline import get_plotlyjs

COMPONENT_DIRECTORY = Path(__file__).parent  # Of chart.js and chart.css.
# A Content-Security-Policy source for the empty <style> element that plotly.js fills by script.
LIBRARY_STYLE_SOURCE = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"


def read_component_file(name: str) -> str:
    return (COMPONENT_DIRECTORY / name).read_text("utf-8")


def read_library_script() -> str:
    """Return plotly.js, a classic script that defines the global `Plotly`."""
    script: str = get_plotlyjs()
    return script
