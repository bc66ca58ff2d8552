import threading

import pytest

from midwatch.detectors.common.threads import Task, map_in_threads, prefetch_items, use_threads


def test_two_threads_run_items_at_once_and_keep_their_order():
    barrier = threading.Barrier(2, timeout=60)

    def square_number(number):
        barrier.wait()
        return number**2

    with use_threads(2):
        assert map_in_threads(square_number, [2, 3]) == [4, 9]


def test_a_task_runs_in_its_caller_outside_use_threads():
    with use_threads(2):
        pass
    assert Task(threading.get_ident).get_result() == threading.get_ident()


def test_tasks_that_start_tasks_do_not_deadlock():
    with use_threads(2):
        sums = map_in_threads(lambda count: sum(map_in_threads(abs, range(count))), range(5))
    assert sums == [0, 0, 1, 3, 6]


@pytest.mark.parametrize("thread_count", [1, 2])
def test_prefetching_raises_an_error_after_the_items_before_it(thread_count):
    def generate_items():
        yield from (0, 1)
        raise OSError("the third item is unreadable")

    items = []
    with use_threads(thread_count), pytest.raises(OSError, match="third item"):
        items.extend(prefetch_items(generate_items()))
    assert items == [0, 1]
