from concurrent.futures import ThreadPoolExecutor

import pytest

from midwatch.daemon.runtime import call_queue
from midwatch.daemon.runtime.call_queue import CallQueue
from midwatch.daemon.runtime.wakeup import Waker
from support.harness import TIMEOUT_SECONDS, wait_until


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(call_queue, "_SLICE_SECONDS", 0)
    waker = Waker()
    with waker.reader, waker.writer:
        yield CallQueue(waker)


def record_steps(log):
    for index in range(3):
        log.append(index)
        yield call_queue.CONTINUE
    return "done"


def test_steps_return_to_the_main_loop_between_slices(calls):
    log = []
    with ThreadPoolExecutor() as executor:
        result = executor.submit(calls.run_steps_and_wait, record_steps(log), TIMEOUT_SECONDS)
        wait_until(lambda: calls.run_pending() or log)
        for expected in ([0], [0, 1], [0, 1, 2]):
            assert log == expected
            calls.run_pending()
        assert result.result() == "done"


def test_waiting_steps_end_their_slice(calls, monkeypatch):
    def wait_twice():
        for index in range(2):
            log.append(index)
            yield call_queue.WAIT

    log = []
    monkeypatch.setattr(call_queue, "_SLICE_SECONDS", TIMEOUT_SECONDS)
    with ThreadPoolExecutor() as executor:
        result = executor.submit(calls.run_steps_and_wait, wait_twice(), TIMEOUT_SECONDS)
        wait_until(lambda: calls.run_pending() or log)
        assert log == [0]
        wait_until(lambda: calls.run_pending() or result.done())
    assert log == [0, 1]


def test_steps_that_time_out_before_they_start_never_run(calls):
    log = []
    with pytest.raises(TimeoutError, match="cancelled"):
        calls.run_steps_and_wait(record_steps(log), 0)
    calls.run_pending()
    assert log == []
