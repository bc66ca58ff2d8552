"""Whatever stops a source or a configured check from being monitored is a listed problem."""

import json
import time
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from midwatch.daemon.bridges.dispatcher import BridgeDispatcher
from midwatch.daemon.monitoring.metrics import Metrics
from midwatch.daemon.payloads.messages import RawMessage
from midwatch.daemon.runtime.problems import ProblemRegistry
from midwatch.daemon.runtime.wakeup import Waker
from midwatch.daemon.settings.schema import BridgeSettings, Settings
from midwatch.daemon.sources import manager
from midwatch.daemon.sources.checkpointer import Checkpointer
from midwatch.daemon.sources.coverage_monitor import CoverageMonitor
from midwatch.daemon.sources.manager import SourceManager
from midwatch.daemon.store.journal import StopWaiting
from midwatch.daemon.store.outbox import REMOVED_RECEIVER_RETENTION
from midwatch.daemon.store.store import Store
from midwatch.engine.pipeline.scoring_queue import ScoringQueue
from midwatch.engine.telemetry.admission import Admission
from support.harness import DaemonHarness, wait_until
from support.http_receivers import Receiver, make_message

LIMITS = {"volts": {"limits": {"low": 24}}}


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path) as opened:
        yield opened


def create_components(store, **settings):
    problems, metrics = ProblemRegistry(), Metrics()
    sources = SourceManager(Settings.model_validate(settings), store, metrics, problems)
    monitor = CoverageMonitor(sources, problems)

    def send(source, second, **values):
        payload = json.dumps({"time": 1_700_000_000 + second, "values": values}).encode()
        now = time.time_ns()
        message = RawMessage(topic=f"telemetry/{source}", payload=payload, received_at=now)
        sources.ingest_messages([message], now)

    def list_problems():
        monitor.update_problems()
        return [problem.text for problem in problems.get_problems()]

    checkpointer = Checkpointer(sources, store, metrics, problems, Waker())
    return SimpleNamespace(
        sources=sources, checkpointer=checkpointer, send=send, list_problems=list_problems
    )


def test_an_unmatched_entry_is_in_status_the_heartbeat_and_metrics_until_it_matches(tmp_path):
    with DaemonHarness(tmp_path, channels=LIMITS) as harness:
        harness.send("K7", 100, Volts=19.0)
        harness.daemon.wait_for_metric("midwatch_problems", 1, kind="coverage")
        (problem,) = harness.daemon.call_api("status")["problems"]
        assert "'volts' (nearest: 'Volts')" in problem["text"]
        wait_until(
            lambda: any(
                problem["text"] in json.loads(message.payload)["problems"]
                for message in list(harness.peer.messages)
                if message.topic.startswith("alerts/status/")
            )
        )
        harness.send("K7", 101, volts=28.0)
        wait_until(lambda: not harness.daemon.call_api("status")["problems"])


def test_sources_and_channels_over_their_caps_are_problems_until_accepted(store):
    daemon = create_components(store, caps={"sources": 1, "channels": 1})
    for expected_count in (2, 0):
        daemon.send("K7", expected_count, volts=28, amps=1)
        daemon.send("K8", expected_count, volts=28)
        problems = daemon.list_problems()
        assert len(problems) == expected_count
        assert all(name in text for name, text in zip(("'K8'", "'amps'"), problems, strict=False))
        daemon.sources.apply_settings(Settings())


def test_a_source_over_the_cap_still_has_its_limits_checked(store, monkeypatch):
    daemon = create_components(store, caps={"sources": 1}, channels=LIMITS)
    daemon.send("K7", 0, volts=28)
    daemon.send("K8", 0, volts=19, amps=1)
    assert [episode.source for episode in daemon.sources.get_active_episodes()] == ["K8"]
    (problem,) = daemon.list_problems()
    assert "2 sources exceed caps.sources (1)" in problem
    monkeypatch.setattr(manager, "MAX_LIMITED_SOURCES_OVER_CAP", 1)
    daemon.send("K9", 0, volts=19)
    assert "'K9'" in daemon.list_problems()[-1]


def test_a_size_cap_that_cuts_into_the_training_window_is_a_problem(store):
    daemon = create_components(store)
    daemon.send("K7", 0, volts=28)
    daemon.checkpointer.checkpoint_all()
    assert not daemon.list_problems()
    history = daemon.sources.settings.history.model_copy(update={"max_size": 100})
    daemon.sources.apply_settings(daemon.sources.settings.model_copy(update={"history": history}))
    daemon.send("K7", 1, volts=28)
    daemon.checkpointer.checkpoint_all()
    (problem,) = daemon.list_problems()
    assert "training.window" in problem
    daemon.checkpointer.checkpoint_all()
    restarted = create_components(store)
    assert restarted.list_problems() == [problem]
    restarted.send("K7", 400 * 86400, volts=28)
    restarted.send("K7", 400 * 86400 + 1, volts=28)
    restarted.send("K7", 400 * 86400 + 2, volts=28)
    assert not restarted.list_problems()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"mode": "FAULT"}, "caps.words (2) are dropped, unless limits need them: 'mode'"),
        ({"x" * 17: 1}, "caps.name_length"),
        ({"log": "x" * 17}, "caps.name_length"),
    ],
)
def test_samples_over_a_text_cap_are_a_problem(store, values, expected):
    daemon = create_components(store, caps={"words": 2, "name_length": 16})
    daemon.send("K7", 0, mode="SAFE")
    assert not daemon.list_problems()
    daemon.send("K7", 1, **values)
    (problem,) = daemon.list_problems()
    assert expected in problem


@pytest.mark.parametrize(("owner", "method"), [(Admission, "admit_samples"), (ScoringQueue, "put")])
def test_a_batch_on_which_the_engine_raises_is_kept_and_checked(store, monkeypatch, owner, method):
    daemon = create_components(store, channels=LIMITS)
    monkeypatch.setattr(owner, method, None)
    daemon.send("K7", 0, volts=19)
    assert [episode.value for episode in daemon.sources.get_active_episodes()] == [19]
    assert pq.read_table(store.root / "failed")["value"].to_pylist() == [19]
    assert any(str(store.root / "failed") in text for text in daemon.list_problems())


def test_an_exception_in_scoring_after_a_fit_stops_neither_the_daemon_nor_its_restart(
    store, monkeypatch
):
    daemon = create_components(store)
    daemon.send("K7", 0, volts=19)
    monkeypatch.setattr(ScoringQueue, "process_items", None)
    daemon.checkpointer.checkpoint_all()
    daemon.sources.execute_command(StopWaiting("K7"))
    daemon.checkpointer.commit()
    for components in (daemon, create_components(store)):
        assert components.list_problems() == ["telemetry of 'K7' could not be evaluated: TypeError"]


def create_dispatcher(store, problems, **urls):
    dispatcher = BridgeDispatcher(store.outbox, Metrics(), problems, Waker())
    dispatcher.configure_bridges(
        {name: BridgeSettings(type="webhook", url=url) for name, url in urls.items()}
    )
    dispatcher.report_removed_receivers()
    return dispatcher


@pytest.mark.parametrize("is_removed_first", [False, True])
def test_a_renamed_bridge_delivers_its_pending_messages(tmp_path, is_removed_first):
    with Receiver() as receiver:
        with Store(tmp_path) as store:
            create_dispatcher(store, ProblemRegistry(), old=receiver.url).close()
            for _ in range(25):
                store.outbox.add(make_message())
            store.outbox.advance_cursor("mqtt", 25)
            if is_removed_first:
                create_dispatcher(store, problems := ProblemRegistry())
                assert "25 undelivered" in problems.get_problems()[0].text
            store.database.commit()
        with Store(tmp_path) as store:
            dispatcher = create_dispatcher(store, problems := ProblemRegistry(), new=receiver.url)
            dispatcher.poll_bridges(list)
            wait_until(lambda: len(receiver.requests) == 25)
            dispatcher.close()
            assert not problems.get_problems()


def test_the_messages_of_a_removed_bridge_expire(store):
    outbox = store.outbox
    outbox.set_receivers({"mqtt": "mqtt", "bridge/old": "a"})
    outbox.add(make_message())
    outbox.advance_cursor("mqtt", 1)
    outbox.set_receivers({"mqtt": "mqtt", "bridge/other": "b"})
    assert outbox.count_pending() == {"mqtt": 0, "bridge/other": 0}
    for age, expected_count in ((0, 1), (REMOVED_RECEIVER_RETENTION + 1, 0)):
        outbox.expire_removed_receivers(time.time_ns() + age)
        outbox.save_cursors()
        store.database.commit()
        assert len(outbox.read_after(0, 10)) == expected_count
