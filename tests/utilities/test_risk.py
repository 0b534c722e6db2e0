"""Mean-variance and CVaR against exhaustive enumeration of policies and outcomes."""

import itertools
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import occupax as ox
from occupax.exact.mdp import unrolled
from occupax.utilities.outcomes import HistogramFeatures

# (state, action): outcomes as (probability, next state, reward, terminated).
OUTCOMES = {
    ("a", "safe"): [(1.0, "a", 1.0, False)],
    ("a", "bold"): [(0.6, "b", 4.0, False), (0.4, "a", -2.0, False)],
    ("b", "safe"): [(0.7, "a", 0.5, False), (0.3, "b", 2.0, True)],
    ("b", "bold"): [(0.5, "b", 5.0, False), (0.5, "a", -3.0, False)],
}
ROWS = [
    (*pair, next_state, p, r, terminated)
    for pair, outcomes in OUTCOMES.items()
    for p, next_state, r, terminated in outcomes
]
MODEL = ox.TabularMDP.from_rows(ROWS, start="a", columns=("reward", "terminated"))


def compute_cvar(outcomes, tail):
    total = 0.0
    remaining = tail
    for value, probability in sorted(outcomes):
        total = total + value * min(probability, remaining)
        remaining = remaining - min(probability, remaining)
    return total / tail


def compute_mean_variance(outcomes, weight):
    values, probabilities = np.transpose(outcomes)
    return probabilities @ values - weight * (
        probabilities @ (values - probabilities @ values) ** 2
    )


def enumerate_return_distributions(state, steps, discount, restart):
    """Yield the return distribution of each deterministic history-dependent policy."""
    if not steps or state is None:
        yield [(0.0, 1.0)]
        return
    for action in ("safe", "bold"):
        outcomes = OUTCOMES[state, action]
        next_states = [
            ("a" if restart else None) if terminated else next_state
            for _, next_state, _, terminated in outcomes
        ]
        futures = [
            list(enumerate_return_distributions(next_state, steps - 1, discount, restart))
            for next_state in next_states
        ]
        for continuations in itertools.product(*futures):
            yield [
                (reward + discount * future_return, probability * future_probability)
                for (probability, _, reward, _), future in zip(outcomes, continuations, strict=True)
                for future_return, future_probability in future
            ]


RISKS = [
    (ox.CVaR, compute_cvar, 0.45),
    (ox.CVaR, compute_cvar, 1.0),
    (ox.MeanVariance, compute_mean_variance, 0.05),
]


@pytest.mark.parametrize(("discount", "after_end"), [(1.0, "stay"), (0.9, "restart")])
@pytest.mark.parametrize(("utility", "measure", "risk_parameter"), RISKS)
def test_solve_return_risk_matches_best_enumerated_policy(
    utility, measure, risk_parameter, discount, after_end
):
    distributions = enumerate_return_distributions("a", 4, discount, after_end == "restart")
    optimum = max(measure(outcomes, risk_parameter) for outcomes in distributions)
    problem = ox.Problem(
        MODEL,
        utility(risk_parameter, of="return"),
        horizon=4,
        discount=discount,
        after_end=after_end,
    )
    result = ox.solve(problem)
    assert result.value == pytest.approx(optimum, abs=1e-5)
    assert result.gap < 1e-5
    assert ox.evaluate(problem, result).value == pytest.approx(result.value, abs=1e-9)


@pytest.fixture(scope="module")
def cvar_solution():
    problem = ox.Problem(MODEL, ox.CVaR(0.8, of="return"), horizon=4, discount=0.9)
    return problem, ox.solve(problem)


def test_actor_attains_reported_cvar(cvar_solution):
    _, result = cvar_solution

    def enumerate_returns(actor, state, reward):
        if actor.time == 4:
            return [(0.0, 1.0)]
        actor = replace(actor)
        return [
            (step_reward + 0.9 * future_return, probability * future_probability)
            for probability, next_state, step_reward, terminated in OUTCOMES[
                state, actor.act(state, reward=reward)
            ]
            for future_return, future_probability in (
                [(0.0, 1.0)] if terminated else enumerate_returns(actor, next_state, step_reward)
            )
        ]

    assert compute_cvar(
        enumerate_returns(result.policy.episode(0), "a", None), 0.8
    ) == pytest.approx(result.value)
    with pytest.raises(ox.InputError, match="reward so far"):
        result.policy.act("a", time=0)


def test_monte_carlo_cvar_matches_exact_value(cvar_solution):
    problem, result = cvar_solution
    assert ox.evaluate(problem, result, episodes=40_000).value == pytest.approx(
        result.value, abs=0.05
    )


def test_loaded_policy_has_the_saved_value(cvar_solution, tmp_path):
    problem, result = cvar_solution
    result.save(tmp_path / "run")
    assert ox.evaluate(problem, ox.load(tmp_path / "run")).value == pytest.approx(result.value)


def test_solve_maximizes_return_under_cvar_constraint():
    constraint = ox.CVaR(0.3, of="return") >= 0.5
    result = ox.solve(ox.Problem(MODEL, horizon=3, constraints=[constraint]))
    distributions = list(enumerate_return_distributions("a", 3, 1.0, False))
    deterministic_optimum = max(
        compute_cvar(distribution, 1)
        for distribution in distributions
        if compute_cvar(distribution, 0.3) >= 0.5
    )
    assert (
        deterministic_optimum - 1e-6
        <= result.value
        < max(compute_cvar(distribution, 1) for distribution in distributions)
    )
    assert result.constraints[0].met


def test_solve_discretizes_returns_above_max_rows(monkeypatch):
    problem = ox.Problem(MODEL, ox.MeanVariance(0.05, of="return"), horizon=11, discount=0.93)
    exact = ox.solve(problem)
    with monkeypatch.context() as patch:
        patch.setattr(unrolled, "MAX_ROWS", 20_000)
        rounded = ox.solve(problem)
    rounded_value = ox.evaluate(problem, rounded).value
    assert rounded.gap is None
    assert rounded.interval[0] < rounded_value < rounded.interval[1]
    assert exact.value - 0.01 < rounded_value <= exact.value + 1e-6


def test_solve_rejects_return_risk_too_large_to_discretize():
    problem = ox.Problem("CliffWalking-v1", ox.CVaR(0.1, of="return"), discount=0.999)
    with pytest.raises(ox.InputError, match="shorter horizon"):
        ox.solve(problem)


def test_mean_variance_finds_global_optimum_among_local_optima():
    arms = {"first": (0, 0), "second": (1, 0.5), "third": (3, 2)}
    rows = [
        ("s", arm, "s", 0.5, mean + sign * variance**0.5)
        for arm, (mean, variance) in arms.items()
        for sign in (-1, 1)
    ]
    model = ox.TabularMDP.from_rows(rows, start="s")
    problem = ox.Problem(model, ox.MeanVariance(1, of="step"), discount=0.9)
    for result in (ox.solve(problem), ox.learn(problem, episodes=200)):
        assert result.value == pytest.approx(1, abs=1e-3)
        assert result.policy.probabilities("s")[2] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(("utility", "measure", "risk_parameter"), RISKS)
def test_step_risk_excludes_time_after_termination(utility, measure, risk_parameter):
    problem = ox.Problem(MODEL, utility(risk_parameter, of="step"), discount=0.9)

    def evaluate_table(table):
        chain = np.zeros((2, 2))
        outcomes = []
        for state, action, next_state, probability, reward, terminated in ROWS:
            row = "ab".index(state)
            probability = probability * table["ab".index(state), int(action == "bold")]
            chain[row, "ab".index(next_state)] += probability * (not terminated)
            outcomes.append((row, reward, probability))
        visits = np.linalg.inv(np.eye(2) - 0.9 * chain)[0]
        return measure(
            [(r, p * visits[row] / visits.sum()) for row, r, p in outcomes], risk_parameter
        )

    assert ox.evaluate(problem, "uniform").value == pytest.approx(
        evaluate_table(np.full((2, 2), 0.5))
    )
    optimum = max(
        evaluate_table(np.eye(2)[list(choice)]) for choice in itertools.product((0, 1), repeat=2)
    )
    assert ox.solve(problem).value == pytest.approx(optimum, abs=1e-5)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    seed=st.integers(0, 99),
    tail=st.floats(0.01, 1),
    location=st.sampled_from([0, -40, 1_000]),
    drift=st.sampled_from([0, 30]),
)
def test_cvar_histogram_is_accurate_far_from_the_probe(seed, tail, location, drift):
    rng = np.random.default_rng(seed)
    context = ox.Problem(MODEL).model_context
    probe = replace(context.make_zero_steps(50), reward=location + rng.normal(size=50))
    term = ox.CVaR(tail, of="step").bind(replace(context, steps=probe, has_all_steps=False))
    assert isinstance(term.features, HistogramFeatures)
    rewards = location + drift + rng.exponential(size=200)
    steps = replace(context.make_zero_steps(200), reward=rewards)
    z = term.features.add_steps(jnp.zeros(term.features.size), steps, np.ones(200))
    exact = compute_cvar([(reward, 1 / 200) for reward in rewards], tail)
    assert float(term.evaluate(z)) == pytest.approx(exact, abs=0.003 * (1 + drift))


@pytest.mark.parametrize(
    ("make_invalid", "message"),
    [
        (lambda: ox.CVaR(0.05), "of='return'"),
        (lambda: ox.CVaR(5, of="step"), "0.05"),
        (lambda: ox.MeanVariance(1, of="episode"), "got 'episode'"),
        (lambda: ox.MeanVariance(-1, of="step"), "at least 0"),
        (lambda: ox.solve(ox.Problem(MODEL, ox.CVaR(0.1, of="return"), average=True)), "horizon"),
    ],
)
def test_risk_utility_rejects_invalid_settings(make_invalid, message):
    with pytest.raises(ox.InputError, match=message):
        make_invalid()


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_cvar_histogram_takes_its_scale_from_a_constant_probe(scale):
    context = ox.Problem(MODEL).model_context
    probe = replace(context.make_zero_steps(5), reward=np.full(5, scale))
    term = ox.CVaR(0.5, of="step").bind(replace(context, steps=probe, has_all_steps=False))
    steps = replace(context.make_zero_steps(4), reward=scale * np.arange(4.0))
    z = term.features.add_steps(jnp.zeros(term.features.size), steps, np.ones(4))
    assert float(term.evaluate(z)) / scale == pytest.approx(0.5, rel=1e-4)
