"""Defer SIGINT and SIGTERM to the next point at which a run can be checkpointed."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


class Terminated(SystemExit):
    """Raised for SIGTERM. The exit status is 143, as a shell reports for that signal."""

    def __init__(self, code: int = 128 + signal.SIGTERM) -> None:
        super().__init__(code)


@dataclass
class StopRequest:
    """The first stop signal received, and its `time.monotonic()` timestamp."""

    signal: int | None = None
    time: float = 0.0

    def raise_if_requested(self, note: str | None = None) -> None:
        if self.signal is None:
            return
        error = Terminated() if self.signal == signal.SIGTERM else KeyboardInterrupt()
        if note:
            error.add_note(note)
        raise error


CURRENT_STOP_REQUEST: ContextVar[StopRequest | None] = ContextVar("stop request", default=None)
"""Only the main thread receives signals, so a worker thread polls its parent's request."""

# Launchers forward a signal that the whole process group has already received.
_DUPLICATE_SIGNAL_SECONDS = 1.0
_DEFAULT_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


def _has_default_handler(signal_number: int) -> bool:
    """Whether the handler is the default, or the `sys.exit` call that `ray.init` installs."""
    handler = signal.getsignal(signal_number)
    module_name = getattr(handler, "__module__", None) or ""
    return handler is _DEFAULT_HANDLERS[signal_number] or module_name.startswith("ray.")


@contextmanager
def defer_stop_signals(defer: bool = True) -> Iterator[StopRequest]:
    """Defer stop signals until `raise_if_requested`. A repeated signal raises immediately.

    A signal for which the application has installed a handler is left to that handler.
    """
    request = CURRENT_STOP_REQUEST.get() or StopRequest()

    def record_signal(signal_number: int, frame: object) -> None:
        if request.signal is None:
            request.signal = signal_number
            request.time = time.monotonic()
        elif time.monotonic() > request.time + _DUPLICATE_SIGNAL_SECONDS:
            request.raise_if_requested()

    installs_handlers = defer and threading.current_thread() is threading.main_thread()
    previous_handlers = {
        signal_number: signal.getsignal(signal_number)
        for signal_number in _DEFAULT_HANDLERS
        if installs_handlers and _has_default_handler(signal_number)
    }
    token = CURRENT_STOP_REQUEST.set(request)
    for signal_number in previous_handlers:
        signal.signal(signal_number, record_signal)
    try:
        yield request
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        CURRENT_STOP_REQUEST.reset(token)
    request.raise_if_requested()
