"""The watchdog and stop requests while Numba compiles."""

import sys
import threading
import time

import pytest
from numba.core.compiler_lock import global_compiler_lock

from midwatch.daemon.runtime import systemd
from midwatch.daemon.runtime.compilation_monitor import MAX_COMPILATION_SECONDS, CompilationMonitor
from support.harness import DaemonHarness, wait_until
from support.notify_socket import NotifySocket
from support.synthetic_telemetry import LIMITED_CHANNELS, START_SECONDS

# With the default timeout, a fast machine could finish the compilation first.
MIDWATCH_WITHOUT_STOP_TIMEOUT = """
from midwatch.cli.main import main
from midwatch.daemon.runtime import compilation_monitor
compilation_monitor.STOP_TIMEOUT_SECONDS = 0
main()
"""


@pytest.fixture
def is_watchdog_fed(monkeypatch):
    """A function that polls a monitor `delay_seconds` from now."""
    notifications = []
    monkeypatch.setattr(
        systemd,
        "send_notification",
        lambda *assignments: notifications.append((threading.current_thread(), assignments[0])),
    )

    def poll_monitor(delay_seconds=0):
        notifications.clear()
        monitor.poll_main_thread(time.monotonic() + delay_seconds)
        return (threading.current_thread(), "WATCHDOG=1") in notifications

    with CompilationMonitor() as monitor:
        yield poll_monitor


def test_the_watchdog_is_fed_only_during_a_compilation_of_bounded_duration(is_watchdog_fed):
    assert not is_watchdog_fed()
    with global_compiler_lock:
        with global_compiler_lock:
            assert is_watchdog_fed()
        assert is_watchdog_fed(MAX_COMPILATION_SECONDS / 2)
        assert not is_watchdog_fed(MAX_COMPILATION_SECONDS)
    assert not is_watchdog_fed()


def test_a_compilation_in_another_thread_does_not_hide_a_hung_main_thread(is_watchdog_fed):
    barrier = threading.Barrier(2)

    def hold_compiler_lock():
        with global_compiler_lock:
            barrier.wait()
            barrier.wait()

    threading.Thread(target=hold_compiler_lock).start()
    barrier.wait()
    was_fed = is_watchdog_fed()
    barrier.wait()
    assert not was_fed


def test_a_first_start_feeds_the_watchdog_and_stops_cleanly_during_the_warm_up(tmp_path):
    harness = DaemonHarness(tmp_path, channels=LIMITED_CHANNELS)
    daemon, status_topic = harness.daemon, "alerts/status/midwatch"
    daemon.command[:3] = [sys.executable, "-c", MIDWATCH_WITHOUT_STOP_TIMEOUT]
    with NotifySocket() as notify_socket:
        daemon.environment = {
            "NOTIFY_SOCKET": notify_socket.address,
            "NUMBA_CACHE_DIR": str(tmp_path / "cache"),
            "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        }
        with harness:
            assert daemon.stop() == 0  # With an idle main loop.
            assert '"stopped"' in daemon.read_output()
            notify_socket.wait_for_notification(b"STOPPING=1")

            harness.send("K7", START_SECONDS, volts=19.0)  # The broker queues it.
            daemon.spawn_process()
            notify_socket.wait_for_notification(b"READY=1")
            for _ in range(3):
                notify_socket.wait_for_notification(b"WATCHDOG=1\nEXTEND_TIMEOUT_USEC=")
            assert daemon.stop() == 0  # With the main loop blocked on its first batch.
            assert "stopped during compilation" in daemon.read_output()
            wait_until(lambda: harness.peer.get_payloads(status_topic)[-1]["state"] == "offline")

            daemon.environment = {}
            daemon.start()
            assert harness.wait_for_episodes(1)[0]["value"] == 19.0
