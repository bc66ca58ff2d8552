"""Local processes, and a real Dask scheduler with two workers on loopback."""

import os
import signal
import sys
import threading
import time
from contextlib import ExitStack

import pytest
from distributed import Client

from midwatch.backtest.pool import DeadlineExceededError, WorkerPool
from midwatch.engine.errors import InputError
from support.harness import Process, find_free_port, wait_until
from support.labelled_archive import run_command, run_evaluate, run_replay


def block_forever(job, on_progress):
    threading.Event().wait()


def kill_own_process(job, on_progress):
    os.kill(os.getpid(), signal.SIGKILL)


def test_deadline_stops_job_that_reports_no_progress():
    with WorkerPool(1) as pool, pytest.raises(DeadlineExceededError):
        list(pool.run(block_forever, [1], [1], deadline=time.time() + 0.3))


def test_killed_worker_process_is_reported():
    with WorkerPool(2) as pool, pytest.raises(InputError, match="--jobs"):
        pool.map_jobs(kill_own_process, [1, 2], [1, 1])


class DaskProcess(Process):
    def __init__(self, log_path, *arguments):
        options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        super().__init__([sys.executable, "-m", "dask", *arguments, *options], log_path)

    def is_ready(self):
        return True  # Workers and clients retry until the scheduler accepts connections.


@pytest.mark.slow
def test_cluster_results_match_local_after_worker_loss(archive_arguments, tmp_path):
    address = f"tcp://127.0.0.1:{(port := find_free_port())}"
    cluster = ("--cluster", address)
    specs = [f"--detector=limits:margin={margin}" for margin in (0, 0.25, 1, 2)]
    with ExitStack() as stack:
        stack.enter_context(
            DaskProcess(tmp_path / "scheduler.log", "scheduler", "--port", str(port))
        )
        worker = ("worker", address, "--no-nanny", "--nthreads", "1")
        workers = [stack.enter_context(DaskProcess(tmp_path / f"{n}.log", *worker)) for n in "ab"]
        client = stack.enter_context(Client(address, set_as_default=False, timeout=90))
        client.wait_for_workers(2, 90)
        pids = client.run(os.getpid)
        [killed_worker] = [name for name, pid in pids.items() if pid == workers[0].process.pid]

        # Suspended first, so that it is killed with jobs assigned, after the other worker starts.
        workers[0].process.send_signal(signal.SIGSTOP)
        lost_jobs = []

        def kill_worker_during_run():
            try:
                wait_until(lambda: any(t.startswith("midwatch") for t in client.get_events()))
                lost_jobs.extend(client.processing()[killed_worker])
            finally:
                workers[0].kill_process()

        (killer := threading.Thread(target=kill_worker_during_run)).start()
        remote = run_evaluate(tmp_path, *archive_arguments, *specs, *cluster)
        killer.join()
        assert lost_jobs
        assert remote == run_evaluate(tmp_path, *archive_arguments, *specs)

        assert run_replay(archive_arguments[0], specs[1], *cluster) == run_replay(
            archive_arguments[0], specs[1]
        )

        (config := tmp_path / "site.yaml").write_text("detector: limits")
        search = (*archive_arguments, "-c", config, "--detector", "limits", "--trials", "3")
        for name, pool_arguments in (("remote", cluster), ("local", ())):
            outputs = ("-o", tmp_path / name, "--json", tmp_path / f"{name}.json")
            run_command("tune", *search, *outputs, *pool_arguments)
        assert (tmp_path / "remote.json").read_text() == (tmp_path / "local.json").read_text()


def test_invalid_cluster_address_is_reported(archive_arguments):
    result = run_command(
        "replay", archive_arguments[0], "--cluster", "tpc://127.0.0.1:1", exit_code=1
    )
    assert "no Dask scheduler" in result.output
