import re
import subprocess
import sys
from pathlib import Path

import pytest

UNITS = Path(__file__).parents[2] / "systemd"


def run_systemd_analyze(*arguments):
    return subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True)


@pytest.fixture(params=["midwatch.service", "midwatch@.service"])
def unit(request, tmp_path):
    """A copy of the unit that starts the `midwatch` under test: `verify` checks ExecStart."""
    text = (UNITS / request.param).read_text()
    copy = tmp_path / request.param.replace("@", "@k7")
    copy.write_text(text.replace("/opt/midwatch/bin", str(Path(sys.executable).parent)))
    return copy


def test_systemd_accepts_the_unit_without_a_warning(unit):
    result = run_systemd_analyze("verify", unit)
    assert result.returncode == 0, result.stderr
    assert "midwatch" not in result.stderr


def test_exposure_is_at_most_two(unit):
    report = run_systemd_analyze("security", "--offline=true", unit).stdout
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", report)[1]) <= 2.0


def test_the_template_differs_only_where_it_names_its_instance():
    single, template = (
        {line for line in (UNITS / name).read_text().splitlines() if not line.startswith("#")}
        for name in ("midwatch.service", "midwatch@.service")
    )
    assert all("%i" in line for line in template - single)
    keys = [{line.split("=")[0] for line in lines} for lines in (single, template)]
    assert keys[0] == keys[1]
