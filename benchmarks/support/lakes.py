"""Dense FrozenLake models built from Gymnasium's tables, and the iterates of a run on them."""

from contextlib import closing
from functools import cached_property
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

import occupax as ox
from occupax.sampling.factory import open_sampler
from occupax.task import Budget
from occupax.training.setup import prepare_training, resolve_algorithm

SIGMA = 0.125
FIGURE_DIRECTORY = Path(__file__).parents[2] / "docs" / "figures"


def make_random_lake(size, frozen_fraction, seed):
    desc = generate_random_map(size, frozen_fraction, seed=seed)
    return ox.TabularMDP.from_gymnasium(gymnasium.make("FrozenLake-v1", desc=desc))


class CoveredLake:
    """Σₛ log(λ(s) + σ) on a lake, as a differentiable function of a table of logits."""

    def __init__(self, name, discount, after_end="stay"):
        self.problem = ox.Problem(
            name, ox.LogCoverage(SIGMA), discount=discount, after_end=after_end
        )
        self.discount = discount
        table = gymnasium.make(name).unwrapped.P
        self.transitions = np.zeros((len(table), 4, len(table)))
        for state, actions in table.items():
            for action, outcomes in actions.items():
                for probability, next_state, _, terminated in outcomes:
                    is_counted = after_end == "stay" or not terminated
                    self.transitions[state, action, next_state] += probability * is_counted
        self._occupancy = jax.jit(self.compute_occupancy)
        self._gradient = jax.jit(
            jax.grad(lambda logits: self.compute_utility(self.compute_occupancy(logits)))
        )

    @cached_property
    def optimum(self):
        return ox.solve(self.problem, tolerance=1e-9).value

    def compute_occupancy(self, logits):
        chain = jnp.einsum("sa,san->ns", jax.nn.softmax(logits), self.transitions)
        identity = jnp.eye(len(chain))
        return jnp.linalg.solve(identity - self.discount * chain, identity[0])

    @staticmethod
    def compute_utility(occupancy):
        return jnp.log(occupancy + SIGMA).sum(axis=-1)

    def visits_of(self, tables):
        return _map_in_float64(self._occupancy, tables)

    def values(self, tables):
        return np.log(self.visits_of(tables) + SIGMA).sum(axis=1)

    def gradients(self, tables):
        return _map_in_float64(self._gradient, tables)


def _map_in_float64(function, tables):
    with jax.enable_x64(True):
        return np.array([function(np.asarray(table, float)) for table in tables])


def iterates(problem, algorithm, episodes, seed, policy=None):
    """Yield the trainer and its state after each iteration, with no best-policy selection."""
    with closing(open_sampler(problem)) as sampler:
        trainer, train_state = prepare_training(
            problem, sampler, resolve_algorithm(algorithm), Budget(episodes), seed, policy
        )
        while not trainer.get_stop_reason(train_state):
            train_state = trainer.run_iteration(train_state)
            yield trainer, train_state


def save_figure(figure, name):
    FIGURE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    figure.savefig(FIGURE_DIRECTORY / f"{name}.png", dpi=80)


def print_table(rows):
    """Print `rows` as a Markdown table, with the first as its header."""
    header, *body = rows
    for row in (header, ["---"] * len(header), *body):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
