"""Thread, process and Ray workers. Each runs one job at a time, in the caller's precision."""

import os
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import joblib
from joblib.externals import loky

from occupax._support.devices import prefer_cpu
from occupax._support.errors import OccupaxError, reraise_as_input_error
from occupax._support.interrupts import CURRENT_STOP_REQUEST
from occupax._support.optional_imports import import_extra


class Worker(ABC):
    def __init__(self, function: Callable[[Any], Any], index: int, worker_count: int) -> None:
        self._function = function
        self._index = index
        self._worker_count = worker_count
        # Both settings are thread-local, so they are read in the caller's thread.
        self._x64 = bool(jax.enable_x64.value)
        self._default_device = jax.default_device.value

    @staticmethod
    def get_default_count() -> int:
        """The number of workers for `workers=None`."""
        return int(joblib.cpu_count())

    @abstractmethod
    def run(self, job: Any) -> Any: ...

    def make_failure_error(self, cause: BaseException) -> Exception:
        return OccupaxError(f"The job was stopped or its worker died ({type(cause).__name__}).")

    def interrupt_job(self) -> None:  # noqa: B027
        """Called from another thread, to stop the current job."""

    def close(self) -> None:  # noqa: B027
        """Release the worker."""


def _call_with_precision(function: Callable[[Any], Any], job: Any, x64: bool) -> Any:
    with jax.enable_x64(x64):
        return function(job)


class ThreadWorker(Worker):
    """Compiled code releases the GIL, and threads share the compilation cache."""

    @staticmethod
    def get_default_count() -> int:
        return max(Worker.get_default_count(), jax.local_device_count())

    def run(self, job: Any) -> Any:
        devices = jax.local_devices()
        # Selecting the only device explicitly would miss JAX's compilation cache.
        should_distribute = self._default_device is None and len(devices) > 1
        device = devices[self._index % len(devices)] if should_distribute else None
        with jax.default_device(self._default_device), prefer_cpu(device):
            return _call_with_precision(self._function, job, self._x64)


_installed_function: list[Callable[[Any], Any]] = []
"""The job function in a worker process. It is sent once, so that jobs share compiled code."""


def _install_function(function: Callable[[Any], Any]) -> int:
    _installed_function[:] = [function]
    return os.getpid()


class _WorkerReplacedError(Exception):
    """The job did not start, because it reached a new process that lacks the function."""


def _call_installed_function(job: Any, x64: bool) -> Any:
    if not _installed_function:
        raise _WorkerReplacedError
    return _call_with_precision(_installed_function[0], job, x64)


def _initialize_process(parent_pid: int) -> None:
    """Ignore SIGINT, which the parent handles, and exit when the parent does."""

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    # With psutil, loky replaces a worker that has grown by 300 MB. Here that growth is compiled
    # code, which the next job reuses. loky has no public setting for this.
    loky.process_executor._USE_PSUTIL = False
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch_parent, daemon=True).start()


class ProcessWorker(Worker):
    """A loky pool of one process. In a shared pool, one crash would fail every job."""

    _pool: Any = None
    _pid: int | None = None

    def run(self, job: Any) -> Any:
        try:
            if self._pool is None:
                self._pool = loky.ProcessPoolExecutor(
                    1,
                    initializer=_initialize_process,
                    initargs=(os.getpid(),),
                    env=self._build_environment(),
                )
            while True:
                self._pid = (
                    self._pid or self._pool.submit(_install_function, self._function).result()
                )
                if stop := CURRENT_STOP_REQUEST.get():
                    stop.raise_if_requested()
                try:
                    return self._pool.submit(_call_installed_function, job, self._x64).result()
                except _WorkerReplacedError:
                    self._pid = None
        except loky.BrokenProcessPool as error:
            self.close()
            raise self.make_failure_error(error) from error

    def _build_environment(self) -> dict[str, str]:
        thread_count = str(max(1, self.get_default_count() // self._worker_count))
        defaults = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), thread_count)
        # Otherwise the first worker takes most of a GPU's memory.
        defaults["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        return {name: os.environ.get(name, value) for name, value in defaults.items()}

    def interrupt_job(self) -> None:
        if pid := self._pid:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    def close(self) -> None:
        pool = self._pool
        self._pool = None
        self._pid = None
        if pool is not None:
            # All results have been returned, and a clean interpreter shutdown is slow.
            pool.shutdown(kill_workers=True)


_NO_CLUSTER_MESSAGE = (
    "No Ray cluster was found. Set RAY_ADDRESS, or start one with `ray start --head "
    "--disable-usage-stats`. Even with that flag, Ray queries the cloud metadata services at "
    "169.254.169.254 and metadata.google.internal, and tells usage-stats.ray.io once that "
    "statistics are off. The backend 'processes' needs no cluster."
)


def _connect_to_ray() -> Any:
    ray = import_extra("ray", "ray")
    if not ray.is_initialized():
        with reraise_as_input_error(lambda _: _NO_CLUSTER_MESSAGE, ConnectionError):
            ray.init(address="auto", logging_level="ERROR", log_to_driver=False)
    return ray


class RayWorker(Worker):
    """A task on the cluster that `ray.init` or RAY_ADDRESS names, or that runs on this machine."""

    _task: Any = None

    def __init__(self, function: Callable[[Any], Any], index: int, worker_count: int) -> None:
        super().__init__(function, index, worker_count)
        self._ray = _connect_to_ray()
        self._function_ref = self._ray.put(function)

    @staticmethod
    def get_default_count() -> int:
        return max(1, int(_connect_to_ray().cluster_resources().get("CPU", 1)))

    def run(self, job: Any) -> Any:
        self._task = self._ray.remote(_call_with_precision).remote(
            self._function_ref, job, self._x64
        )
        try:
            return self._ray.get(self._task)
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except self._ray.exceptions.RayError as error:
            raise self.make_failure_error(error) from error

    def interrupt_job(self) -> None:
        if self._task is not None:
            self._ray.cancel(self._task)
