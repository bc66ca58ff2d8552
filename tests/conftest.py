"""Shared fixtures. They import what they need, so that other tests do not load Playwright.

A `lazy` import would not do: pytest reads every global of this module, which resolves it.
"""

import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from support.harness import TIMEOUT_SECONDS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    # Simulates a site whose DNS record has been pointed at this machine.
    "--host-resolver-rules=MAP rebound.test 127.0.0.1",
]
CONSOLE_CHANNELS = {
    "volts*": {"unit": "V", "limits": {"low": 24, "high": 32}},
    "volts_eps*": {"subsystem": "EPS"},
    "volts_aocs*": {"subsystem": "AOCS"},
    "temp": {"limits": {"high": 60, "severity": "WATCH"}},
    "spare": {"role": "excluded"},
}


@pytest.fixture(scope="session")
def public_data():
    """The directory of public telemetry sets, which may not ship with the project."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip(f"the public data sets are not at {directory}")
    return directory


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    """One daemon for the tests of a module. Each test uses its own source.

    With session scope, its contents would depend on which modules xdist gave to the same worker.
    """
    from support.console_harness import SECRETS, ConsoleHarness, serve_project_files
    from support.harness import DaemonHarness

    directory = tmp_path_factory.mktemp("console")
    for name, secret in SECRETS.items():
        (directory / name).write_text(secret)
    http = {
        "users": {
            "flight": {"role": "operator", "token_file": "flight"},
            "guest": {"role": "viewer", "token_file": "guest"},
            "power": {"role": "operator"},
        },
        "proxy": {"secret_file": "proxy"},
    }
    with (
        serve_project_files() as trusted_origin,
        serve_project_files() as untrusted_origin,
        DaemonHarness(
            directory, channels=CONSOLE_CHANNELS, http=http | {"origins": [trusted_origin]}
        ) as harness,
    ):
        yield ConsoleHarness(harness, trusted_origin, untrusted_origin)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    # With session scope, Playwright's event loop would be running during other asyncio tests.
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "Chromium is not installed"
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000 / 3)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1500, "height": 950}) as context:
        context.set_default_timeout(TIMEOUT_SECONDS * 1000)
        errors = []
        context.on("weberror", lambda failure: errors.append(failure.error))
        yield context.new_page()
    assert not errors
