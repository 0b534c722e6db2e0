"""The units and the offset of a signal change no policy, status or feasibility in `solve`."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest

import occupax as ox
from tests.exact.oracle import ReferenceProblem, build_bandit, build_random_model, get_gain

CRITERIA = {
    "discounted": {"discount": 0.9},
    "horizon": {"horizon": 3},
    "average": {"average": True},
}


@dataclass(frozen=True)
class Units:
    """reward → reward_scale × (reward + reward_offset), and likewise the cost."""

    reward_scale: float = 1.0
    cost_scale: float = 1.0
    reward_offset: float = 0.0
    cost_offset: float = 0.0

    def build_model(self, seed, termination_probability=0.0):
        model = build_random_model(
            seed, state_count=4, termination_probability=termination_probability
        )
        model.signals["reward"] = self.reward_scale * (model.signals["reward"] + self.reward_offset)
        model.signals["cost"] = self.convert_cost(model.signals["cost"])
        model.signals["gain"] = self.reward_scale * (model.signals["gain"] + self.reward_offset)
        return model

    def convert_cost(self, cost):
        return self.cost_scale * (cost + self.cost_offset)


def sample_units(seed):
    """Both extremes of each scale, an offset on each signal, and random scales between."""
    scales = 10 ** np.random.default_rng(seed).uniform(-9, 9, 2)
    return [Units(1e-9, 1e9), Units(1e9, 1e-9), Units(*scales, 1e4, -1e4)]


# Each maps the reward's scale to a utility whose value has the reward's units.
UTILITIES = {
    "reward": lambda scale: ox.Reward(),
    "mean": lambda scale: ox.Mean("reward"),
    "entropy": lambda scale: ox.Reward() + 0.5 * scale * ox.Entropy(actions=True),
    "max-min": lambda scale: ox.Utility(jnp.min, features=get_gain, concave=True),
    "step mean-variance": lambda scale: ox.MeanVariance(0.5 / scale, of="step"),
    "step cvar": lambda scale: ox.CVaR(0.6, of="step"),
    "return mean-variance": lambda scale: ox.MeanVariance(0.5 / scale, of="return"),
    "return cvar": lambda scale: ox.CVaR(0.6, of="return"),
}
CASES = [
    (utility, criterion)
    for utility in UTILITIES
    for criterion in (["horizon"] if utility.startswith("return") else CRITERIA)
]


def find_binding_bound(model, utility, criterion):
    """A mean cost between the minimum and that of the unconstrained optimum."""
    policy = ox.solve(ox.Problem(model, utility, **criterion))
    unconstrained_cost = ox.evaluate(ox.Problem(model, ox.Mean("cost"), **criterion), policy).value
    return (
        0.57 * unconstrained_cost
        - 0.43 * ox.solve(ox.Problem(model, -ox.Mean("cost"), **criterion)).value
    )


def assert_equivalent(result, expected, units, offset_weight):
    """`offset_weight` is the change in value for each unit of the reward's offset."""
    value = result.value / units.reward_scale - offset_weight * units.reward_offset
    gap = result.gap / units.reward_scale
    rounding = 1e-12 * (1 + offset_weight * units.reward_offset)
    is_return_variance = "variance" in result.problem and "of=return" in result.problem
    assert result.status == expected.status == "optimal"
    assert -expected.gap - gap - rounding <= expected.value - value <= gap + rounding
    # The variance of the return has a rounding error that grows with the square of the offset.
    assert gap <= 1e-5 + 1e-12 * units.reward_offset**2 * is_return_variance
    assert result.occupancy == pytest.approx(expected.occupancy, abs=2e-3)
    for report, expected_report in zip(result.constraints, expected.constraints, strict=True):
        assert report.met
        price = report.price * units.cost_scale / units.reward_scale
        assert price == pytest.approx(expected_report.price, rel=2e-2)


@pytest.mark.parametrize(("utility_name", "criterion_name"), CASES)
def test_solve_is_invariant_to_the_scale_and_offset_of_signals(utility_name, criterion_name):
    seed = CASES.index((utility_name, criterion_name))
    criterion = CRITERIA[criterion_name]
    build_utility = UTILITIES[utility_name]
    bound = find_binding_bound(Units().build_model(seed), build_utility(1), criterion)

    def solve(units):
        constraint = ox.Mean("cost") <= units.convert_cost(bound)
        utility = build_utility(units.reward_scale)
        problem = ox.Problem(units.build_model(seed), utility, constraints=constraint, **criterion)
        return ox.solve(problem)

    expected = solve(Units(1.0, 1.0))
    is_per_step = utility_name.startswith(("step", "mean"))
    offset_weight = 1 if is_per_step else ReferenceProblem(build_random_model(0), **criterion).mass
    for units in sample_units(seed):
        assert_equivalent(solve(units), expected, units, offset_weight)


@pytest.mark.parametrize("utility_name", ["mean", "step mean-variance", "step cvar"])
def test_solve_is_invariant_for_ratios_where_episodes_terminate(utility_name):
    def solve(units):
        utility = UTILITIES[utility_name](units.reward_scale)
        return ox.solve(ox.Problem(units.build_model(1, 0.3), utility, discount=0.9))

    expected = solve(Units())
    for units in sample_units(1):
        assert_equivalent(solve(units), expected, units, 1)


@pytest.mark.parametrize("utility_name", ["reward", "entropy"])
def test_solve_ignores_an_offset_where_all_episodes_have_one_length(utility_name):
    def solve(offset):
        rows = [
            (time, action, time + 1, 1, offset + 1e-3 * action, time == 4)
            for time in range(5)
            for action in range(2)
        ]
        model = ox.TabularMDP.from_rows(rows, start=0, columns=("reward", "terminated"))
        return ox.solve(ox.Problem(model, UTILITIES[utility_name](1e-2), discount=0.9))

    result = solve(1e5)
    assert result.status == "optimal"
    assert result.occupancy == pytest.approx(solve(0).occupancy, abs=2e-3)


@pytest.mark.parametrize("criterion", CRITERIA.values(), ids=list(CRITERIA))
@pytest.mark.parametrize("utility_name", ["reward", "entropy"])
def test_feasibility_is_invariant_to_the_scale_and_offset_of_signals(utility_name, criterion):
    reference = ReferenceProblem(Units().build_model(2), **criterion)
    min_cost = -reference.maximize(-reference.build_total("cost")) / reference.mass
    for units in sample_units(2):
        model = units.build_model(2)
        utility = UTILITIES[utility_name](units.reward_scale)
        feasible, infeasible = (
            ox.Problem(model, utility, constraints=ox.Mean("cost") <= bound, **criterion)
            for bound in units.convert_cost(min_cost + np.array([1e-4, -1e-4]))
        )
        result = ox.solve(feasible)
        assert result.status == "optimal"
        assert result.constraints[0].met
        assert ox.evaluate(feasible, result).constraints[0].met
        assert not ox.evaluate(infeasible, result).constraints[0].met
        with pytest.raises(ox.Infeasible) as caught:
            ox.solve(infeasible)
        (nearest,) = caught.value.nearest.values()
        assert nearest / units.cost_scale - units.cost_offset == pytest.approx(min_cost, abs=1e-6)


@pytest.mark.parametrize("of", ["step", "return"])
@pytest.mark.parametrize("measure", ["cvar", "mean-variance"])
def test_risk_constraint_is_invariant_to_the_scale_of_the_reward(measure, of):
    for scale in (1e-9, 1.0, 1e9):
        model = build_bandit(safe=[(1, scale, 1)], risky=[(0.5, 0, 0), (0.5, 2 * scale, 0)])
        # With probability p of "safe", both measures equal p × scale.
        risk = ox.CVaR(0.5, of=of) if measure == "cvar" else ox.MeanVariance(1 / scale, of=of)
        problem = ox.Problem(model, -ox.Total("cost"), horizon=1, constraints=risk >= 0.6 * scale)
        result = ox.solve(problem)
        assert (result.status, result.value) == ("optimal", pytest.approx(-0.6, abs=1e-6))
        assert ox.evaluate(problem, result).constraints[0].met
        assert not ox.evaluate(problem, "uniform").constraints[0].met


@pytest.mark.parametrize("discount", [0.99, 0.9999])
def test_solve_certifies_an_optimum_of_zero_at_a_kink_in_any_units(discount):
    for scale in (1e-9, 1.0, 1e9):
        model = build_bandit(idle=[(1, 0, 0)], slow=[(1, 0, 0.5 * scale)], fast=[(1, 0, scale)])
        target = 0.3 * scale / (1 - discount)
        distance = ox.Utility(
            lambda total, target=target: -jnp.abs(total - target),
            features=lambda step: step.signals["cost"],
            concave=True,
        )
        result = ox.solve(ox.Problem(model, distance, discount=discount))
        assert result.status == "optimal"
        assert -result.value <= result.gap <= 1e-7 * target


def build_four_actions(reward_scale, cost_scale=1.0):
    pairs = [(0, 0), (-1, 0), (0.9, 0.5), (1, 1)]
    rows = [
        (0, index, 0, 1, r * reward_scale, c * cost_scale) for index, (r, c) in enumerate(pairs)
    ]
    return ox.TabularMDP.from_rows(rows, start=0, columns=("reward", "cost"))


def test_solve_finds_the_optimum_and_shadow_price_of_small_rewards():
    problem = ox.Problem(build_four_actions(1e-6), average=True, constraints=ox.Mean("cost") <= 0.6)
    result = ox.solve(problem)
    assert result.status == "optimal"
    assert result.value / 1e-6 == pytest.approx(0.92)
    assert result.constraints[0].price / 1e-6 == pytest.approx(0.2)


def test_evaluate_reports_a_small_violation_of_a_small_bound():
    problem = ox.Problem(build_bandit(only=[(1, 0, 9e-7)]), constraints=ox.Mean("cost") <= 1e-8)
    assert not ox.evaluate(problem, "uniform").constraints[0].met


@pytest.mark.parametrize("units", sample_units(3)[:2], ids=str)
def test_tradeoff_is_invariant_to_the_scale_of_signals(units):
    model = build_four_actions(units.reward_scale, units.cost_scale)
    curve = ox.tradeoff(
        lambda bound: ox.Problem(model, average=True, constraints=ox.Mean("cost") <= bound),
        units.cost_scale * np.array([-0.01, 0.25, 0.6, 1.5]),
    )
    assert curve.table()["status"] == ["infeasible", "ok", "ok", "ok"]
    values = np.array([result.value for result in curve.results[1:]])
    prices = np.array([result.constraints[0].price for result in curve.results[1:]])
    assert values / units.reward_scale == pytest.approx([0.45, 0.92, 1])
    assert prices * units.cost_scale / units.reward_scale == pytest.approx([1.8, 0.2, 0])


def test_solve_keeps_its_tolerances_beside_a_large_penalty():
    model = build_bandit(
        idle=[(1, 0, 0)], slow=[(1, 0.9, 0.5)], fast=[(1, 1, 1)], forbidden=[(1, -1e9, 1e9)]
    )
    problem = ox.Problem(model, average=True, constraints=ox.Mean("cost") <= 0.6)
    result = ox.solve(problem)
    assert (result.status, result.value) == ("optimal", pytest.approx(0.92))
    assert not ox.evaluate(problem, np.array([[0, 0.799, 0.201, 0]])).constraints[0].met


def test_design_rejects_an_asymmetric_prior_in_small_units():
    design = ox.Design(np.ones((1, 2)), prior=1e-12 * np.array([[2, 1], [0, 2]]))
    with pytest.raises(ox.InputError, match="symmetric"):
        ox.evaluate(ox.Problem(build_bandit(only=[(1, 0, 0)]), design), "uniform")
