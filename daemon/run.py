"""The daemon's lifecycle: startup, signal handling, reload and shutdown."""

import gc
import signal
import sys
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import structlog

from midwatch.daemon.mqtt.connection import create_tls_context
from midwatch.daemon.runtime import systemd
from midwatch.daemon.runtime.compilation_monitor import CompilationMonitor, exit_during_compilation
from midwatch.daemon.runtime.wakeup import Waker
from midwatch.daemon.runtime.warm_up import fill_kernel_cache, load_arrow, load_cached_kernels
from midwatch.daemon.service import Service
from midwatch.daemon.settings.schema import Settings, load_settings
from midwatch.daemon.store.directory import propagate_owner
from midwatch.daemon.store.store import Store
from midwatch.daemon.web.server import start_server
from midwatch.daemon.web.service_proxy import ServiceProxy
from midwatch.engine.errors import InputError
from midwatch.engine.source import Source
from midwatch.engine.storage.memory_history import MemoryHistory

log = structlog.get_logger()


def run(config_path: Path | None) -> None:
    """Run until SIGTERM or SIGINT. If Numba is compiling then, end the process with status 0."""
    waker, compilation_monitor = Waker(), CompilationMonitor()
    pending_signals: list[int] = []

    def record_signal(signal_number: int, frame: object) -> None:
        pending_signals.append(signal_number)
        if signal_number != signal.SIGHUP:
            compilation_monitor.record_stop_request()

    signal.set_wakeup_fd(waker.writer.fileno(), warn_on_full_buffer=False)
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, record_signal)
    settings = _load_and_validate_settings(config_path)
    with compilation_monitor, Store(settings.state_dir) as store, ExitStack() as cleanup:
        service = Service(settings, store, waker)
        cleanup.callback(service.close)
        server = start_server(ServiceProxy(service), settings)
        cleanup.callback(server.stop)
        propagate_owner(store.root)  # For the token and address files.
        is_cached = load_cached_kernels()
        warm_up_result = waker.run_in_background(load_arrow if is_cached else fill_kernel_cache)
        if not is_cached:
            service.scoring_pause.pause_until(warm_up_result)
        gc.freeze()  # Objects created so far are permanent, so collections can skip them.
        sys.setswitchinterval(0.001)  # Every socket read must reacquire the GIL.
        log.info("started", page=server.url, state=str(store.root))
        try:
            _serve_until_stopped(service, waker, pending_signals, config_path, settings)
        except BaseException:
            warm_up_result.exception()  # The interpreter must not exit during a compilation.
            raise
    log.info("stopped")
    if not warm_up_result.done():
        exit_during_compilation()


def _serve_until_stopped(
    service: Service,
    waker: Waker,
    pending_signals: list[int],
    config_path: Path | None,
    settings: Settings,
) -> None:
    systemd.send_notification("READY=1")
    reload: Future[Settings] | None = None
    while all(signal_number == signal.SIGHUP for signal_number in pending_signals):
        if reload and reload.done():
            _apply_reload(service, reload, settings)
            reload = None
        elif not reload and signal.SIGHUP in pending_signals:
            pending_signals.remove(signal.SIGHUP)
            systemd.notify_reloading()
            # In the background, because a large mission database takes seconds to import.
            reload = waker.run_in_background(partial(_load_and_validate_settings, config_path))
        else:
            service.run_iteration()
    systemd.send_notification("STOPPING=1")
    if not service.shut_down():
        raise InputError("stopped with no checkpoint; the next start resumes from the journal")


def _load_and_validate_settings(config_path: Path | None) -> Settings:
    """Also validate the password and certificates, which each connection reads again."""
    settings = load_settings(config_path)
    settings.mqtt.read_password()
    if settings.mqtt.tls:
        create_tls_context(settings.mqtt.tls)
    if settings.database.has_files:
        Source("", settings, MemoryHistory(None))  # Fills the caches that every source shares.
    return settings


def _apply_reload(service: Service, reload: Future[Settings], initial_settings: Settings) -> None:
    try:
        settings = reload.result()
        for key in ("state_dir", "http"):
            if dict(settings)[key] != dict(initial_settings)[key]:
                raise InputError(f"a change of {key} needs a restart")
        service.apply_settings(settings)
    except InputError as error:
        service.problems.report_problem("settings", f"the old settings stay in force: {error}")
    else:
        service.problems.clear("settings")
        log.info("reloaded")
    systemd.send_notification("READY=1")
