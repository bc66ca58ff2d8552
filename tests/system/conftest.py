"""Prepares on the host what is too slow to emulate, and boots the guest."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from numba.core.caching import UserProvidedCacheLocator

from support.harness import MIDWATCH_COMMAND, DaemonHarness, wait_until
from support.synthetic_telemetry import FAST_TRAINING_SETTINGS, SyntheticTelemetry
from support.virtual_machine import boot_guest

ROOT = Path(__file__).resolve().parents[2]
IMAGE_DIRECTORY = ROOT / "build" / "system"
GUEST_SITE_PACKAGES = Path(sysconfig.get_path("purelib", "venv", {"base": "/opt/midwatch"}))
COMPILATION_TIMEOUT_SECONDS = 600
WARM_UP_MODULE = "midwatch.daemon.runtime.warm_up"
# Makes code that the host compiles valid in the guest.
PORTABLE_NUMBA_ENVIRONMENT = {"NUMBA_CPU_NAME": "generic"}


def install_project(directory):
    """Build from a copy, so that no earlier build's files get in. Omit the dependencies."""
    tree = directory.with_name("tree")
    shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", directory]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, tree], check=True)
    shutil.rmtree(tree)


def run_until_learned_episode(harness, source, environment):
    harness.daemon.environment = environment
    with harness:
        harness.peer.publish_all(SyntheticTelemetry(330, source=source).generate_packets())
        wait_until(
            lambda: any(message["model"] for message in harness.get_episodes()),
            f"a learned episode of {source}",
            COMPILATION_TIMEOUT_SECONDS,
        )
        harness.daemon.stop()


def build_numba_cache(share, work_directory):
    """Run what the guest will run, and store the cache under the guest's directory names."""
    cache_directory = work_directory / "cache"
    environment = PORTABLE_NUMBA_ENVIRONMENT | {
        "PYTHONPATH": str(share / "project"),
        "NUMBA_CACHE_DIR": str(cache_directory),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    # One process each, as in the guest: a kernel's signature can depend on what ran before it.
    harnesses = {}
    for source in ("K7", "K8", "K9"):  # Upgraded, seeded and new.
        (work_directory / source).mkdir()
        harnesses[source] = DaemonHarness(work_directory / source, **FAST_TRAINING_SETTINGS)
    shutil.copytree(share / "format-1", harnesses["K7"].daemon.state_directory)
    config_path = harnesses["K8"].daemon.config_path
    for command in (
        [sys.executable, "-P", "-c", f"from {WARM_UP_MODULE} import run_kernels; run_kernels()"],
        [*MIDWATCH_COMMAND, "seed", share / "archive.parquet", "--config", config_path],
    ):
        subprocess.run(command, env=os.environ | environment, check=True)
    for source, harness in harnesses.items():
        run_until_learned_episode(harness, source, environment)
    get_name = UserProvidedCacheLocator.get_suitable_cache_subpath
    for module in (share / "project").rglob("__init__.py"):
        guest_module = GUEST_SITE_PACKAGES / module.relative_to(share / "project")
        for directory in list(cache_directory.glob(f"*/*/{get_name(module)}")):
            directory.rename(directory.with_name(get_name(guest_module)))
    shutil.copytree(cache_directory, share / "numba-cache")


def prepare_share(share, work_directory):
    """Fill the directory that the guest sees as /mnt."""
    install_project(share / "project")
    shutil.copy(Path(__file__).with_name("guest-agent"), share)
    fixture_path = ROOT / "tests/daemon/store/fixtures/format-1-basic.tar.xz"
    shutil.unpack_archive(fixture_path, share / "format-1")
    SyntheticTelemetry(280, source="K8").to_dataframe().to_parquet(share / "archive.parquet")
    build_numba_cache(share, work_directory)


def install_in_guest(guest):
    """The documented `pip install` needs a network, so the dependencies are the host's."""
    guest.run_script(
        f"""
        /opt/python/bin/python3 -m venv --without-pip /opt/midwatch
        echo /opt/dependencies > {GUEST_SITE_PACKAGES}/dependencies.pth
        cp -a /mnt/project/midwatch* {GUEST_SITE_PACKAGES}
        sed '1c #!/opt/midwatch/bin/python' /mnt/project/bin/midwatch > /opt/midwatch/bin/midwatch
        chmod -R a+rX /opt/midwatch
        chmod a+x /opt/midwatch/bin/midwatch
        cp /mnt/archive.parquet .
        """
    )
    # On a loaded host, the emulated imports alone can exceed the units' start timeout.
    guest.write_file(
        "/etc/systemd/system/service.d/emulation.conf", "[Service]\nTimeoutStartSec=infinity\n"
    )
    assignments = " ".join(f"{key}={value}" for key, value in PORTABLE_NUMBA_ENVIRONMENT.items())
    guest.run_script(f"systemctl set-environment {assignments}")


def boot_with_host_python(share, console_path):
    shared_directories = {
        "/opt/python": Path(sys.base_prefix).resolve(),
        "/opt/dependencies": sysconfig.get_path("purelib"),
    }
    return boot_guest(IMAGE_DIRECTORY, share, shared_directories, console_path)


@pytest.fixture(scope="session")
def booted_guest(tmp_path_factory):
    share, work_directory = tmp_path_factory.mktemp("share"), tmp_path_factory.mktemp("host")
    prepare_share(share, work_directory)
    with boot_with_host_python(share, work_directory / "console.log") as guest:
        install_in_guest(guest)
        yield guest


@pytest.fixture
def guest(booted_guest):
    """The one guest. A failure's report includes the journal."""
    yield booted_guest
    print(booted_guest.run_script("journalctl --no-pager --lines=60"))
