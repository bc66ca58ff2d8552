import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCE_DIRECTORIES = (
    "backtest",
    "charts",
    "cli",
    "config",
    "daemon",
    "detectors",
    "engine",
    "systemd",
)


def test_the_wheel_holds_every_source_file_and_nothing_at_the_top_level(tmp_path):
    tree = tmp_path / "tree"
    for directory in SOURCE_DIRECTORIES:
        shutil.copytree(
            ROOT / directory, tree / directory, ignore=shutil.ignore_patterns("__pycache__")
        )
    expected = {f"midwatch/{path.relative_to(tree)}" for path in tree.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tree)

    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, tree]
    subprocess.run(build, check=True, capture_output=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
