"""The fastest row of the documented comparison, from the published files to the metrics."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from midwatch.cli.main import main

PRESET = Path(__file__).resolve().parents[2] / "config" / "lab.yaml"


@pytest.mark.slow
def test_widened_limits_catch_on_smap_and_msl_what_the_lab_reports(public_data, tmp_path):
    archive, output_path = public_data / "smap_msl" / "published.tar.xz", tmp_path / "figures.json"
    arguments = [
        "evaluate",
        archive,
        "--split",
        "published",
        "--config",
        PRESET,
        "--json",
        output_path,
    ]
    arguments += ["--detector", "limits:margin=0.25", "--jobs", 1]
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    (row,) = json.loads(output_path.read_text())["rows"]
    assert [row["figures"][key] for key in ("events", "caught", "false")] == [104, 43, 14]
