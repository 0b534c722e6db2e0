import os
import shutil
import signal
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import occupax as ox
from tests.support import fault_injection
from tests.support.problems import (
    MACHINE_CSV,
    Corridor,
    assert_results_equal,
    count_saved_episodes,
    make_lake_problem,
    make_machine_problem,
    wait_until,
)

LEARN = ("learn", "m.csv", "--start", "new", "--discount", 0.9, "--algorithm", "nvrpg")
# A test runner in the background passes on an ignored SIGINT, which a terminal would not.
COMMAND = """import signal, occupax.cli
signal.signal(signal.SIGINT, signal.default_int_handler)
occupax.cli.main()"""


def stop_after(episodes):
    return lambda result: result.episodes >= episodes


def test_resume_recovers_every_algorithm_from_signals_a_full_disk_and_kill(python):
    process = python("-m", "tests.support.fault_injection", "suffer")
    errors = process.communicate()[1]
    assert process.returncode == -signal.SIGKILL, errors
    for case in fault_injection.ALGORITHM_NAMES:
        assert 0.4 < ox.load(case).episodes / fault_injection.EPISODES < 0.9, case
    process = python("-m", "tests.support.fault_injection", "finish")
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    for case in fault_injection.ALGORITHM_NAMES:
        assert_results_equal(ox.load(f"{case} resumed"), ox.load(f"{case} unbroken"))
        assert ox.load(case).episodes == fault_injection.EPISODES + 40, case


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_command_locks_its_directory_and_saves_on_a_signal(signal_number, python, command):
    Path("m.csv").write_text(MACHINE_CSV)
    long_run_flags = ("--episodes", 1e9, "--checkpoint-every", 1000, "--out", "run")
    process = python("-c", COMMAND, *LEARN, *long_run_flags)
    wait_until(lambda: count_saved_episodes("run"), process)
    assert "in use by another run" in command("resume", "run", fails=2)
    assert "in use by another run" in command(*LEARN, "--out", "run", "--overwrite", fails=2)
    process.send_signal(signal_number)
    message = process.communicate()[1]
    assert process.returncode == 128 + signal_number
    saved = count_saved_episodes("run")
    # Far less than the first hundredth of the budget, so it stopped within an iteration.
    assert 1000 <= saved < 1e7
    assert f"saved at episode {saved:,}" in message
    assert "Traceback" not in message
    assert command("resume", "run", "--episodes", saved + 64)["episodes"] == saved + 64


def test_resume_after_a_callback_matches_an_uninterrupted_run():
    algorithm = ox.NVRPG(batch_size=8)
    stopped = ox.learn(
        make_lake_problem(), algorithm, episodes=160, out="run", callback=stop_after(80)
    )
    assert (stopped.episodes, stopped.status) == (80, "the callback asked to stop")
    assert_results_equal(
        ox.resume("run", make_lake_problem()),
        ox.learn(make_lake_problem(), algorithm, episodes=160),
    )


def test_checkpoints_within_an_iteration_do_not_change_the_result(monkeypatch):
    saved_counts = []
    replace = Path.replace

    def replace_and_copy(path, target):
        replace(path, target)
        if target.name == "run.json":
            saved_counts.append(count_saved_episodes("run"))
            if saved_counts[-1] == 600:
                shutil.copytree("run", "copy")

    monkeypatch.setattr(Path, "replace", replace_and_copy)
    arguments = {
        "algorithm": ox.NVRPG(batch_size=8),
        "episodes": 100_000,
        "callback": stop_after(2000),
    }
    ox.learn(make_lake_problem(), **arguments, out="run", checkpoint_every=200)
    monkeypatch.setattr(Path, "replace", replace)
    assert saved_counts == list(range(0, 2001, 200))
    assert_results_equal(
        ox.resume("copy", make_lake_problem(), callback=stop_after(2000)),
        ox.learn(make_lake_problem(), **arguments),
    )


def test_environment_exception_preserves_the_last_checkpoint():
    problem = ox.Problem(lambda: Corridor("fault"), discount=0.9)

    def inject_fault(result):
        if result.episodes >= 50:
            Path("fault").touch()

    with pytest.raises(Exception, match="the simulator is down"):
        ox.learn(
            problem, "nvrpg", episodes=100, out="run", checkpoint_every=10, callback=inject_fault
        )
    assert 40 <= ox.load("run").episodes <= 60
    os.remove("fault")
    result = ox.resume("run", problem)
    assert (result.episodes, result.status) == (100, "the budget is spent")
    assert (np.diff(result.history["episodes"]) > 0).all()


def test_resume_keeps_masks_observed_before_the_checkpoint():
    class MovingStateEnv(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)
        state = 0

        def reset(self, *, seed=None, options=None):
            return self.state, {"action_mask": np.arange(2) == self.state}

        def step(self, action):
            # An unseeded reward, or else `resume` would reject the changed environment.
            return self.state, np.random.default_rng().random(), True, False, self.reset()[1]

    problem = ox.Problem(MovingStateEnv, discount=0.9)
    ox.learn(problem, "nvrpg", episodes=40, out="run", callback=stop_after(20), evaluate=False)
    MovingStateEnv.state = 1
    np.testing.assert_array_equal(ox.resume("run", problem).policy.table(), np.eye(2))


def test_resume_restores_precision_and_requires_custom_policy_code():
    custom_policy = ox.Custom(lambda params, state: params[state], jnp.zeros((16, 4)))
    arguments = {"algorithm": "nvrpg", "episodes": 80, "policy": custom_policy, "evaluate": False}
    with jax.enable_x64(not jax.enable_x64.value):
        ox.learn(make_lake_problem(), **arguments, out="run", callback=stop_after(40))
        uninterrupted = ox.learn(make_lake_problem(), **arguments)
    with pytest.raises(ox.InputError, match="your own code"):
        ox.resume("run", make_lake_problem())
    assert_results_equal(ox.resume("run", make_lake_problem(), policy=custom_policy), uninterrupted)


def test_resume_rejects_another_problem_and_preserves_the_run(command):
    Path("m.csv").write_text(MACHINE_CSV)
    first = command(*LEARN, "--episodes", 80, "--out", "run")
    assert command("resume", "run") == first
    assert "give a larger one" in command("resume", "run", "--episodes", 40, fails=2)
    Path("m.csv").write_text(MACHINE_CSV.replace("4,30", "5,30"))
    assert "differs is the model" in command("resume", "run", "--episodes", 160, fails=2)
    with pytest.raises(ox.InputError, match="differs is the problem"):
        ox.resume("run", make_lake_problem(), episodes=160)
    assert ox.load("run").summary() == first


def test_resume_explains_why_a_run_cannot_be_resumed(command):
    ox.learn(make_lake_problem(), "nvrpg", episodes=80, out="python", callback=stop_after(40))
    assert "made in Python" in command("resume", "python", fails=2)
    Path("p.toml").write_text('env = "FrozenLake-v1"\nutility = "entropy"\ndiscount = 0.9')
    assert command("resume", "python", "--problem", "p.toml")["episodes"] == 80
    ox.solve(make_machine_problem()).save("solved")
    with pytest.raises(ox.InputError, match="no checkpoint"):
        ox.resume("solved", make_machine_problem(), episodes=10)
    assert "does not exist" in command("resume", "nowhere", fails=2)
    assert not Path("nowhere").exists()


def test_resume_evaluates_a_finished_run_again_with_evaluation_steps():
    problem = ox.Problem(Corridor, discount=0.9)
    first = ox.learn(problem, "count-plan", steps=200, out="run")
    second = ox.resume("run", problem, evaluation_steps=5_000)
    assert second.steps == first.steps
    assert second.scoring_steps > 4_000 > first.scoring_steps
    np.testing.assert_array_equal(second.policy.params, first.policy.params)
    assert_results_equal(ox.load("run"), second)


def test_callback_stops_a_run_only_with_a_boolean():
    log = []
    callbacks = [lambda result: log.append(result.episodes) or 12, lambda r: r.steps > np.inf]
    assert (
        ox.learn(make_lake_problem(), "nvrpg", episodes=80, callback=callbacks).episodes
        == log[-1]
        == 80
    )
    stopped = ox.learn(
        make_lake_problem(), "nvrpg", episodes=80, callback=lambda r: np.int64(r.episodes) >= 40
    )
    assert stopped.episodes == 40


def test_command_prints_the_intermediate_result_on_ctrl_c_without_out(command, monkeypatch):
    def raise_interrupt(_, build_result):
        if build_result().episodes >= 40:
            raise KeyboardInterrupt

    Path("m.csv").write_text(MACHINE_CSV)
    monkeypatch.setattr("occupax.api.callbacks.CallbackList.invoke_callbacks", raise_interrupt)
    summary = command(*LEARN, "--episodes", 80, "--policy-csv", "policy.csv", fails=130)
    assert (summary["episodes"], summary["status"]) == (40, "interrupted")
    assert 0 < summary["value"] < 100
    assert "worn,repair" in Path("policy.csv").read_text()


def test_command_writes_the_history_for_tensorboard(command):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    Path("m.csv").write_text(MACHINE_CSV)
    command(*LEARN, "--episodes", 80, "--out", "run", "--tensorboard", "logs")
    events = reader.EventAccumulator("logs").Reload().Scalars("value")
    history = ox.load("run").history
    assert [event.step for event in events] == history["steps"].tolist()
    np.testing.assert_allclose([event.value for event in events], history["value"], rtol=1e-6)
