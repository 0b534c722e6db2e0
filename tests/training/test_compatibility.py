"""Each algorithm accepts the problems that its theory covers, and rejects others by name."""

import gymnasium
import pytest

import occupax as ox

ALGORITHM_NAMES = ["reinforce", "tsivr-pg", "variational-pg", "maxent", "primal-dual"]
CONCAVE_ALGORITHM_NAMES = ["variational-pg", "maxent", "primal-dual"]
LAKE = "FrozenLake-v1"


class TwoArmedBandit(gymnasium.Env):
    """The second arm has reward 1, and terminates the episode."""

    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action), bool(action), False, {}


@pytest.mark.parametrize("name", ALGORITHM_NAMES)
def test_learn_solves_a_python_environment_within_the_budget(name):
    result = ox.learn(ox.Problem(TwoArmedBandit(), discount=0.5), name, steps=600, evaluate=False)
    assert 500 < result.steps <= 600
    assert result.policy.table()[0, 1] > 0.9


@pytest.mark.parametrize(
    ("name", "utility", "expected_name"),
    [
        ("reinforce", ox.Entropy(), "entropy"),
        ("reinforce", ox.Mean("reward"), r"mean\(reward\)"),
        *[(name, -1 * ox.Entropy(), "entropy") for name in CONCAVE_ALGORITHM_NAMES],
        *[(name, ox.MeanVariance(1, of="step"), "variance") for name in CONCAVE_ALGORITHM_NAMES],
        ("maxent", lambda visits: visits[0, 0] ** 3, "concave=True"),
    ],
)
def test_learn_rejects_an_unsupported_utility(name, utility, expected_name):
    with pytest.raises(ox.InputError, match=f"{name} needs a .*{expected_name}"):
        ox.learn(ox.Problem(LAKE, utility, discount=0.8), name, episodes=100)


@pytest.mark.parametrize(
    ("name", "constraint", "message"),
    [
        ("reinforce", ox.Entropy() >= 1, "linear constraints, and entropy >= 1"),
        ("primal-dual", ox.Entropy() <= 2, "convex constraints, and entropy <= 2"),
        ("maxent", ox.Reward() >= 0.1, "primal-dual"),
    ],
)
def test_learn_rejects_an_unsupported_constraint(name, constraint, message):
    with pytest.raises(ox.InputError, match=message):
        ox.learn(ox.Problem(LAKE, constraints=[constraint]), name, episodes=100)


@pytest.mark.parametrize("name", ALGORITHM_NAMES)
def test_learn_rejects_the_long_run_average_with_a_parametric_policy(name):
    with pytest.raises(ox.InputError, match=f"{name} .*long-run"):
        ox.learn(ox.Problem(LAKE, average=True), name, episodes=100, policy="linear")


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (ox.Reinforce(step_size=0.1, learning_rate=0.1), "not both"),
        (ox.Reinforce(learning_rate=-1), "learning_rate"),
        (ox.Reinforce(batch_size=0), "batch_size"),
        (ox.TSIVRPG(radius=0), "radius"),
        (ox.TSIVRPG(epoch_length=1.5), "epoch_length"),
        (ox.VariationalPG(dual_step_size=2), "dual_step_size"),
        (ox.MaxEnt(step_size=2), "at most 1"),
        (ox.MaxEnt(rounds=0), "rounds"),
        (ox.MaxEnt(policy_step_size=0.1), "would do nothing"),
        (ox.PrimalDual(cost_player="leder"), "Did you mean 'leader'"),
        (ox.PrimalDual(margin=-1), "margin"),
    ],
)
def test_learn_error_names_an_invalid_setting(algorithm, message):
    with pytest.raises(ox.InputError, match=message):
        ox.learn(ox.Problem(LAKE), algorithm, episodes=100)
