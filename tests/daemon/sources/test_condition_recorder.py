"""What the recorder stores, under a simulated wall clock."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from midwatch.daemon.handover.records import read_conditions, read_episodes
from midwatch.daemon.monitoring.metrics import Metrics
from midwatch.daemon.payloads.messages import RawMessage
from midwatch.daemon.runtime.problems import ProblemRegistry
from midwatch.daemon.runtime.status import Problem
from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.sources import condition_recorder
from midwatch.daemon.sources.manager import SourceManager
from midwatch.daemon.store import condition_log
from midwatch.daemon.store.store import Store
from midwatch.engine.times import LATEST, SECOND

SETTINGS = Settings.model_validate({"channels": {"volts": {"limits": {"low": 24}}}})
EPOCH_SECONDS = 1_900_000_000


class RecorderDriver:
    def __init__(self, directory):
        self._directory, self.seconds = directory, 0

    def get_time(self):
        return (EPOCH_SECONDS + self.seconds) * SECOND

    @contextmanager
    def run_daemon(self, start_seconds, is_orderly=True):
        self.seconds = start_seconds
        with Store(self._directory) as self.store:
            self.recorder = condition_recorder.ConditionRecorder(self.store)
            self.sources = SourceManager(SETTINGS, self.store, Metrics(), ProblemRegistry())
            self.recorder.record_start(self.sources)
            yield
            if is_orderly:
                self.recorder.record_stop(self.sources)
                self.store.database.commit()

    def advance_to(self, seconds, *problem_texts):
        problems = [Problem("broker", text, 0) for text in problem_texts]
        while self.seconds < seconds:
            self.seconds += 10
            self.recorder.record_conditions(self.sources, problems)
        self.store.database.commit()

    def send_volts(self, value):
        payload = b'{"time": 1600000000, "values": {"volts": %d}}' % value
        message = RawMessage(topic="telemetry/K7", payload=payload, received_at=self.get_time())
        self.sources.ingest_messages([message], self.get_time())

    def get_conditions(self):
        return [
            (item.kind, *(time and time // SECOND - EPOCH_SECONDS for time in item[3:]), item.text)
            for item in read_conditions(self.store.database.query_rows, 0, LATEST)
        ]


@pytest.fixture
def driver(tmp_path, monkeypatch):
    driver = RecorderDriver(tmp_path)
    clock = SimpleNamespace(time_ns=driver.get_time, monotonic=lambda: 0)
    monkeypatch.setattr(condition_recorder, "time", clock)
    return driver


def test_downtime_problems_and_stalls_are_recorded_across_restarts(driver):
    with driver.run_daemon(0):
        driver.advance_to(20, "refused")
        driver.advance_to(50)
    with driver.run_daemon(100, is_orderly=False):
        driver.advance_to(150, "timed out")
    with driver.run_daemon(500):
        driver.seconds = 600
        driver.advance_to(610)
        assert driver.get_conditions() == [
            ("first_start", 0, 0, "there is no record of monitoring before this time"),
            ("broker", 10, 30, "refused"),
            ("downtime", 50, 100, "the daemon was not running: it was stopped"),
            ("broker", 110, 140, "timed out"),
            ("downtime", 140, 500, "the daemon was not running: it ended unexpectedly"),
            ("stuck", 500, 610, "the daemon made no progress, or its host was suspended"),
        ]


def test_unscored_channels_and_the_times_of_messages_are_recorded(driver):
    with driver.run_daemon(0):
        driver.advance_to(40)
        driver.send_volts(1)
        driver.advance_to(100)
        kind, start, end, text = driver.get_conditions()[-1]
        assert (kind, start, end) == ("warming_up", 50, None)
        assert text.endswith("applied: volts")
        ((message,),) = read_episodes(driver.store.database.query_rows, 0, driver.get_time())
        assert message.time == (EPOCH_SECONDS + 50) * SECOND


def test_pruning_moves_the_start_of_the_record(driver, monkeypatch):
    monkeypatch.setattr(condition_log, "MAX_ROWS_PER_TABLE", 2)
    with driver.run_daemon(0):
        for index in range(1, 5):
            driver.advance_to(10 * index, f"problem {index}")
    with driver.run_daemon(100):
        driver.advance_to(110)
        assert [item[:3] for item in driver.get_conditions()] == [
            ("first_start", 0, 40),
            ("broker", 40, 40),
            ("downtime", 40, 100),
        ]
