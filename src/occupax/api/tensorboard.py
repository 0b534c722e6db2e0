"""A callback that writes the history for TensorBoard."""

import io
import os
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from occupax._support.errors import reraise_write_errors
from occupax._support.optional_imports import import_extra
from occupax.results.result import Result


class TensorBoard:
    """A callback that logs each column of the training history against the step count.

    Points that the directory already holds are not written again, so a resumed run continues its
    curve. From the first point that differs, the new points supersede the old ones.

    Args:
        folder: The log directory. Use a separate one for each run.

    Attributes:
        every_seconds: The minimum time between writes.

    Raises:
        OccupaxError: If the `tensorboard` extra is not installed.

    Example:
        >>> from pathlib import Path
        >>> import occupax as ox
        >>> callback = ox.TensorBoard("logs")
        >>> result = ox.learn(ox.Problem("FrozenLake-v1"), episodes=20, callback=callback)
        >>> len(list(Path("logs").glob("events.out.tfevents.*")))
        1
    """

    every_seconds = 2.0

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._events = import_extra("tensorboard.compat.proto.event_pb2", "tensorboard")
        self._records = import_extra("tensorboard.summary.writer.record_writer", "tensorboard")
        self._directory = Path(folder).expanduser()
        self._file: Path | None = None
        self._existing_points: dict[int, dict[str, float]] | None = None
        self._last_step = 0

    def __call__(self, result: Result) -> None:
        """Append the rows of `result.history` that are not logged yet."""
        if self._existing_points is None or result.steps < self._last_step:  # Another run starts.
            self._existing_points = _read_points(self._directory)
            self._file = None
            self._last_step = 0
        steps = result.history.get("steps", np.zeros(0))
        tags = result.history.keys() - {"steps"}
        events = []
        for row in np.flatnonzero(steps > self._last_step):
            step = int(steps[row])
            values = {tag: result.history[tag][row] for tag in tags}
            if self._file is None and not _are_equal(values, self._existing_points.get(step, {})):
                events += self._start_file()
            if self._file is not None:
                events.append(self._events.Event(wall_time=time.time(), step=step))
                for tag, value in values.items():
                    events[-1].summary.value.add(tag=tag, simple_value=value)
            self._last_step = step
        self._append_events(events)

    def _start_file(self) -> list[Any]:
        """Name a new event file, and return its first events."""
        self._file = self._directory / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
        # Readers discard earlier points from this step on, such as those logged between the last
        # checkpoint and a crash.
        restart = self._events.Event(wall_time=time.time(), step=self._last_step + 1)
        restart.session_log.status = self._events.SessionLog.START
        return [self._events.Event(wall_time=time.time(), file_version="brain.Event:2"), restart]

    def _append_events(self, events: list[Any]) -> None:
        if self._file is None:
            return
        buffer = io.BytesIO()
        for event in events:
            self._records.RecordWriter(buffer).write(event.SerializeToString())
        # `EventFileWriter` needs closing and runs a thread; this leaves nothing open between calls.
        with reraise_write_errors(self._directory):
            self._directory.mkdir(parents=True, exist_ok=True)
            with self._file.open("ab") as file:
                file.write(buffer.getvalue())


def _read_points(directory: Path) -> dict[int, dict[str, float]]:
    """The scalars that TensorBoard shows for `directory`, by step and tag."""
    if not any(directory.glob("*tfevents*")):
        return {}
    reading = import_extra("tensorboard.backend.event_processing.event_accumulator", "tensorboard")
    accumulator = reading.EventAccumulator(str(directory), {reading.SCALARS: 0}).Reload()
    points: dict[int, dict[str, float]] = defaultdict(dict)
    for tag in accumulator.Tags()[reading.SCALARS]:
        for event in accumulator.Scalars(tag):
            points[event.step][tag] = event.value
    return points


def _are_equal(values: dict[str, float], logged_values: dict[str, float]) -> bool:
    """Whether they agree in float32, which is what event files store."""
    return values.keys() == logged_values.keys() and all(
        np.array_equal(np.float32(value), logged_values[tag], equal_nan=True)
        for tag, value in values.items()
    )
