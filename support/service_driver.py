"""Runs the daemon's main loop inside the test process, against a real broker."""

from contextlib import ExitStack

from midwatch.daemon.runtime.wakeup import Waker
from midwatch.daemon.service import Service
from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.store.store import Store
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import EARLIEST, LATEST
from support.harness import wait_until


class ServiceDriver:
    """Entering the context starts the daemon, and leaving it is an orderly shutdown.

    Every channel whose name contains `volts` has a low limit of 24.
    """

    def __init__(self, directory, port, mqtt=None, **settings):
        self._directory = directory
        self.settings = Settings.model_validate(
            {
                "detector": "limits",
                "channels": {"*volts*": {"limits": {"low": 24}}},
                "mqtt": {"port": port} | (mqtt or {}),
            }
            | settings
        )

    def __enter__(self):
        with ExitStack() as stack:
            store = stack.enter_context(Store(self._directory))
            self.service = Service(self.settings, store, Waker())
            stack.callback(self.service.close)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception_details):
        with self._cleanup:
            self.service.shut_down()

    def run_until(self, condition, description="the condition"):
        """Run the main loop until `condition` returns a truthy value, and return that value."""
        return wait_until(
            lambda: self.service.run_iteration() or condition(), description, interval=0
        )

    def wait_until_live(self):
        """Run until the daemon is subscribed, and has drained the broker's queue."""
        self.run_until(
            lambda: (status := self.service.get_status()).connected and not status.behind,
            "a connection",
        )

    def wait_for_problem(self, kind, text=""):
        return self.run_until(
            lambda: [problem for problem in self.get_problems(kind) if text in problem],
            f"a {kind} problem with {text!r}",
        )[0]

    def get_problems(self, kind):
        problems = self.service.get_health().problems
        return [problem.text for problem in problems if problem.kind == kind]

    def get_connection_count(self):
        return self.service.metrics.connections.collect()[0].samples[0].value

    def read_history(self, source):
        """Return the stored samples of `source`, which must have some."""
        history = self.service.sources[source].history
        return Samples.from_blocks(list(history.read(EARLIEST, LATEST)))

    def get_channels(self, source):
        """Return the status of each channel of `source`, by name."""
        if source not in self.service.sources:
            return {}
        status = self.service.sources[source].source.get_status(include_channels=True)
        return {channel.name: channel for channel in status.channels}

    def wait_for_value(self, source, channel, value):
        self.run_until(
            lambda: getattr(self.get_channels(source).get(channel), "value", None) == value,
            f"{channel} to read {value}",
        )
