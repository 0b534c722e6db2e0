"""The default algorithm: its choice of method, and count-plan and natural-pg end to end."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest

import occupax as ox


def compute_relative_gap(problem, result):
    optimal_value = ox.solve(problem).value
    uniform_value = ox.evaluate(problem, "uniform").value
    return (optimal_value - result.value) / (optimal_value - uniform_value)


@pytest.mark.parametrize(
    ("problem", "episodes", "max_gap"),
    [
        (ox.Problem("FrozenLake8x8-v1", ox.LogCoverage(), discount=0.95), 1_000, 0.03),
        (ox.Problem("Taxi"), 100, 0.02),
        (ox.Problem("CliffWalking-v1", horizon=30), 100, 0.01),
        (ox.Problem("FrozenLake-v1", ox.Entropy(), average=True), 10, 0.05),
    ],
    ids=str,
)
def test_auto_selects_count_plan_on_finite_problems(problem, episodes, max_gap):
    result = ox.learn(problem, episodes=episodes)
    assert result.method == "count-plan"
    assert compute_relative_gap(problem, result) < max_gap
    assert not result.notes


def test_count_plan_masks_actions_in_unvisited_states():
    problem = ox.Problem("Taxi")
    table = ox.learn(problem, episodes=3).policy.table()
    assert not table[~problem.model.action_mask].any()


def test_count_plan_returns_a_feasible_policy():
    problem = ox.Problem(
        "FrozenLake-v1", ox.Entropy(), discount=0.95, constraints=[ox.Reward() >= 0.1]
    )
    results = [ox.learn(problem, episodes=3_000, seed=seed) for seed in range(4)]
    assert all(0.1 <= result.constraints[0].use < 0.135 for result in results)
    assert all(result.constraints[0].price > 0 for result in results)


def evaluate_episode_length(env, policy):
    return ox.evaluate(ox.Problem(env, horizon=300), policy, episodes=6).value


def test_natural_pg_solves_cartpole_in_a_few_thousand_steps():
    results = [
        ox.learn(ox.Problem("CartPole-v1"), steps=6_000, seed=seed, evaluate=False)
        for seed in range(3)
    ]
    assert results[0].method == "natural-pg"
    assert (
        np.median(
            [
                evaluate_episode_length(gymnasium.make("CartPole-v1"), result.policy)
                for result in results
            ]
        )
        > 280
    )


def test_natural_pg_is_robust_to_reward_and_observation_scales():
    def make_rescaled_env():
        env = gymnasium.make("CartPole-v1")
        space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
        units = np.array([1e3, 1e-3, 50, 1], np.float32)
        return gymnasium.wrappers.TransformObservation(env, lambda x: (x + 20) * units, space)

    problem = ox.Problem(make_rescaled_env, 1_000 * ox.Reward())
    results = [ox.learn(problem, steps=9_000, seed=seed, evaluate=False) for seed in range(5)]
    assert (
        np.median([evaluate_episode_length(make_rescaled_env, result.policy) for result in results])
        > 270
    )


class Corridor(gymnasium.Env):
    """Sutton and Barto's short corridor: three cells that look alike, the middle one reversed."""

    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.cell = 0
        return 0, {}

    def step(self, action):
        self.cell = max(0, self.cell + (1 if (action == 1) != (self.cell == 1) else -1))
        return 0, -1.0, self.cell == 3, False, {}


class Deposit(gymnasium.Env):
    """The first action costs 1 and pays 5 three steps later, and nothing shows it in between."""

    observation_space = gymnasium.spaces.Discrete(5)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        if self.time == 0:
            self.paid = action
        self.time += 1
        return self.time, self.paid * {1: -1.0, 4: 5.0}.get(self.time, 0), self.time == 4, False, {}


@pytest.mark.parametrize(("env", "low", "high"), [(Corridor, 0.5, 0.68), (Deposit, 0.95, 1)])
def test_count_plan_falls_back_to_natural_pg_under_hidden_state(env, low, high):
    result = ox.learn(ox.Problem(env), steps=30_000, evaluate=False)
    # The corridor's best policy goes right with probability 0.59; any plan on counts never arrives.
    assert low < result.policy.probabilities(0)[1] <= high
    assert any("hides part of the state" in note for note in result.notes)


@pytest.mark.parametrize("env", ["FrozenLake-v1", "CartPole-v1"])
def test_auto_stops_on_convergence_without_a_budget(env):
    problem = ox.Problem(env)
    result = ox.learn(problem)
    assert "improved" in result.status
    assert (
        compute_relative_gap(problem, result) < 0.02
        if env == "FrozenLake-v1"
        else result.value > 97
    )


class Dial(gymnasium.Env):
    """Each step costs the distance between the action and `target`."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,), seed=0)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, target):
        self.target = target

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), -abs(action[0] - self.target), False, False, {}


def test_natural_pg_recovers_from_a_saturated_action_bound():
    def learn_policy(target, policy=None):
        problem = ox.Problem(Dial(target), discount=0.5)
        return ox.learn(problem, steps=12_000, policy=policy, evaluate=False).policy

    saturated_policy = learn_policy(target=5.0)
    assert np.mean([saturated_policy.act([0.5], rng=seed) for seed in range(50)]) > 0.95
    recovered_policy = learn_policy(target=0.0, policy=saturated_policy)
    assert abs(np.mean([recovered_policy.act([0.5], rng=seed) for seed in range(50)])) < 0.1


class Gamble(gymnasium.Env):
    """The second action nearly always pays 1, but loses 1 on average. The first pays nothing."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,), seed=0)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        payout = 1.0 if self.np_random.random() > 0.01 else -200.0
        return self.np_random.random(1, np.float32), action * payout, True, False, {}


def test_natural_pg_does_not_clip_a_rare_large_loss():
    result = ox.learn(ox.Problem(Gamble), steps=20_000, evaluate=False)
    assert result.policy.probabilities([0.5])[1] < 0.3


class TwoBuckets(gymnasium.Env):
    """Each action fills one bucket; the second fills three times as fast."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,), seed=0)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), np.diag([1.0, 3.0])[action], False, False, {}


def test_natural_pg_maximizes_the_minimum_of_a_vector_reward():
    fairness = ox.Utility(jnp.min, lambda step: step.reward, concave=True)
    result = ox.learn(ox.Problem(TwoBuckets, fairness, discount=0.9), steps=15_000)
    first_probability = np.mean(
        [result.policy.probabilities([x])[0] for x in np.linspace(0, 1, 21)]
    )
    # Even odds give 5, and the first action three times in four gives the best, 7.5.
    assert (
        6.8
        < 10 * min(first_probability, 3 * (1 - first_probability))
        == pytest.approx(result.value, abs=0.5)
    )
    assert ox.learn(ox.Problem(TwoBuckets, ox.Entropy()), steps=300, evaluate=False).steps == 300
