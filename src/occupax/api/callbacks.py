"""The user's callbacks, which are invoked after each training iteration."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from occupax._support.errors import InputError
from occupax.results.result import Result

Callback = Callable[[Result], Any]
Callbacks = Callback | Iterable[Callback] | None


class CallbackList:
    """A callback with an attribute `every_seconds` is rate-limited, and called again at the end."""

    def __init__(self, callbacks: Callbacks) -> None:
        if not isinstance(callbacks, Iterable):
            callbacks = [callbacks] if callbacks else []
        self._callbacks = list(callbacks)
        if not all(map(callable, self._callbacks)):
            raise InputError(
                "callback must be a function of the intermediate Result, or a list of them; got "
                f"{self._callbacks!r}."
            )
        self._next_times = [0.0] * len(self._callbacks)

    def invoke_callbacks(self, build_result: Callable[[], Result]) -> bool:
        """Call the callbacks that are due, and return whether any of them requests a stop."""
        now = time.monotonic()
        due_indices = [index for index, due_time in enumerate(self._next_times) if now >= due_time]
        if not due_indices:
            return False
        result = build_result()
        should_stop = False
        for index in due_indices:
            callback = self._callbacks[index]
            self._next_times[index] = now + getattr(callback, "every_seconds", 0)
            should_stop |= _is_true(callback(result))
        return should_stop

    def invoke_final_callbacks(self, result: Result) -> None:
        for callback in self._callbacks:
            if getattr(callback, "every_seconds", 0):
                callback(result)


def _is_true(value: Any) -> bool:
    """Only a boolean stops a run: a callback such as `file.write` returns a count."""
    return value is True or (getattr(value, "dtype", None) == np.bool_ and bool(value))
