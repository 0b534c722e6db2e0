"""count-plan and the games on an empirical model: exploration, margins, size and invariance."""

import tracemalloc

import gymnasium
import jax
import numpy as np
import pytest

import occupax as ox
from benchmarks.algorithms.deep_exploration import make_deep_sea, make_lock, make_river_swim
from occupax.algorithms.model_based.counts import SignalStatistics
from occupax.results.saved_run import read_run
from tests.serialization.saved.archives import ARCHIVES, extract_archive

CONVERGED = "no longer improved"


@pytest.mark.parametrize(
    ("problem", "steps", "expected"),
    [
        (ox.Problem(make_lock(40)), None, 100 * 0.99**39 / 0.01),
        (ox.Problem(make_lock(100)), 100_000, 100 * 0.99**99 / 0.01),
        # The reward lies past the 66 steps at which this discount truncates a rollout.
        (ox.Problem(make_lock(75), discount=0.9), 60_000, 100 * 0.9**74 / 0.1),
        (ox.Problem(make_deep_sea(30)), None, 0.99**29 - (1 - 0.99**30) / 30),
        (ox.Problem(make_river_swim(50), average=True), None, 9 / 35),
    ],
    ids=["lock-40", "lock-100", "lock-past-rollout", "deep-sea-30", "river-swim-50"],
)
def test_count_plan_reaches_a_distant_reward(problem, steps, expected):
    result = ox.learn(problem, steps=steps)
    assert result.value == pytest.approx(expected, rel=1e-6)
    assert steps or CONVERGED in result.status


def test_maxent_reaches_a_distant_reward():
    result = ox.learn(ox.Problem(make_lock(40)), "maxent", episodes=200)
    # Policies from before the reward was found keep some of the mixture's weight.
    assert result.value > 0.8 * 100 * 0.99**39 / 0.01


class RareState(gymnasium.Env):
    """Action 1 pays 1. One step in 4,000 enters state 1, whose actions are recorded."""

    observation_space = gymnasium.spaces.Discrete(2)
    action_space = gymnasium.spaces.Discrete(12)

    def __init__(self):
        self.step_count = 0
        self.rare_actions = set()

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        if self.state == 1:
            self.rare_actions.add(int(action))
        self.step_count += 1
        self.state = int(self.step_count % 4_000 == 10)
        return self.state, float(action == 1), False, False, {}


def test_count_plan_does_not_converge_while_a_reachable_pair_is_untried():
    env = RareState()
    result = ox.learn(ox.Problem(env), evaluate=False)
    assert CONVERGED in result.status
    assert len(env.rare_actions) == 12


class Counter(gymnasium.Env):
    """The observation counts the steps, and action 1 pays 1."""

    observation_space = gymnasium.spaces.Discrete(100)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return self.time, float(action), False, False, {}


@pytest.mark.parametrize(
    "problem",
    [ox.Problem(gymnasium.wrappers.TimeLimit(Counter(), 8)), ox.Problem(Counter(), horizon=8)],
    ids=["time-limit", "horizon"],
)
def test_count_plan_converges_when_untried_pairs_are_unreachable(problem):
    result = ox.learn(problem, evaluate=False, callback=lambda result: result.steps > 40_000)
    assert CONVERGED in result.status


class RandomJumps(gymnasium.Env):
    """Every step leads to a random state. Action 1 pays 1, and costs 1 in odd states."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, state_count):
        self.observation_space = gymnasium.spaces.Discrete(state_count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_state(), {}

    def sample_state(self):
        self.state = int(self.np_random.integers(self.observation_space.n))
        return self.state

    def step(self, action):
        cost = float(action * (self.state % 2))
        return self.sample_state(), float(action), False, False, {"cost": cost}


@pytest.mark.parametrize(
    ("algorithm", "state_count", "steps", "tolerance"),
    [
        ("auto", 100_000, 20_000, 1e-6),
        ("auto", 1_000, 3_000, 1e-6),
        ("maxent", 100_000, 2_000, 0.01),
    ],
)
def test_learn_generalizes_to_unvisited_states(algorithm, state_count, steps, tolerance):
    problem = ox.Problem(RandomJumps(state_count), discount=0.9)
    table = ox.learn(problem, algorithm, steps=steps, evaluate=False).policy.table()
    assert 10 * table[:, 1].mean() == pytest.approx(10, abs=tolerance)


def test_count_plan_meets_a_constraint_in_unvisited_states():
    problem = ox.Problem(RandomJumps(100_000), discount=0.9, constraints=[ox.Mean("cost") <= 0.2])
    table = ox.learn(problem, steps=2_000, evaluate=False).policy.table()
    assert 0.13 < table[1::2, 1].mean() / 2 <= 0.2


def test_count_plan_allocates_few_tables_of_the_declared_size():
    state_count = 1_000_000
    problem = ox.Problem(RandomJumps(state_count), discount=0.9)
    ox.learn(problem, steps=100, evaluate=False)  # Compiles outside the measurement.
    tracemalloc.start()
    try:
        ox.learn(problem, steps=300, evaluate=False)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # The starting policy, the behaviour policy and the returned policy are dense tables.
    assert peak_bytes < 6 * state_count * 2 * 8


@pytest.mark.parametrize(("algorithm", "seed_count"), [("auto", 20), ("primal-dual", 5)])
def test_learn_meets_a_constraint_on_a_rare_cost(algorithm, seed_count):
    rows = [
        ("s", "fast", "s", 0.99, 1.0, 0.0),
        ("s", "fast", "s", 0.01, 1.0, 1.0),
        ("s", "slow", "s", 1.0, 0.5, 0.0),
    ]
    model = ox.TabularMDP.from_rows(rows, start="s", columns=("reward", "cost"))
    problem = ox.Problem(model, constraints=[ox.Mean("cost") <= 0.002])
    results = [
        ox.learn(problem, algorithm, steps=10_000, seed=seed, evaluate=False)
        for seed in range(seed_count)
    ]
    costs = np.array([0.01 * result.policy.probabilities("s")[0] for result in results])
    assert np.count_nonzero(costs > 0.002) <= seed_count // 20
    assert np.median(costs) > 0.001


def test_signal_statistics_match_numpy_after_merging():
    values = 1e6 + np.random.default_rng(0).normal(size=(9, 2))
    groups = SignalStatistics.from_samples(values).merge_groups(np.ones(9), np.array([0, 2, 8]))
    merged = groups.merge_groups(np.array([2.0, 6.0, 1.0]), np.array([0]))
    expected = [values.mean(0), values.var(0), values.min(0), values.max(0)]
    np.testing.assert_allclose(np.concatenate(jax.tree.leaves(merged)), expected, rtol=1e-9)


# MaxEnt's mixture keeps some weight on the policies from before the reward was found.
@pytest.mark.parametrize(("algorithm", "min_probability"), [("auto", 0.999), ("maxent", 0.5)])
def test_learn_ignores_a_reward_offset_in_river_swim(algorithm, min_probability):
    problem = ox.Problem(make_river_swim(6, offset=10_000.0))
    for seed in range(2):
        result = ox.learn(problem, algorithm, steps=10_000, seed=seed, evaluate=False)
        assert (result.policy.table()[:, 1] > min_probability).all()
        assert not result.notes


def make_random_problem(seed, has_constraint, reward_scale=1.0, cost_scale=1.0, offset=0.0):
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.ones(3), size=(3, 2))
    reward = np.sort(rng.random((3, 2)))
    cost = np.sort(rng.random((3, 2)))
    model = ox.TabularMDP.from_arrays(
        transitions, reward_scale * reward + offset, signals={"cost": cost_scale * cost}, start=0
    )
    constraints = [ox.Mean("cost") <= cost_scale * cost.mean()] * has_constraint
    return ox.Problem(model, discount=0.9, constraints=constraints)


@pytest.mark.parametrize(
    ("algorithm", "has_constraint", "steps"),
    [
        ("count-plan", False, None),
        ("count-plan", True, 400),
        (ox.MaxEnt(rounds=10), False, 1_000),
        (ox.PrimalDual(rounds=10), True, 1_000),
    ],
    ids=["count-plan", "count-plan-constrained", "maxent", "primal-dual"],
)
def test_learn_is_invariant_to_signal_scale_and_reward_offset(algorithm, has_constraint, steps):
    random_scales = 10 ** np.random.default_rng(0).uniform(-9, 9, 2)
    transformations = [(1e-9, 1e9), (1e9, 1e-9), random_scales, (1.0, 1.0, 1_000.0)]
    expected, *results = (
        ox.learn(make_random_problem(0, has_constraint, *transformation), algorithm, steps=steps)
        for transformation in [(), *transformations]
    )
    for result in results:
        np.testing.assert_allclose(result.policy.table(), expected.policy.table(), atol=0.01)
        assert (result.status, result.steps, result.notes) == (
            expected.status,
            expected.steps,
            expected.notes,
        )
        assert [report.met for report in result.constraints] == [
            report.met for report in expected.constraints
        ]


def test_migration_keeps_a_released_plan_and_its_counts(tmp_path):
    run_directory = extract_archive(ARCHIVES[0], tmp_path) / "finished" / "count-plan-lake"
    run = read_run(run_directory)
    state = run.read_checkpoint_entry("train_state").fields["algorithm_state"].fields
    counts = state["counts"].fields
    table = state["plan"].fields["action_probabilities"].fields
    expected = ox.load(run_directory).policy.table()[counts["states"]]
    np.testing.assert_allclose(table["rows"], expected, atol=1e-9)
    assert counts["start_counts"].sum() == counts["start_counts"][0] > 0
    assert counts["outcome_counts"].sum() == state["step_count"]
