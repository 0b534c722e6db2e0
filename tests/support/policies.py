"""Policies of every architecture, with random parameters, and one episode's observations."""

from dataclasses import replace

import jax
import numpy as np
from gymnasium import spaces

import occupax as ox
from occupax.core.criterion import Criterion
from occupax.core.env_spaces import EnvSpaces
from occupax.policies.base import PolicySpec
from occupax.policies.conversion import Uniform
from occupax.policies.return_table import AccumulatedReturnTable
from tests.support.problems import make_machine_problem

DISCOUNTED = Criterion(0.9)
FINITE_HORIZON = Criterion(1.0, 4)
BOX_SPACE = spaces.Box(np.float32([-1, 100, -np.inf]), np.float32([1, 300, np.inf]))
TUPLE_SPACE = spaces.Tuple([spaces.Discrete(3, start=2), spaces.MultiDiscrete([2, 4])])
DICT_SPACE = spaces.Dict({"a": spaces.Discrete(3, start=-1), "b": spaces.Box(5, 9, (2,))})


def make_random_policy(
    architecture,
    observation_space,
    action_space,
    criterion=DISCOUNTED,
    observes_return=False,
    member_count=None,
):
    spec = PolicySpec(
        architecture,
        EnvSpaces.from_gymnasium(observation_space, action_space),
        criterion,
        observes_return,
    )
    rng = np.random.default_rng(0)
    shape = (member_count,) if member_count else ()
    params = jax.tree.map(
        lambda leaf: leaf + rng.uniform(0, 1, (*shape, *leaf.shape)) * rng.choice([-0.5, 0.5]),
        architecture.init(spec, 0, None),
    )
    observation_space.seed(0)
    weights = member_count and np.full(member_count, 1 / member_count)
    return ox.Policy(spec, params, weights), [observation_space.sample() for _ in range(4)]


def make_labelled_policy():
    model = make_machine_problem().model
    policy = make_random_policy(ox.Table(), model.states.space, model.actions.space)[0]
    spec = replace(policy.spec, env_spaces=model.env_spaces)
    fields = {"action_mask": model.action_mask, "states": model.states, "actions": model.actions}
    return replace(policy, spec=spec, **fields), ["new", "worn", "broken"]


def make_return_table_policy():
    env_spaces = EnvSpaces.from_gymnasium(spaces.Discrete(3), spaces.Discrete(2))
    time, state, accumulated_return = np.array(
        [[0, 1, 1, 1, 2], [0, 1, 1, 2, 1], [0, 0, 1.5, 0, 2]]
    )
    table = np.array([[0.5, 0.5], [1, 0], [0.2, 0.8], [0, 1], [0.9, 0.1]])
    params = AccumulatedReturnTable.build_params(time, state, accumulated_return, table)
    spec = PolicySpec(AccumulatedReturnTable(), env_spaces, DISCOUNTED, True)
    return ox.Policy(spec, params), [0, 1, 0, 1]


DISCRETE_FROM_ONE = spaces.Discrete(3, start=1)
NETWORK = ox.Network((5, 4))
POLICY_FACTORIES = {
    "labelled table": make_labelled_policy,
    "timed table": lambda: make_random_policy(
        ox.Table(), TUPLE_SPACE, spaces.MultiDiscrete([2, 3]), FINITE_HORIZON
    ),
    "mixture of tables": lambda: make_random_policy(
        ox.Table(), DISCRETE_FROM_ONE, DISCRETE_FROM_ONE, FINITE_HORIZON, member_count=3
    ),
    "uniform": lambda: make_random_policy(Uniform(), BOX_SPACE, DISCRETE_FROM_ONE),
    "linear": lambda: make_random_policy(ox.Network(()), DISCRETE_FROM_ONE, DISCRETE_FROM_ONE),
    "network": lambda: make_random_policy(NETWORK, BOX_SPACE, DISCRETE_FROM_ONE, FINITE_HORIZON),
    "network of the reward so far": lambda: make_random_policy(
        NETWORK, TUPLE_SPACE, DISCRETE_FROM_ONE, observes_return=True
    ),
    "mixture of networks": lambda: make_random_policy(
        NETWORK, DICT_SPACE, DISCRETE_FROM_ONE, member_count=2
    ),
    "gaussian": lambda: make_random_policy(NETWORK, BOX_SPACE, spaces.Box(10, 14, (2,))),
    "gaussian and softmax": lambda: make_random_policy(NETWORK, BOX_SPACE, DICT_SPACE),
    "table of the reward so far": make_return_table_policy,
}
