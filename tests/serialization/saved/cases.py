"""The runs in the archives of this directory. Only names from the released manual are used."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax

import occupax as ox
from occupax import estimators
from occupax.pytrees import combine

ROWS = [
    ("new", "wait", "new", 0.8, 10.0, 0.0),
    ("new", "wait", "worn", 0.2, 10.0, 0.0),
    ("worn", "wait", "worn", 0.7, 6.0, 0.0),
    ("worn", "wait", "broken", 0.3, 6.0, 0.0),
    ("worn", "repair", "new", 1.0, 4.0, 30.0),
    ("broken", "wait", "broken", 1.0, 0.0, 0.0),
    ("broken", "repair", "worn", 1.0, 0.0, 40.0),
]


def make_machine(utility=None, *, max_spend=None, **criterion):
    model = ox.TabularMDP.from_rows(ROWS, start="new", columns=("reward", "spend"))
    constraints = [] if max_spend is None else [ox.Mean("spend") <= max_spend]
    return ox.Problem(model, utility, constraints=constraints, **criterion or {"discount": 0.8})


def make_entropy_problem():
    return make_machine(ox.Entropy())


def make_constrained_problem():
    return make_machine(max_spend=3)


def make_composite_problem():
    """One term of each built-in utility that a table policy can maximise."""
    episode = ox.Episode(["new", "worn", "new", "new"], ["wait", "repair", "wait"])
    demonstrations = ox.Demonstrations.of([episode])
    return make_machine(
        0.01 * ox.Reward()
        + ox.Entropy(order=2)
        + 0.1 * ox.LogCoverage()
        + ox.Imitation(demonstrations)
        + 0.1 * ox.Design(np.eye(3))
    )


def compute_negative_squared_norm(occupancy):
    return -jnp.sum(occupancy**2)


class Corridor(gymnasium.Env):
    """A Python environment of five cells, with a reward in the last."""

    observation_space = gymnasium.spaces.Discrete(5)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = int(self.np_random.integers(2))
        return self.cell, {}

    def step(self, action):
        self.cell = max(0, self.cell + 2 * int(action) - 1)
        terminated = self.cell == 4
        return self.cell, float(terminated), terminated, False, {"cost": float(action)}


class HiddenCue(Corridor):
    """The reward in cell 2 depends on the previous cell, so the observation is not Markov."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.cell
        return self.cell, {}

    def step(self, action):
        terminated = self.cell == 2
        self.cell += 1 if terminated else 2 - self.cell
        return self.cell, float(terminated and self.cue), terminated, False, {}


class UnseededWalk(gymnasium.Env):
    """Ignores its seed, so each run derives other histogram bins from its first samples."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.position = np.random.default_rng().normal(size=1).astype(np.float32)
        return self.position, {}

    def step(self, action):
        self.position = (self.position + action).astype(np.float32)
        return self.position, 0.0, False, False, {}


class JaxWalk:
    observation_space = gymnasium.spaces.Discrete(4)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, slip_probability=0.1):
        self.slip_probability = slip_probability

    def reset(self, key):
        return {"cell": jnp.int32(0)}, jnp.int32(0)

    def step(self, key, state, action):
        move = jnp.where(jax.random.uniform(key) < self.slip_probability, 0, 2 * action - 1)
        cell = jnp.clip(state["cell"] + move, 0, 3)
        return {"cell": cell}, cell, cell / 3, jnp.bool(False), {}


class AdamState(NamedTuple):
    params: object
    moments: object


@ox.pytree
class AdamPG(ox.Algorithm):
    name = "adam-pg"

    learning_rate: float = 0.03

    def init(self, task, params, key):
        return AdamState(params, optax.scale_by_adam().init(params))

    def request(self, task, state):
        return ox.Request(state.params, episodes=8)

    def step(self, task, state, trajectory):
        reward = task.slope(estimators.occupancy(task, trajectory))
        gradient = estimators.gradient(task, trajectory, state.params, reward)
        direction, moments = optax.scale_by_adam().update(gradient, state.moments)
        return AdamState(combine((1, state.params), (self.learning_rate, direction)), moments)


@dataclass(frozen=True)
class Case:
    make_problem: Callable[[], ox.Problem]
    algorithm: Any
    episodes: int = 200
    policy: Any = None
    user_code: dict[str, Any] = field(default_factory=dict)
    """The keywords that `resume` needs besides the problem."""


_NETWORK = ox.Network((4,))
_NATURAL_PG = ox.NaturalPG(fragment=64, memory=2, critic_features=8)
_CUSTOM_POLICY = ox.Custom(lambda params, state: params[state], np.zeros((4, 2)))
_CUSTOM_FEATURES = ox.LinearPG(features=lambda state: jnp.stack([1.0, state, state**2]))

CASES = {
    "auto": Case(make_constrained_problem, "auto"),
    "count-plan": Case(make_composite_problem, "count-plan"),
    "count-plan-cvar": Case(
        lambda: make_machine(ox.CVaR(0.5, of="return"), horizon=3), "count-plan"
    ),
    "count-plan-mean-variance": Case(
        lambda: make_machine(ox.MeanVariance(0.1, of="step")), "count-plan"
    ),
    "count-plan-fallback": Case(lambda: ox.Problem(HiddenCue, discount=0.8), "count-plan", 2_000),
    "count-plan-python-env": Case(
        lambda: ox.Problem(Corridor, discount=0.8, constraints=[ox.Total("cost") <= 3]), "auto"
    ),
    "count-plan-lake": Case(
        lambda: ox.Problem("FrozenLake-v1", ox.Entropy(), discount=0.8), "auto"
    ),
    "natural-pg-constrained": Case(make_constrained_problem, _NATURAL_PG, 400, _NETWORK),
    "natural-pg-unseeded-env": Case(
        lambda: ox.Problem(UnseededWalk, ox.Entropy(), horizon=5), _NATURAL_PG, 200, _NETWORK
    ),
    # An iteration is 20 episodes here, so the checkpoint falls inside one.
    "nvrpg-constrained": Case(make_constrained_problem, ox.NVRPG(batch_size=8), 2_000),
    "nvrpg-user-code": Case(
        lambda: ox.Problem(JaxWalk(), compute_negative_squared_norm, discount=0.8),
        "nvrpg",
        policy=_CUSTOM_POLICY,
        user_code={"policy": _CUSTOM_POLICY},
    ),
    "linear-pg": Case(
        make_entropy_problem, _CUSTOM_FEATURES, user_code={"algorithm": _CUSTOM_FEATURES}
    ),
    "pg-oma": Case(
        lambda: ox.Problem("MountainCar-v0", ox.Entropy(), discount=0.8),
        ox.PGOMA(model=ox.GaussianMixture(2)),
        policy=_NETWORK,
    ),
    "tsivr-pg": Case(make_entropy_problem, "tsivr-pg"),
    "maxent": Case(make_entropy_problem, "maxent"),
    "maxent-mixture": Case(make_entropy_problem, ox.MaxEnt(rounds=4), 600, "linear"),
    "primal-dual": Case(make_constrained_problem, "primal-dual"),
    "primal-dual-mixture": Case(make_constrained_problem, ox.PrimalDual(rounds=4), 600, "linear"),
    "variational-pg": Case(make_entropy_problem, "variational-pg"),
    "reinforce": Case(make_constrained_problem, "reinforce"),
    "user-algorithm": Case(make_entropy_problem, AdamPG(learning_rate=0.05)),
}

SWEEPS = {
    "table": make_constrained_problem,
    "python-env": lambda: ox.Problem(Corridor, discount=0.8),
    "user-utility": lambda: make_machine(compute_negative_squared_norm),
}
COMMAND = "learn FrozenLake-v1 --utility entropy --discount 0.8 --episodes 100"


def run_sweep(problem, output_directory, **changes):
    arguments = {"vary": {"noise": [0.1, 0.3]}, "seeds": 2, "episodes": 60} | changes
    return ox.sweep(
        problem, "count-plan", out=output_directory, workers=1, backend="threads", **arguments
    )
