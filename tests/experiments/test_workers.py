import os
import time

import pytest

import occupax as ox
from occupax.experiments.job_pool import iterate_outcomes
from tests.support.problems import Corridor


def test_worker_is_not_replaced_after_memory_growth():
    pytest.importorskip("psutil")
    retained = []

    def run_job(index):
        if index == 0:
            retained.append(b"x" * 320_000_000)
            time.sleep(1.1)  # loky measures memory at most once a second.
        return os.getpid()

    pids = [pid for _, pid in iterate_outcomes(run_job, range(3), workers=1, isolated=True)]
    assert isinstance(pids[0], int)
    assert pids == pids[:1] * 3


@pytest.mark.filterwarnings("ignore:A worker stopped")
def test_worker_replacement_loses_no_job():
    pytest.importorskip("psutil")

    def run_job(index):
        from joblib.externals.loky import process_executor

        # Make loky replace this worker after its next memory check.
        process_executor._USE_PSUTIL = index < 2
        process_executor._MAX_MEMORY_LEAK_SIZE = -(2**40)
        process_executor._MEMORY_LEAK_CHECK_DELAY = -1
        return index, os.getpid()

    results = [
        result for _, result in iterate_outcomes(run_job, range(4), workers=1, isolated=True)
    ]
    assert [index for index, _ in results] == [0, 1, 2, 3]
    assert results[0][1] != results[-1][1]


def test_learn_seeds_and_compare_pass_on_evaluation_steps():
    problem = ox.Problem(Corridor(), discount=0.9)
    options = {"steps": 300, "evaluation_steps": 1_500, "workers": 1, "seeds": 1}
    (result,) = ox.learn_seeds(problem, "count-plan", **options)
    comparison = ox.compare(problem, "count-plan", points=1, **options)
    assert result.scoring_steps == comparison.results["count-plan"][0].scoring_steps > 1_000
