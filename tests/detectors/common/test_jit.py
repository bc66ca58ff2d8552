"""The cache of compiled code, in an installation that holds only the modules that a test writes."""

import os
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import numba
import pytest

from midwatch.detectors.common import jit_cache
from midwatch.detectors.common.compilation import observe_compilation

HEADER = "from midwatch.detectors.common.jit import compile_kernel\n"
CALLER = f"""{HEADER}from midwatch.callee import get_number
@compile_kernel(cache=True)
def call_callee():
    return get_number()
"""
CALLEE = f"""{HEADER}from midwatch.constants import NUMBER
@compile_kernel(cache=True)
def get_number():
    return NUMBER
"""


def clear_memoized_results():
    for function in vars(jit_cache).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()


@pytest.fixture
def package_directory(tmp_path, monkeypatch):
    directory = tmp_path / "midwatch"
    (directory / "detectors/common").mkdir(parents=True)
    (directory / "detectors/common/jit.py").touch()
    monkeypatch.setattr(jit_cache, "PACKAGE_DIRECTORY", directory)
    monkeypatch.setenv("NUMBA_CACHE_DIR", "")
    monkeypatch.delenv("NUMBA_CACHE_LOCATOR_CLASSES", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    numba.config.reload_config()
    clear_memoized_results()
    yield directory
    monkeypatch.undo()
    numba.config.reload_config()
    clear_memoized_results()


@pytest.fixture
def install_and_run(package_directory, monkeypatch):
    """A function that returns a new installation's result, and whether it compiled."""

    def run_kernel(number):
        clear_memoized_results()
        sources = {"constants": f"NUMBER = {number}", "callee": CALLEE, "caller": CALLER}
        for name, source in sources.items():
            (path := package_directory / f"{name}.py").write_text(source)
            module = module_from_spec(spec_from_file_location(f"midwatch.{name}", path))
            monkeypatch.setitem(sys.modules, module.__name__, module)
            exec(compile(source, path, "exec"), vars(module))
        compilations = []
        with observe_compilation(lambda: compilations.append(True)):
            return module.call_callee(), bool(compilations)

    return run_kernel


def test_a_change_in_an_indirect_import_is_compiled_and_nothing_else_is(install_and_run):
    assert install_and_run(1) == (1, True)
    assert install_and_run(1) == (1, False)
    assert install_and_run(2) == (2, True)


def test_only_the_newest_versions_are_kept(package_directory):
    directories = []
    for version in range(jit_cache.MAX_CACHED_VERSIONS + 2):
        clear_memoized_results()
        (package_directory / "kernel.py").write_text(str(version))
        directories.append(jit_cache.prepare_cache_directory("midwatch.kernel"))
        os.utime(directories[-1], (version, version))
    assert [directory for directory in directories if directory.exists()] == directories[2:]


def test_an_unwritable_location_is_passed_over(package_directory, tmp_path, monkeypatch):
    def find_directory():
        clear_memoized_results()
        return jit_cache.prepare_cache_directory("midwatch.detectors.common.jit")

    (blocker := package_directory / "detectors/__pycache__").touch()  # Unwritable even for root.
    assert find_directory().is_relative_to(tmp_path / "user/midwatch")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "configured"))
    assert find_directory().is_relative_to(tmp_path / "configured")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(blocker))
    monkeypatch.setenv("XDG_CACHE_HOME", str(blocker))
    assert find_directory().parents[1] == Path(os.environ["NUMBA_CACHE_DIR"]) != blocker


def test_dependencies_include_modules_imported_from_a_package():
    paths = jit_cache.find_dependencies("midwatch.detectors.novelty.source")
    assert {"blocks.py", "exemplars.py", "protocol.py"} <= {path.name for path in paths}
    assert not any(path.parent.name == "multivariate" for path in paths)
