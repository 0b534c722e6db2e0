"""`num_envs`, the choice of the sampling loop, and buffer donation."""

from contextlib import closing
from functools import partial
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import occupax as ox
from occupax.pytrees import static
from occupax.sampling.factory import open_sampler
from occupax.task import Budget
from occupax.training.setup import prepare_training

make_python_lake = partial(gymnasium.make, "FrozenLake-v1")


class RecorderState(NamedTuple):
    params: object
    step_counts: object
    update_count: object
    key: object


@ox.pytree
class Recorder(ox.Algorithm):
    """Writes the size of each batch to a buffer."""

    name = "recorder"

    episodes: int | None = static(default=None)
    steps: int | None = static(default=None)
    num_envs: int | None = static(default=None)
    capacity: int = static(default=1_000)

    def init(self, task, params, key):
        return RecorderState(params, jnp.zeros(self.capacity), jnp.int32(0), jax.random.key(0))

    def request(self, task, state):
        return ox.Request(state.params, self.episodes, self.steps, 2, num_envs=self.num_envs)

    def step(self, task, state, trajectory):
        step_counts = state.step_counts.at[state.update_count].set(trajectory.step_count)
        return state._replace(step_counts=step_counts, update_count=state.update_count + 1)


def prepare_run(env, algorithm):
    problem = ox.Problem(env, ox.Entropy(), discount=0.9)
    return prepare_training(
        problem, open_sampler(problem), algorithm, Budget(steps=10_000), 0, None
    )


@pytest.mark.parametrize(
    ("algorithm", "num_envs", "is_vectorized"),
    [
        (Recorder(episodes=7), 7, False),
        (Recorder(episodes=7, num_envs=3), 3, True),
        (Recorder(steps=14, num_envs=7), 7, True),
    ],
)
def test_compiled_run_samples_whole_batches_with_num_envs_copies(
    algorithm, num_envs, is_vectorized
):
    trainer, initial_state = prepare_run("FrozenLake-v1", algorithm)
    assert trainer.execution_mode.num_envs == num_envs
    assert trainer.execution_mode.is_vectorized == is_vectorized
    state = trainer.run_iteration(initial_state).algorithm_state
    assert isinstance(state.step_counts, jax.Array)
    # No episode of the lake terminates at its first step.
    assert set(np.asarray(state.step_counts)[: int(state.update_count)]) == {14}


def test_python_sampler_opens_num_envs_copies():
    trainer, initial_state = prepare_run(make_python_lake, Recorder(steps=15, num_envs=5))
    with closing(trainer.sampler):
        trainer.run_iteration(initial_state)
        assert len(trainer.sampler.vector_env.envs) == 5


def test_prepare_rejects_zero_envs():
    with pytest.raises(ox.InputError, match="num_envs"):
        prepare_run("FrozenLake-v1", Recorder(steps=14, num_envs=0))


@pytest.mark.filterwarnings("error:.*donated")
@pytest.mark.parametrize("env", ["FrozenLake-v1", make_python_lake])
def test_donation_leaves_earlier_train_states_intact(env):
    trainer, initial_state = prepare_run(env, Recorder(episodes=7, capacity=2**18))
    with closing(trainer.sampler):
        assert trainer.execution_mode.donates_state
        first = trainer.run_iteration(initial_state)
        second = trainer.run_iteration(first)
    update_counts = [
        int(train_state.algorithm_state.update_count)
        for train_state in (initial_state, first, second)
    ]
    assert 0 == update_counts[0] < update_counts[1] < update_counts[2]
    for train_state, update_count in zip(
        (initial_state, first, second), update_counts, strict=True
    ):
        assert np.asarray(train_state.algorithm_state.step_counts).sum() == 14 * update_count
        assert jax.random.key_data(train_state.algorithm_state.key).shape == (2,)
