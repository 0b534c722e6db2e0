"""Random models, criteria and utilities, against dense linear algebra written out here."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy

import occupax as ox

STATE_COUNT = 4
ACTION_COUNT = 2
SEEDS = st.integers(0, 10**6)
CRITERIA = st.sampled_from(
    [{"discount": 0.0}, {"discount": 0.9}, {"horizon": 1}, {"horizon": 6, "discount": 0.7}]
)
AFTER_END_RULES = st.sampled_from(["stay", "restart"])


def make_settings(max_examples):
    return settings(max_examples=max_examples, derandomize=True, deadline=None, database=None)


def make_random_rows(rng):
    """Two outcomes a pair, which may repeat a state or end the episode. Some pairs are missing."""
    rows = []
    for state, action in np.ndindex(STATE_COUNT, ACTION_COUNT):
        if action == state % ACTION_COUNT or rng.random() < 0.8:
            for probability in rng.dirichlet([1, 1]).tolist():
                outcome = (
                    int(rng.integers(STATE_COUNT)),
                    probability,
                    rng.normal(),
                    rng.random() < 0.15,
                )
                rows.append((state, action, *outcome))
    return rows


def build_model(rows):
    *indices, probability, reward, terminated = map(np.array, zip(*rows, strict=True))
    columns = dict(zip(("state", "action", "next_state"), indices, strict=True))
    others = {"probability": probability, "terminated": terminated, "signals": {"reward": reward}}
    return ox.TabularMDP(range(STATE_COUNT), range(ACTION_COUNT), **columns, **others, start=0)


def make_random_table(rng, model):
    table = rng.random(model.shape) * model.action_mask
    return table / table.sum(axis=1, keepdims=True)


def compute_reference_occupancy(rows, table, after_end, discount=1.0, horizon=250):
    """Return the discounted mass of each state, and of each row."""
    state, action, next_state, probability, _, terminated = map(np.array, zip(*rows, strict=True))
    running_mass = np.eye(STATE_COUNT)[0]
    absorbed_mass = np.zeros(STATE_COUNT)
    state_mass = 0.0
    row_mass = 0.0
    for step in range(horizon):
        flow = running_mass[state] * table[state, action] * probability
        state_mass = state_mass + discount**step * (running_mass + absorbed_mass)
        row_mass = row_mass + discount**step * flow
        running_mass = np.bincount(next_state, flow * ~terminated, STATE_COUNT)
        if after_end == "restart":
            running_mass[0] += flow[terminated].sum()
        else:
            absorbed_mass = absorbed_mass + np.bincount(next_state, flow * terminated, STATE_COUNT)
    return state_mass, row_mass


def make_reference_utilities(rng, rewards):
    """Return (utility, function) pairs. Each function takes the state and the row masses."""
    features = rng.normal(size=(STATE_COUNT, 2))
    target = rng.dirichlet(np.ones(STATE_COUNT))

    def compute_half_cvar(state_mass, row_mass):
        order = np.argsort(rewards)
        tail_mass = np.diff(np.minimum(np.cumsum(row_mass[order]) / row_mass.sum(), 0.5), prepend=0)
        return 2 * tail_mass @ rewards[order]

    def compute_information(state_mass):
        return (features.T * state_mass / state_mass.sum()) @ features + 0.1 * np.eye(2)

    return [
        (ox.Reward(), lambda state_mass, row_mass: row_mass @ rewards),
        (ox.Mean("reward"), lambda state_mass, row_mass: row_mass @ rewards / row_mass.sum()),
        (ox.CVaR(0.5, of="step"), compute_half_cvar),
        (ox.Entropy(), lambda state_mass, _: entropy(state_mass)),
        (ox.LogCoverage(0.5), lambda state_mass, _: np.log(state_mass + 0.5).sum()),
        (
            ox.Imitation(target=target),
            lambda state_mass, _: -(jensenshannon(state_mass, target) ** 2),
        ),
        (
            ox.Design(features, prior=0.1),
            lambda state_mass, _: np.linalg.slogdet(compute_information(state_mass))[1],
        ),
    ]


@make_settings(40)
@given(SEEDS, CRITERIA, AFTER_END_RULES)
def test_evaluate_matches_the_definition_of_any_weighted_sum(seed, criterion, after_end):
    rng = np.random.default_rng(seed)
    # A fixed row count, so that each utility is compiled once.
    rows = next(rows for _ in range(99) if len(rows := make_random_rows(rng)) == 14)
    model = build_model(rows)
    references = make_reference_utilities(rng, np.array([row[4] for row in rows]))
    table = make_random_table(rng, model)
    weights = rng.normal(size=len(references))
    utility = sum(
        weight * summand for weight, (summand, _) in zip(weights, references, strict=True)
    )
    visits = compute_reference_occupancy(rows, table, after_end, **criterion)
    result = ox.evaluate(ox.Problem(model, utility, after_end=after_end, **criterion), table)
    assert result.value == pytest.approx(weights @ [f(*visits) for _, f in references], abs=1e-8)


@make_settings(25)
@given(SEEDS, CRITERIA | st.just({"average": True}), st.sampled_from([0, 1e-6, 1, 1e9]))
def test_solve_gap_bounds_the_value_of_any_policy(seed, criterion, unit):
    rng = np.random.default_rng(seed)
    model = build_model(make_random_rows(rng))
    problem = ox.Problem(model, unit * ox.Reward() + ox.Entropy(), **criterion)
    optimum = ox.solve(problem)
    table = optimum.policy.table()
    np.testing.assert_allclose((table * model.action_mask).sum(axis=-1), 1)
    others = [ox.evaluate(problem, make_random_table(rng, model)).value for _ in range(3)]
    assert max(others) <= optimum.value + optimum.gap + 1e-9 * max(1, unit)


@make_settings(15)
@given(SEEDS, st.sampled_from(",;\t"))
def test_read_model_is_invariant_to_row_and_column_order(tmp_path_factory, seed, separator):
    rng = np.random.default_rng(seed)
    path = tmp_path_factory.mktemp("rows") / "model.csv"
    rows = make_random_rows(rng)
    names = ["state", "action", "next_state", "p", "reward", "done"]
    frame = pl.DataFrame(rows, names, orient="row")[rng.permutation(len(rows))]
    frame = frame.select(rng.permutation(names))
    frame.write_csv(path, separator=separator, decimal_comma=separator == ";")
    read, built = (
        ox.evaluate(ox.Problem(model, ox.Reward() + ox.Entropy()), "uniform").value
        for model in (ox.read_model(path, start=0), build_model(rows))
    )
    assert read == pytest.approx(built, rel=1e-10)
