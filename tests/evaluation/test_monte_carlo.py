"""Late rewards, step limits and constraint verdicts in evaluation by samples."""

import gymnasium
import numpy as np
import pytest

import occupax as ox
from benchmarks.evaluation.intervals import Stepped, machine
from occupax.envs.jax.protocol import TabularEnvironment
from occupax.serialization.migrations.constraint_reports import extend_result
from occupax.serialization.records import Record
from tests.serialization.saved.archives import ARCHIVES, extract_archive

LATE_VALUE = -(1 - 0.9**69) / 0.1 + 10_000 * 0.9**69


class LateReward(gymnasium.Env):
    """Pays -1, until it terminates with `reward` at step `last_step`, with this probability."""

    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, last_step=70, reward=10_000.0, probability=1.0):
        self.last_step = last_step
        self.reward = reward
        self.probability = probability
        self.step_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        self.step_count += 1
        terminated = self.time == self.last_step and self.np_random.random() < self.probability
        return 0, self.reward if terminated else -1.0, terminated, False, {}


class Ramp(gymnasium.Env):
    """A continuing task whose reward rises for ever, so that no average settles."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    step_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        self.step_count += 1
        return self.np_random.random(1, np.float32), np.log(self.time), False, False, {}


def interval_contains(interval, value):
    return interval[0] <= value <= interval[1]


def make_cost_model(*rows):
    """One action; rows are (state, next state, probability, cost). The reward is the cost."""
    rows = [
        (state, 0, next_state, probability, cost, cost)
        for state, next_state, probability, cost in rows
    ]
    return ox.TabularMDP.from_rows(rows, start=0, columns=("reward", "cost"))


@pytest.mark.parametrize("episodes", [None, 3, 100])
@pytest.mark.parametrize(("last_step", "reward"), [(70, 1e4), (200, 1e10)])
def test_evaluate_includes_a_late_reward(last_step, reward, episodes):
    weight = 0.9 ** (last_step - 1)
    expected = -(1 - weight) / 0.1 + reward * weight
    problem = ox.Problem(LateReward(last_step, reward), discount=0.9)
    result = ox.evaluate(problem, "uniform", episodes=episodes)
    assert result.value == pytest.approx(expected, rel=1e-6)
    assert interval_contains(result.interval, expected)


def test_evaluate_covers_a_random_late_reward():
    problem = ox.Problem(LateReward(probability=0.5), discount=0.9)
    expected = (LATE_VALUE - 10) / 2
    results = [ox.evaluate(problem, "uniform", episodes=80, seed=seed) for seed in range(20)]
    assert sum(interval_contains(result.interval, expected) for result in results) >= 17
    assert np.mean([result.value for result in results]) == pytest.approx(expected, abs=0.75)


def test_evaluate_includes_a_late_reward_when_other_episodes_are_truncated():
    class SometimesTruncated(LateReward):
        def step(self, action):
            _, reward, terminated, _, info = super().step(action)
            truncated = self.time == 10 and self.np_random.random() < 0.5
            return self.time, reward, terminated, truncated, info

    env = SometimesTruncated()
    env.observation_space = gymnasium.spaces.Discrete(71)
    result = ox.evaluate(ox.Problem(env, discount=0.9), "uniform", episodes=200)
    assert interval_contains(result.interval, LATE_VALUE)
    assert np.ptp(result.interval) < 6


def test_evaluate_states_the_steps_that_an_average_covers():
    model = make_cost_model((0, 0, 1, 2))
    result = ox.evaluate(
        ox.Problem(TabularEnvironment.from_model(model), average=True), "uniform", episodes=4
    )
    assert "covers steps 800 to 4,000 of each rollout" in str(result)
    limited = gymnasium.wrappers.TimeLimit(Stepped(model), 50)
    result = ox.evaluate(ox.Problem(limited, average=True), "uniform", episodes=4)
    assert "rollouts of at most 50 steps" in str(result)


@pytest.mark.parametrize(
    "criterion", [{"average": True}, {"discount": 0.9999}, {"discount": 0.99}, {"horizon": 700}]
)
@pytest.mark.parametrize("steps", [500, 6_000])
def test_evaluate_keeps_to_its_steps(criterion, steps):
    env = Ramp()
    result = ox.evaluate(ox.Problem(env, **criterion), "uniform", steps=steps)
    assert 0.5 * steps < result.scoring_steps == env.step_count <= 1.05 * steps
    # 500 steps hold at most one rollout of the length that these criteria need.
    has_interval = steps > 500 and criterion != {"discount": 0.9999}
    assert np.isfinite(result.interval).all() == has_interval
    assert ("There is no interval" in str(result)) != has_interval


def test_evaluate_covers_the_value_within_few_steps():
    model = machine(0.1)
    expected = ox.evaluate(ox.Problem(model, discount=0.95), "uniform").value
    problem = ox.Problem(Stepped(model), discount=0.95)
    intervals = [ox.evaluate(problem, "uniform", steps=800, seed=s).interval for s in range(40)]
    assert np.isfinite(intervals).all()
    assert sum(interval_contains(interval, expected) for interval in intervals) >= 34


@pytest.mark.parametrize("criterion", [{"average": True}, {"discount": 0.999}])
def test_learn_evaluates_within_its_budget(criterion):
    env = LateReward(probability=0)
    result = ox.learn(ox.Problem(env, **criterion), steps=2_000)
    assert env.step_count - result.steps == result.scoring_steps <= 2_000
    assert "evaluation_steps=" in str(result)


def test_learn_spends_the_requested_evaluation_steps(tmp_path):
    problem = ox.Problem(LateReward(), discount=0.9)
    result = ox.learn(problem, steps=300, evaluation_steps=5_000, out=tmp_path / "run")
    assert 4_500 < result.scoring_steps < 5_250
    assert interval_contains(result.interval, LATE_VALUE)
    assert 4_500 < ox.resume(tmp_path / "run", problem, steps=600).scoring_steps < 5_250
    with pytest.raises(ox.InputError, match="evaluate=False"):
        ox.learn(problem, steps=300, evaluate=False, evaluation_steps=5_000)


def test_met_is_false_for_an_estimate_past_the_bound():
    env = TabularEnvironment.from_model(make_cost_model((0, 0, 0.5, 0), (0, 0, 0.5, 1)))
    problem = ox.Problem(env, discount=0.9, constraints=ox.Mean("cost") <= 0.5)
    results = [ox.evaluate(problem, "uniform", episodes=40, seed=seed) for seed in range(8)]
    reports = [result.constraints[0] for result in results]
    assert {report.met for report in reports} == {True, False}
    for report in reports:
        assert report.met == (report.use <= 0.5)
        assert ("straddles the bound" in str(report)) == interval_contains(report.interval, 0.5)


@pytest.mark.parametrize("episodes", [None, 20])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_met_uses_the_scale_of_the_constraint(scale, episodes):
    cost = ox.Mean("cost")
    expected = [
        (cost <= scale * 1e-8, False),
        (cost <= 0, False),
        (cost <= scale * 8.9999e-7, False),
        (cost <= scale * 9e-7, True),
        (cost >= scale * 9e-7, True),
        (cost - scale * 9e-7 <= 0, True),
        (cost - scale * 9e-7 >= 0, True),
    ]
    constraints, verdicts = zip(*expected, strict=True)
    problem = ox.Problem(make_cost_model((0, 0, 1, scale * 9e-7)), constraints=constraints)
    result = ox.evaluate(problem, "uniform", episodes=episodes)
    assert tuple(report.met for report in result.constraints) == verdicts


@pytest.mark.parametrize("criterion", [{"discount": 0.9}, {"average": True}])
def test_evaluate_is_equivariant_to_the_scale_of_a_signal(criterion):
    def evaluate_scaled(scale):
        # The average drifts for hundreds of steps, so the first trial length is rejected.
        rows = [(0, 0, 0.995, 0), (0, 1, 0.005, 0), (1, 1, 0.5, scale), (1, 1, 0.5, 3 * scale)]
        env = TabularEnvironment.from_model(make_cost_model(*rows))
        problem = ox.Problem(env, constraints=ox.Mean("cost") <= 0.1 * scale, **criterion)
        result = ox.evaluate(problem, "uniform", steps=100_000)
        report = result.constraints[0]
        numbers = np.array([result.value, *result.interval, report.use, *report.interval]) / scale
        return numbers, (result.notes, result.scoring_steps, report.met, report.straddles_bound)

    expected_numbers, expected_verdicts = evaluate_scaled(1.0)
    for scale in (1e-9, 1e-15, 1e9):
        numbers, verdicts = evaluate_scaled(scale)
        assert numbers == pytest.approx(expected_numbers, rel=1e-4)
        assert verdicts == expected_verdicts


def test_evaluate_continues_truncated_rollouts_at_any_scale_of_observations():
    class Alternating(gymnasium.Env):
        """The first coordinate tells the reward. The second is noise."""

        observation_space = gymnasium.spaces.Box(0, 1, (2,))
        action_space = gymnasium.spaces.Discrete(1)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.time = 0
            return np.float32([0, self.np_random.random()]), {}

        def step(self, action):
            self.time += 1
            observation = np.float32([1e-15 * (self.time % 2), self.np_random.random()])
            return observation, float(self.time % 2), False, self.time == 3, {}

    result = ox.evaluate(ox.Problem(Alternating(), discount=0.5), "uniform", episodes=200)
    assert result.value == pytest.approx(1 / (1 - 0.25), rel=1e-4)


@pytest.mark.parametrize(
    ("criterion", "episodes", "step_count"),
    [
        ({"discount": 0.9}, None, 1_000),
        ({"discount": 0.9}, 40, 263),
        ({"discount": 0.9, "horizon": 50}, None, 50),
        ({"discount": 0.9, "horizon": 50}, 40, 50),
    ],
)
def test_summary_shows_the_undiscounted_mean_beside_a_discounted_one(
    criterion, episodes, step_count
):
    # The cost is 0 for 5 steps, and then 1.
    model = make_cost_model(*((state, min(state + 1, 5), 1, state // 5) for state in range(6)))
    constraints = [ox.Mean("cost") <= 0.74, 2 * ox.Mean("cost") - 1 <= 1, ox.Total("cost") <= 9]
    problem = ox.Problem(model, constraints=constraints, **criterion)
    result = ox.evaluate(problem, "uniform", episodes=episodes)
    mean, affine, total = result.constraints
    expected = 1 - 5 / step_count
    assert mean.met
    assert mean.undiscounted_mean == pytest.approx(expected)
    assert affine.undiscounted_mean == pytest.approx(2 * expected - 1)
    assert str(mean).endswith(f"first {step_count:,} steps is {expected:.5g}, outside the bound")
    assert str(total).endswith("; discounted by 0.9")
    assert result.summary()["constraints"][0]["undiscounted_mean"] == mean.undiscounted_mean


@pytest.mark.parametrize("after_end", ["stay", "restart"])
@pytest.mark.parametrize("utility", [ox.Reward(), ox.CVaR(0.5, of="return")])
def test_undiscounted_mean_counts_only_the_steps_taken(utility, after_end):
    rows = [(0, 0, 1, 1, 0, 0, False), (1, 0, 2, 1, 0, 3, True)]
    model = ox.TabularMDP.from_rows(rows, start=0, columns=("reward", "cost", "terminated"))
    constraint = ox.Mean("cost") <= 2
    problem = ox.Problem(model, utility, discount=0.5, after_end=after_end, constraints=constraint)
    (report,) = ox.evaluate(problem, "uniform").constraints
    assert (report.use, report.undiscounted_mean) == pytest.approx((1, 1.5))


def test_summary_omits_an_undiscounted_mean_that_does_not_differ():
    model = make_cost_model((0, 0, 1, 0.5))
    for criterion, ending in (({}, "; discounted by 0.99"), ({"horizon": 5}, "; undiscounted")):
        problem = ox.Problem(model, constraints=ox.Mean("cost") <= 1, **criterion)
        assert str(ox.evaluate(problem, "uniform").constraints[0]).endswith(ending)


def test_solve_reports_the_undiscounted_mean():
    model = make_cost_model((0, 1, 1, 0), (1, 1, 1, 1))
    problem = ox.Problem(model, discount=0.5, constraints=ox.Mean("cost") <= 0.74)
    (report,) = ox.solve(problem).constraints
    assert (report.use, report.undiscounted_mean) == pytest.approx((0.5, 0.999))


def test_load_completes_a_released_result(tmp_path):
    result = ox.load(extract_archive(ARCHIVES[0], tmp_path) / "solved")
    assert result.terminal_states is None
    assert result.constraints
    for report in result.constraints:
        assert report.met
        assert report.discount == result.policy.spec.criterion.discount < 1
        assert report.undiscounted_mean is None
        assert report.tolerance == pytest.approx(1e-6 * abs(report.limit))


def test_migration_keeps_a_proven_verdict_at_a_bound_of_zero():
    criterion = Record("criterion", {"discount": 0.9})
    policy = Record("policy", {"spec": Record("policy_spec", {"criterion": criterion})})
    for gap, expected_tolerance in ((1e-8, 1e-12), (None, 0)):
        report = {"bound": 0.0, "is_upper_bound": True, "constraint_value": 1e-12}
        constraints = (Record("constraint_report", report),)
        extend_result({"policy": policy, "gap": gap, "constraints": constraints})
        assert report["tolerance"] == expected_tolerance
