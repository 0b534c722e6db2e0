"""A script that injects signals and write failures into a run of each algorithm, then SIGKILL."""

import os
import resource
import signal
import sys
import threading
from functools import cache

import pytest

import occupax as ox
from occupax.algorithms import ALGORITHM_REGISTRY
from tests.support.problems import make_lake_problem, make_machine_problem

EPISODES = 200
ALGORITHM_NAMES = list(ALGORITHM_REGISTRY)


@cache
def get_problem(name):
    if name in ("auto", "primal-dual", "reinforce"):
        return make_machine_problem(constraints=[ox.Mean("spend") <= 3])
    return make_lake_problem()


def make_trigger(fraction, action):
    """Return a callback that calls `action` once `fraction` of the episodes have been sampled."""
    return lambda result: action() if result.episodes >= fraction * EPISODES else None


def fill_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000, resource.RLIM_INFINITY))


def inject_faults(algorithm_name):
    problem = get_problem(algorithm_name)
    terminate = make_trigger(0.1, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        ox.learn(
            problem,
            algorithm_name,
            episodes=EPISODES,
            seed=1,
            out=algorithm_name,
            callback=terminate,
        )
    assert 0.1 * EPISODES <= ox.load(algorithm_name).episodes < 0.25 * EPISODES

    with pytest.raises(KeyboardInterrupt):
        ox.resume(
            algorithm_name,
            problem,
            callback=make_trigger(0.25, lambda: os.kill(os.getpid(), signal.SIGINT)),
        )
    assert 0.25 * EPISODES <= ox.load(algorithm_name).episodes < 0.5 * EPISODES

    with pytest.raises(ox.OccupaxError, match="cannot be written"):
        ox.resume(
            algorithm_name, problem, checkpoint_every=7, callback=make_trigger(0.35, fill_disk)
        )
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert not [name for name in os.listdir(algorithm_name) if name.endswith(".partial")]


def run_until_killed():
    """Send SIGKILL while all runs are past halfway and checkpointing frequently."""
    halfway_barrier = threading.Barrier(len(ALGORITHM_NAMES))
    unset_event = threading.Event()

    def resume_run(algorithm_name):
        pending_waits = [halfway_barrier.wait]
        callbacks = [
            make_trigger(0.5, lambda: pending_waits and pending_waits.pop()()),
            make_trigger(0.7, schedule_kill),
        ]
        ox.resume(
            algorithm_name, get_problem(algorithm_name), checkpoint_every=3, callback=callbacks
        )

    def schedule_kill():
        threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGKILL)).start()
        unset_event.wait()

    threading.excepthook = lambda failure: (sys.excepthook(*failure[:3]), os._exit(1))
    for algorithm_name in ALGORITHM_NAMES:
        threading.Thread(target=resume_run, args=(algorithm_name,)).start()


def finish_runs(algorithm_name):
    problem = get_problem(algorithm_name)
    ox.resume(algorithm_name, problem).save(f"{algorithm_name} resumed")
    ox.learn(problem, algorithm_name, episodes=EPISODES, seed=1).save(f"{algorithm_name} unbroken")
    ox.resume(algorithm_name, problem, episodes=EPISODES + 40)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in ALGORITHM_NAMES:
        print(name, file=sys.stderr)
        (finish_runs if sys.argv[1] == "finish" else inject_faults)(name)
    if sys.argv[1] != "finish":
        run_until_killed()
