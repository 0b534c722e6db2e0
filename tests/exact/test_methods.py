"""The fast paths that only large or specially structured models take, against dense algebra."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import entr, logsumexp
from scipy import sparse, special

import occupax as ox
from benchmarks.api.everything_inputs import build_grid_model
from benchmarks.exact.solver_models import FAMILIES, Matrices, make_lake_model
from occupax.core.criterion import Criterion
from occupax.exact.autodiff.host_calls import jit_on_host
from occupax.exact.linalg import kkt_system, ordering
from occupax.exact.linalg.block_diagonal import BlockDiagonalKKT
from occupax.exact.linalg.chain_solver import ChainSolver
from occupax.exact.mdp import features
from occupax.exact.mdp.features import FeatureMatrix
from occupax.exact.mdp.occupancy import compute_occupancy
from occupax.exact.mdp.stopping_criteria import StoppingCriteria
from occupax.exact.program.expression import build_expression
from occupax.exact.solvers.interior_point.structure import CustomSeparableTerm, _decompose_function
from occupax.exact.solvers.optimize import build_polytope, optimize_policy
from tests.exact.oracle import (
    ReferenceProblem,
    assert_certified,
    build_bandit,
    build_random_model,
    build_uniform_policy,
)


@pytest.mark.parametrize("discount", [0.9, 0.999])
@pytest.mark.parametrize(
    ("family", "state_count"), [*((name, 400) for name in FAMILIES), ("lake", 2600)]
)
def test_solve_satisfies_the_bellman_equation_for_a_linear_reward(family, state_count, discount):
    model = FAMILIES[family](state_count)
    result = ox.solve(ox.Problem(model, discount=discount))
    matrices = Matrices.from_model(model, discount)
    is_greedy = result.policy.table()[model.has_outcomes] == 1
    reward = matrices.reward * (1 - discount)
    system = sparse.eye_array(is_greedy.sum()) - discount * matrices.transitions[is_greedy]
    values = sparse.linalg.spsolve(system.tocsc(), reward[is_greedy])
    bellman_residual = reward + discount * matrices.transitions @ values - values[matrices.state]
    assert result.status == "optimal"
    assert result.value == pytest.approx(values[0], rel=1e-10)
    assert bellman_residual.max() <= 1e-6 * max(1, abs(result.value))


@pytest.mark.parametrize("shape", ["band", "forward", "ring", "grid", "random"])
def test_chain_solver_matches_the_dense_inverse(shape):
    rng = np.random.default_rng(0)
    size = 300
    rows = np.repeat(np.arange(size), 3)
    columns = {
        "band": np.clip(rows + rng.integers(-5, 9, 900), 0, size - 1),
        "forward": rng.integers(rows, size),
        "ring": (rows + 1) % size,
        "grid": np.clip(rows + rng.choice([-50, -1, 1, 50], 900), 0, size - 1),
        "random": rng.integers(size, size=900),
    }[shape]
    transition = sparse.csr_array((np.full(900, 0.333), (rows, columns)), shape=(size, size))
    inverse = np.linalg.inv(np.eye(size) - transition)
    rhs = np.eye(size)[7]
    assert ChainSolver(transition).solve_values(rhs) == pytest.approx(inverse @ rhs, abs=1e-9)
    assert ChainSolver(transition).solve_visits(rhs) == pytest.approx(rhs @ inverse, abs=1e-9)


ITERATIVE = {"_MIN_CG_ITERATIONS": 0, "_PLANAR_FLOP_FACTOR": 0}
FRONTAL = {"_CHEAP_BAND_FLOPS": 0, "_FRONT_OVERHEAD_FLOPS": -1e9, "_MIN_FRONT_SIZE": 4}


def patch_constants(monkeypatch, settings):
    for name, value in settings.items():
        module = kkt_system if hasattr(kkt_system, name) else ordering
        monkeypatch.setattr(module, name, value)


@pytest.mark.parametrize(
    "settings",
    [
        ITERATIVE | {"_CG_ITERATION_FLOPS": 1, "_CG_FLOPS_PER_ENTRY": 0},
        ITERATIVE | {"_CG_ITERATION_FLOPS": 3_000, "_CG_FLOPS_PER_ENTRY": 0},
        FRONTAL,
    ],
    ids=["cg", "cg, then cholesky", "multifrontal"],
)
@pytest.mark.parametrize("criterion", [{"discount": 0.9}, {"horizon": 4}], ids=str)
def test_solve_matches_cvxpy_with_every_kkt_solver(settings, criterion, monkeypatch):
    patch_constants(monkeypatch, settings)
    model = build_grid_model(40)
    constraint = ox.Mean("cost") <= 0.7
    utility = 0.1 * ox.Reward() + ox.Entropy() + ox.Entropy(actions=True)
    result = ox.solve(ox.Problem(model, utility, constraints=[constraint], **criterion))
    reference = ReferenceProblem(model, **criterion)
    pair_entropy = cp.sum(cp.entr(reference.table / reference.mass))
    formula = 0.1 * reference.build_total("reward") + reference.build_state_entropy() + pair_entropy
    cost_constraint = reference.build_total("cost") <= 0.7 * reference.step_count
    assert_certified(result, reference.maximize(formula, cost_constraint))


def build_kkt_inputs(model, utility, **criterion):
    problem = ox.Problem(model, utility, **criterion)
    polytope = build_polytope(model, problem.criterion)
    equations = polytope.equations
    terms = build_expression(polytope, problem.model_objective.utility).nonlinear_terms
    features = sparse.vstack([term.matrix for term in terms], "csr")[:, equations.variables]
    return equations.matrix, features[np.diff(features.indptr) > 0], equations.pair_state_index


@pytest.mark.parametrize("settings", [{}, FRONTAL], ids=["band", "multifrontal"])
@pytest.mark.parametrize(
    "model",
    [build_grid_model(50), make_lake_model(64), build_random_model(2, termination_probability=0.5)],
    ids=repr,
)
def test_kkt_system_matches_a_dense_solve(model, settings, monkeypatch):
    patch_constants(monkeypatch, settings)
    utility = ox.Entropy(actions=True) + ox.LogCoverage() + ox.Entropy(order=0.5, actions=True)
    balance, features, pair_state_index = build_kkt_inputs(model, utility, discount=0.9)
    rng = np.random.default_rng(0)
    state_count, pair_count = balance.shape
    theta, dual_rhs, dense_row = rng.lognormal(size=(3, pair_count))
    curvature = rng.lognormal(size=features.shape[0])
    balance_rhs = rng.normal(size=state_count)
    system = kkt_system.KKTSystem(balance, features, pair_state_index)
    system.update(theta, curvature, dense_row[None], np.ones(1))
    solution = system.solve(dual_rhs, balance_rhs, np.zeros(1), np.inf)
    hessian = np.diag(1 / theta) + features.T * curvature @ features
    hessian += np.outer(dense_row, dense_row)
    kkt_matrix = sparse.block_array([[hessian, balance.T], [balance, None]]).toarray()
    expected = np.linalg.solve(kkt_matrix, np.append(dual_rhs, balance_rhs))
    assert np.r_[solution.step, solution.balance_duals] == pytest.approx(expected, abs=1e-7)
    assert solution.feature_steps == pytest.approx(features @ expected[:pair_count], abs=1e-7)


@pytest.mark.parametrize(
    "model", [build_grid_model(400), make_lake_model(400)], ids=["ordinary states", "holes"]
)
def test_block_diagonal_kkt_adds_one_equation_for_each_terminal_state(model):
    utility = ox.Entropy(actions=True) + ox.Imitation(target=np.ones(model.shape))
    _, features, pair_state_index = build_kkt_inputs(model, utility)
    terminal_states = np.unique(model.next_state[model.terminated])
    term_count = 1 if model.has_outcomes.all() else 2
    blocks = BlockDiagonalKKT(features, pair_state_index, pair_state_index[:0])
    assert blocks.equations.shape[0] <= term_count * len(terminal_states)


def build_tree(state_count):
    state, action, outcome = np.indices((state_count, 2, 2)).reshape(3, -1)
    next_state = np.where(outcome, 2 * state + 1 + action, (state - 1).clip(0) // 2)
    next_state = np.where(next_state < state_count, next_state, 0)
    columns = {"state": state, "action": action, "next_state": next_state}
    probability = np.full(len(state), 0.5)
    return ox.TabularMDP(range(state_count), range(2), **columns, probability=probability, start=0)


@pytest.mark.parametrize("family", [build_grid_model, build_tree])
def test_choose_ordering_has_at_most_planar_growth_in_flops(family):
    def count_flops(state_count):
        model = family(state_count)
        balance, _, pair_state_index = build_kkt_inputs(model, ox.Entropy(), after_end="restart")
        columns = balance.T.tocsr()
        return ordering.choose_ordering(columns, pair_state_index, balance.shape[0]).flop_count

    assert count_flops(12_000) < 4**1.6 * count_flops(3_000)


@pytest.mark.parametrize("criterion", [{"after_end": "restart"}, {"average": True}], ids=str)
def test_solve_certifies_restarts_from_a_uniform_start(criterion):
    model = make_lake_model(900)
    model.start = model.has_outcomes.any(axis=1) / model.has_outcomes.any(axis=1).sum()
    problem = ox.Problem(model, ox.Entropy() + 0.1 * ox.Mean("reward"), **criterion)
    result = ox.solve(problem)
    assert result.status == "optimal"
    assert ox.evaluate(problem, result.policy).value == pytest.approx(result.value, rel=1e-10)


TABLE = np.random.default_rng(0).random((6, 2))
WEIGHTS = np.random.default_rng(1).random(6)


@pytest.mark.parametrize(
    ("function", "size", "is_separable"),
    [
        (lambda x: 1 + (TABLE * x).sum() - jnp.mean(jnp.abs(x - TABLE)) / 2, 12, True),
        (lambda x: entr(x.sum(axis=1) / x.sum()).sum(), 6, True),
        (lambda x: WEIGHTS @ jnp.log(x[:, 0] + 1), 6, True),
        (lambda x: -logsumexp(x.sum(axis=1) @ TABLE), 2, False),
        (lambda x: -((x - x[::-1]) ** 2).sum(), 12, True),
        (lambda x: jnp.sqrt(x * x[::-1]).sum(), 12, False),
        (lambda x: jnp.log(jnp.sqrt(x).sum()), 12, False),
        (lambda x: jnp.sqrt(x.sum(axis=1, keepdims=True) + TABLE).sum(), 12, True),
    ],
)
def test_decompose_function_preserves_the_value(function, size, is_separable):
    constant, gradient, [(matrix, term)] = _decompose_function(function, (6, 2), 10.0)
    z = 10 * np.random.default_rng(2).dirichlet(np.ones(12))
    assert (matrix.shape[0], isinstance(term, CustomSeparableTerm)) == (size, is_separable)
    evaluate_both = jit_on_host(lambda z, u: (function(z.reshape(6, 2)), term.evaluate(u)))
    expected, term_value = evaluate_both(z, matrix @ z)
    assert constant + gradient @ z + term_value == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("state_count", [200, 1600])
@pytest.mark.parametrize("is_decomposable", [True, False])
def test_solve_matches_soft_value_iteration_for_action_entropy(state_count, is_decomposable):
    model = FAMILIES["queue"](state_count)
    matrices = Matrices.from_model(model, 0.9)
    values = np.zeros(state_count)
    for _ in range(300):
        q_values = 0.1 * matrices.reward + 0.9 * matrices.transitions @ values
        values = special.logsumexp(q_values.reshape(state_count, -1), axis=1)

    def compute_action_entropy(x):
        if is_decomposable:
            return entr(x).sum() - entr(x.sum(axis=1)).sum()
        return -(x * jnp.log((x + 1e-30) / (x + 1e-30).sum(axis=1, keepdims=True))).sum()

    utility = ox.Reward() + ox.Utility(compute_action_entropy, concave=True)
    assert_certified(ox.solve(ox.Problem(model, utility, discount=0.9)), values[0])


def test_solve_certifies_large_rewards_at_a_discount_near_1():
    rows = [(0, 0, 1, 1, 0, False), (1, 0, 2, 1, -1e4, False), (1, 1, 1, 1, 1e4, False)]
    rows += [(2, 0, 4, 1, 1e4, True), (2, 1, 2, 1, -1e4, False), (3, 0, 1, 1, 1e4, False)]
    model = ox.TabularMDP.from_rows(rows, start="uniform", columns=("reward", "terminated"))
    utility = ox.Reward() + 0.3 * ox.Entropy(actions=True)
    result = ox.solve(ox.Problem(model, utility, discount=0.9999))
    assert (result.status, result.value) == ("optimal", pytest.approx(7.5e7, rel=1e-6))


@pytest.mark.parametrize("discount", [0.9999, 0.999999])
def test_solve_certifies_terminating_episodes_at_a_discount_near_1(discount):
    reward, regularized = (
        ox.solve(ox.Problem(make_lake_model(400), utility, discount=discount))
        for utility in (ox.Reward(), ox.Reward() + 0.1 * ox.Entropy())
    )
    assert regularized.status == "optimal"
    assert -regularized.gap <= regularized.value - reward.value <= 0.1 * np.log(400) + reward.gap


def test_gap_excludes_the_rounding_error_of_an_unvisited_penalty():
    rows = [("safe", "rest", "safe", 1, 1e-4), ("safe", "leap", "ruin", 1, 0)]
    model = ox.TabularMDP.from_rows([*rows, ("ruin", "rest", "ruin", 1, -1e9)], start="safe")
    assert_certified(ox.solve(ox.Problem(model, discount=0.9999)), 1.0)


def test_solve_certifies_renyi_entropy_with_nearly_unreachable_states():
    long, short = (
        ox.solve(ox.Problem(FAMILIES["queue"](capacity), ox.Entropy(order=0.5), discount=0.9))
        for capacity in (2_000, 200)
    )
    assert long.status == "optimal"
    assert long.value == pytest.approx(short.value, abs=max(long.gap, short.gap))


def test_oversized_features_are_rejected_by_solve_but_not_by_evaluate(monkeypatch):
    monkeypatch.setattr(features, "_MAX_MATRIX_ENTRIES", 100)
    table = np.random.default_rng(0).normal(size=(7, 4))
    problem = ox.Problem(build_random_model(0), ox.Design(table), discount=0.9)
    with pytest.raises(ox.InputError, match="fewer features"):
        ox.solve(problem)
    evaluation = ox.evaluate(problem, build_uniform_policy(problem.model))
    information = (table.T * evaluation.occupancy.sum(axis=1) / 10) @ table + 1e-3 * np.eye(4)
    assert evaluation.value == pytest.approx(np.linalg.slogdet(information)[1])


def test_learn_evaluates_the_return_risk_of_a_float32_network():
    problem = ox.Problem(build_random_model(1), ox.CVaR(0.3, of="return"), horizon=3)
    assert ox.learn(problem, "nvrpg", episodes=20).value <= ox.solve(problem).value + 1e-6


def test_solve_matches_built_in_terms_for_a_large_custom_utility():
    model = make_lake_model(400)
    target = np.random.default_rng(0).dirichlet(np.ones(1600)).reshape(400, 4)
    built_in = ox.Entropy() + 50 * ox.Imitation(target=target, divergence="squared")
    custom = ox.Utility(
        lambda x: entr(x.sum(axis=1) / 20).sum() - 50 * ((x / 20 - target) ** 2).sum(), concave=True
    )
    expected = ox.solve(ox.Problem(model, built_in, discount=0.95))
    result = ox.solve(ox.Problem(model, custom, discount=0.95))
    assert expected.status == result.status == "optimal"
    assert expected.value == pytest.approx(result.value, abs=1e-5)


@pytest.mark.parametrize("state_count", [1000, 2500])
def test_feature_matrix_is_independent_of_batching(state_count):
    model = make_lake_model(state_count)
    utility = ox.Utility(jnp.sum, features=lambda step: jnp.stack([step.reward, 1.0]))
    step_features = ox.Problem(model, utility).model_objective.features[0]
    matrix = FeatureMatrix.from_model(model, step_features).pair_features
    expected = np.bincount(model.pair, model.probability * model.signals["reward"], matrix.shape[0])
    assert np.allclose(matrix.toarray(), np.column_stack([expected, model.has_outcomes.ravel()]))


@pytest.mark.parametrize("settings", [(0.9, None), (1.0, 5)])
def test_maximize_reward_matches_cvxpy(settings):
    model = build_random_model(1)
    criterion = Criterion(*settings)
    rewards = np.random.default_rng(0).normal(size=model.shape)
    polytope = build_polytope(model, criterion)
    reward = polytope.expand_reward(
        polytope.pad_restart_pair(rewards.ravel()[polytope.pair_indices])
    )
    plan = polytope.maximize_reward(reward, StoppingCriteria())
    occupancy = compute_occupancy(model, criterion, polytope.to_policy_table(plan.policy))
    reference = ReferenceProblem(model, *settings)
    optimum = reference.maximize(rewards.ravel() @ reference.pair_mass)
    assert (rewards * occupancy.pair_mass).sum() == pytest.approx(optimum)


def test_optimize_policy_relaxes_an_infeasible_bound_to_the_nearest():
    model = build_bandit(fast=[(1, 1, 3)], slow=[(1, 0, 1)])
    problem = ox.Problem(model, constraints=[ox.Mean("cost") <= 0.5])
    optimum = optimize_policy(
        model, problem.criterion, problem.model_objective, relax_infeasible=True
    )
    assert optimum.constraint_values == pytest.approx([1], abs=1e-5)


def test_optimize_policy_does_not_recompile_for_a_model_of_the_same_shape(caplog):
    utility = ox.Entropy() + ox.Design(np.random.default_rng(0).normal(size=(7, 4)))
    problem = ox.Problem(build_random_model(0), utility)
    with jax.log_compiles():
        optimize_policy(problem.model, problem.criterion, problem.model_objective)
        assert "Compiling" in caplog.text
        caplog.clear()
        for seed in (1, 2):
            optimize_policy(build_random_model(seed), problem.criterion, problem.model_objective)
    assert "Compiling" not in caplog.text
