"""Learned scoring waits for a compilation or for a fleet's messages, and limit alarms do not."""

from concurrent.futures import Future
from contextlib import contextmanager

import msgspec
import pytest

from midwatch.daemon.monitoring.metrics import Metrics
from midwatch.daemon.payloads.messages import RawMessage
from midwatch.daemon.runtime.problems import ProblemRegistry
from midwatch.daemon.runtime.wakeup import Waker
from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.sources.checkpointer import Checkpointer
from midwatch.daemon.sources.manager import SourceManager
from midwatch.daemon.sources.scoring_pause import ScoringPause
from midwatch.daemon.store.store import Store
from support.synthetic_telemetry import LIMITED_CHANNELS, SyntheticTelemetry

SETTINGS = {"detector": "novelty", "channels": LIMITED_CHANNELS, "group_within": "20m"}
TELEMETRY = SyntheticTelemetry(700)


class PausableSources:
    def __init__(self, store, max_backlog_samples):
        metrics, self.problems, self.store = Metrics(), ProblemRegistry(), store
        self.sources = SourceManager(Settings(**SETTINGS), store, metrics, self.problems)
        self.checkpointer = Checkpointer(self.sources, store, metrics, self.problems, Waker())
        if not self.sources:
            self.checkpointer.checkpoint_all()  # Stores the settings.
        self.pause = ScoringPause(self.sources, self.problems, max_backlog_samples)

    def ingest_packets(self, start_index, end_index):
        packets = TELEMETRY.generate_packets(start_index, end_index)
        self.sources.ingest_messages(
            [RawMessage(topic, payload.encode(), 1) for topic, payload in packets], 1
        )
        self.checkpointer.commit()

    def list_episodes(self):
        episodes = self.store.event_log.get_recent_episodes(100, "K7")
        return describe_episodes(msgspec.to_builtins(episodes))


@contextmanager
def open_sources(directory, max_backlog_samples=1_000_000):
    with Store(directory) as store:
        yield PausableSources(store, max_backlog_samples)


def describe_episodes(messages):
    return {(message["channel"], message["detected_at"]) for message in messages}


@pytest.fixture(scope="module")
def expected_episodes():
    episodes = describe_episodes(TELEMETRY.replay_messages(SETTINGS))
    assert {channel for channel, _ in episodes} > {"volts"}
    return episodes


@pytest.mark.parametrize("first_paused_index", [0, 50])
def test_limits_alarm_at_once_and_learned_alarms_follow(
    tmp_path, expected_episodes, first_paused_index
):
    with open_sources(tmp_path) as daemon:
        daemon.ingest_packets(0, first_paused_index)
        daemon.pause.pause_until(compilation := Future())
        daemon.ingest_packets(first_paused_index, None)
        assert not daemon.pause.resume_sources()
        assert daemon.list_episodes() == {pair for pair in expected_episodes if pair[0] == "volts"}
        assert "compiling" in daemon.problems.get_problems()[0].text

        compilation.set_result(None)
        assert daemon.pause.resume_sources()
        daemon.checkpointer.commit()
        assert daemon.list_episodes() == expected_episodes
        assert (daemon.pause.is_compiling, daemon.problems.get_problems()) == (False, [])


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_restart_restores_the_pause_and_then_ends_it(tmp_path, expected_episodes, has_checkpoint):
    with open_sources(tmp_path) as daemon:
        daemon.pause.pause_until(Future())
        daemon.ingest_packets(0, None)
        if has_checkpoint:
            daemon.checkpointer.checkpoint_all()
    with open_sources(tmp_path) as daemon:
        assert daemon.sources["K7"].source.backlog == TELEMETRY.values.size
        assert daemon.pause.resume_sources()
        daemon.checkpointer.commit()
    with open_sources(tmp_path) as daemon:
        assert not daemon.pause.resume_sources()
        assert daemon.list_episodes() == expected_episodes


def test_a_full_queue_ends_the_pause(tmp_path):
    with open_sources(tmp_path, max_backlog_samples=100) as daemon:
        daemon.pause.pause_until(Future())
        daemon.ingest_packets(0, 30)
        assert daemon.pause.resume_sources()
        assert daemon.sources["K7"].source.backlog == 0


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_batch_of_several_sources_checks_every_limit_before_scoring(
    tmp_path, expected_episodes, is_restarted
):
    def ingest_from_fleet(daemon, start_index, end_index):
        messages = [
            RawMessage(f"telemetry/{name}", payload.encode(), 1)
            for _, payload in TELEMETRY.generate_packets(start_index, end_index)
            for name in ("K7", "K8", "K9")
        ]
        daemon.sources.ingest_messages(messages, 1, daemon.pause.defer_scoring)
        daemon.checkpointer.commit()

    def resume_and_list_episodes(daemon):
        while daemon.pause.resume_sources():
            daemon.checkpointer.commit()
        assert not any(managed.source.is_waiting for managed in daemon.sources.values())
        return daemon.list_episodes()

    with open_sources(tmp_path) as daemon:
        ingest_from_fleet(daemon, 0, 50)
        ingest_from_fleet(daemon, 50, None)
        assert daemon.list_episodes() == {pair for pair in expected_episodes if pair[0] == "volts"}
        if not is_restarted:
            assert resume_and_list_episodes(daemon) == expected_episodes
    with open_sources(tmp_path) as daemon:
        assert daemon.sources["K7"].source.is_paused == is_restarted
        assert resume_and_list_episodes(daemon) == expected_episodes
