from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import occupax as ox
from tests.support.policies import POLICY_FACTORIES
from tests.support.problems import make_machine_problem

accumulators = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")


def read_points(directory, **options):
    events = accumulators.EventAccumulator(directory, **options).Reload().Scalars("value")
    return [(event.step, event.value) for event in events]


def test_tensorboard_writes_each_point_of_a_resumed_run_once():
    ox.learn(
        make_machine_problem(),
        "count-plan",
        episodes=15,
        out="run",
        callback=ox.TensorBoard("logs"),
    )
    result = ox.resume("run", make_machine_problem(), episodes=30, callback=ox.TensorBoard("logs"))
    points = read_points("logs", purge_orphaned_data=False)
    assert [step for step, _ in points] == result.history["steps"].tolist()
    assert len(list(Path("logs").iterdir())) == 2


def test_tensorboard_supersedes_points_logged_after_the_last_checkpoint():
    result = ox.Result(POLICY_FACTORIES["linear"]()[0], "")
    for steps, values in (([10, 20, 30], [np.nan, 2, 3]), ([10, 20, 25, 30], [np.nan, 2, 5, 6])):
        history = {"steps": np.array(steps), "value": np.array(values)}
        ox.TensorBoard("logs")(replace(result, history=history, steps=30))
    np.testing.assert_array_equal(read_points("logs"), np.transpose([steps, values]))
    assert len(read_points("logs", purge_orphaned_data=False)) == 5
