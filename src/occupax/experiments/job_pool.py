"""Call one function on many jobs: in threads, in local processes, or on a Ray cluster."""

import queue
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, Literal, get_args

from occupax._support.errors import make_unknown_name_error, validate_int
from occupax._support.interrupts import CURRENT_STOP_REQUEST, StopRequest, defer_stop_signals
from occupax.experiments.workers import ProcessWorker, RayWorker, ThreadWorker, Worker

type Backend = Literal["threads", "processes", "ray"]

_WORKER_CLASSES: dict[str, type[Worker]] = {
    "threads": ThreadWorker,
    "processes": ProcessWorker,
    "ray": RayWorker,
}


def run_jobs[Job, Outcome](
    function: Callable[[Job], Outcome],
    jobs: Sequence[Job],
    *,
    workers: int | None = 1,
    backend: Backend = "processes",
    advance: Callable[[], None] = lambda: None,
) -> list[Outcome]:
    """Return `function(job)` for each job, in order. The first error cancels the other jobs."""
    results: dict[int, Outcome] = {}
    with closing(iterate_outcomes(function, jobs, workers=workers, backend=backend)) as outcomes:
        for index, outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
            results[index] = outcome
            advance()
    return [results[index] for index in range(len(jobs))]


def iterate_outcomes[Job, Outcome](
    function: Callable[[Job], Outcome],
    jobs: Sequence[Job],
    *,
    workers: int | None = 1,
    backend: Backend = "processes",
    isolated: bool = False,
) -> Generator[tuple[int, Outcome | Exception], None, None]:
    """Yield each job's index with its result or its exception, in order of completion.

    Args:
        workers: The number of concurrent jobs. None means one for each core or device.
        isolated: Whether even a single worker runs in a separate process.
    """
    if backend not in _WORKER_CLASSES:
        raise make_unknown_name_error("backend", backend, get_args(Backend.__value__))
    worker_class = _WORKER_CLASSES[backend]
    if workers is None:
        workers = worker_class.get_default_count()
    worker_count = min(len(jobs), validate_int("workers", workers))
    if worker_count > 1 or backend == "ray" or (isolated and backend == "processes"):
        pool = [worker_class(function, index, worker_count) for index in range(worker_count)]
        with defer_stop_signals() as stop_request:
            yield from _dispatch_jobs(jobs, pool, stop_request)
        return
    for index, job in enumerate(jobs):
        yield index, try_call(function, job)


def try_call[Job, Outcome](function: Callable[[Job], Outcome], job: Job) -> Outcome | Exception:
    try:
        return function(job)
    except Exception as error:
        return error


def _dispatch_jobs(
    jobs: Sequence[Any], pool: list[Worker], stop_request: StopRequest
) -> Iterator[tuple[int, Any]]:
    """Each worker has a dispatcher thread, so a crashed worker loses only its current job."""
    pending_jobs = iter(list(enumerate(jobs)))
    cancellation = StopRequest()
    outcome_queue: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()

    def run_pending_jobs(worker: Worker) -> None:
        CURRENT_STOP_REQUEST.set(cancellation)
        with closing(worker):
            for index, job in pending_jobs:
                try:
                    cancellation.raise_if_requested()
                    outcome_queue.put((index, try_call(worker.run, job)))
                except BaseException as error:
                    if cancellation.signal:
                        return
                    outcome_queue.put((index, worker.make_failure_error(error)))

    threads = [
        threading.Thread(target=run_pending_jobs, args=(worker,), daemon=True) for worker in pool
    ]
    for thread in threads:
        thread.start()
    remaining_count = len(jobs)
    try:
        while remaining_count:
            stop_request.raise_if_requested()
            try:
                outcome = outcome_queue.get(timeout=0.1)
            except queue.Empty:
                continue
            remaining_count -= 1
            yield outcome
    finally:
        if remaining_count:
            cancellation.signal = signal.SIGTERM
            for worker in pool:
                worker.interrupt_job()
        for thread in threads:
            thread.join()
