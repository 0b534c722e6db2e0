"""Seeded random models, and their occupancy polytopes as dense cvxpy problems."""

import warnings

import cvxpy as cp
import jax.numpy as jnp
import numpy as np

import occupax as ox

STATE_COUNT = 7
ACTION_COUNT = 3
CRITERIA = {
    "stay": {"discount": 0.9},
    "stop": {"discount": 0.95, "after_end": "stop"},
    "restart": {"discount": 0.99, "after_end": "restart"},
    "horizon": {"horizon": 6},
    "horizon-restart": {"horizon": 5, "discount": 0.9, "after_end": "restart"},
    "average": {"average": True},
}


def build_random_model(
    seed, state_count=STATE_COUNT, action_count=ACTION_COUNT, termination_probability=0.15
):
    """Some pairs are masked, some outcomes terminate, and an odd `seed` gives two start states."""
    rng = np.random.default_rng(seed)
    has_outcomes = rng.random((state_count, action_count)) < 0.85
    has_outcomes[:, 0] = True
    state, action = (np.repeat(indices, 3) for indices in np.nonzero(has_outcomes))
    next_state = rng.integers(state_count, size=len(state))
    terminated = rng.random(len(state)) < termination_probability
    # A cycle through the first action makes the model communicating.
    is_cycle = (action == 0) & (np.arange(len(state)) % 3 == 0)
    next_state[is_cycle] = (state[is_cycle] + 1) % state_count
    terminated[is_cycle] = False
    return ox.TabularMDP(
        range(state_count),
        range(action_count),
        state=state,
        action=action,
        next_state=next_state,
        probability=rng.dirichlet(np.full(3, 2.0), len(state) // 3).ravel(),
        terminated=terminated,
        start={0: 0.7, 1: 0.3} if seed % 2 else 0,
        signals={
            "reward": rng.normal(size=len(state)).round(1),
            "cost": rng.random(len(state)),
            "gain": rng.random((len(state), 3)),
        },
    )


def build_uniform_policy(model):
    return model.action_mask / model.action_mask.sum(axis=1, keepdims=True)


class ReferenceProblem:
    """`pair_mass` is λ before termination, and `table` is λ as utilities see it."""

    def __init__(self, model, discount=1.0, horizon=None, average=False, after_end="stay"):
        self.model = model
        state_count, action_count = model.shape
        pair_count = state_count * action_count
        transition, termination = np.zeros((2, pair_count, state_count))
        for matrix, rows in ((transition, ~model.terminated), (termination, model.terminated)):
            np.add.at(matrix, (model.pair[rows], model.next_state[rows]), model.probability[rows])
        if average or after_end == "restart":
            transition = transition + np.outer(termination.sum(axis=1), model.start)
            after_end = "restart"
        outflow = np.kron(np.eye(state_count), np.ones(action_count))
        stages = [cp.Variable(pair_count, nonneg=True) for _ in range(horizon or 1)]
        self.equations = [cp.multiply(~model.has_outcomes.ravel(), x) == 0 for x in stages]
        if horizon:
            inflows = [model.start] + [discount * transition.T @ x for x in stages]
            self.equations += [
                outflow @ x == inflow for x, inflow in zip(stages, inflows, strict=False)
            ]
            absorbing_weights = [
                sum(discount**k for k in range(1, horizon - time)) for time in range(horizon)
            ]
            self.mass = 1 + absorbing_weights[0]
        elif average:
            self.equations += [(outflow - transition.T) @ stages[0] == 0, cp.sum(stages[0]) == 1]
            self.mass = 1.0
            absorbing_weights = [0.0]
        else:
            self.equations += [(outflow - discount * transition.T) @ stages[0] == model.start]
            self.mass = 1 / (1 - discount)
            absorbing_weights = [discount / (1 - discount)]
        self.pair_mass = sum(stages)
        absorbing_mass = termination.T @ sum(
            weight * x for weight, x in zip(absorbing_weights, stages, strict=True)
        )
        state_to_pairs = outflow.T * build_uniform_policy(model).reshape(-1, 1)
        self.table = self.pair_mass + (after_end == "stay") * state_to_pairs @ absorbing_mass
        self.state_distribution = outflow @ self.table / self.mass
        self.step_count = cp.sum(self.pair_mass)

    def build_total(self, signal):
        """`signal` is a name, or one value for each row of the model."""
        row_values = self.model.signals[signal] if isinstance(signal, str) else signal
        weights = np.zeros((self.model.has_outcomes.size, len(row_values)))
        weights[self.model.pair, np.arange(len(row_values))] = self.model.probability
        return self.pair_mass @ (weights @ row_values)

    def build_state_entropy(self):
        return cp.sum(cp.entr(self.state_distribution))

    def maximize(self, objective, *constraints):
        """Return the optimal value, or -inf if the problem is infeasible."""
        problem = cp.Problem(cp.Maximize(objective), [*self.equations, *constraints])
        with warnings.catch_warnings(action="ignore"):
            problem.solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
        return problem.value


def get_gain(step):
    return step.signals["gain"]


def build_utility_cases(state_count=STATE_COUNT, action_count=ACTION_COUNT):
    """Map each name to a utility, and a function from a `ReferenceProblem` to its formula."""
    rng = np.random.default_rng(0)
    target = rng.dirichlet(np.ones(state_count * action_count))
    target_table = target.reshape(state_count, action_count)
    state_target = target_table.sum(1)
    features = rng.normal(size=(state_count, 3))

    def build_information_matrix(p):
        return features.T @ cp.diag(p.state_distribution) @ features + 1e-3 * np.eye(3)

    def build_negative_js(p):
        distribution = p.table / p.mass
        mixture = (distribution + target) / 2
        return -cp.sum(cp.rel_entr(distribution, mixture) + cp.rel_entr(target, mixture)) / 2

    def build_gain_deviation(p):
        gain = p.build_total("gain")
        return cp.norm(gain - cp.sum(gain) / 3)

    def declare_concave(function, features=None):
        return ox.Utility(function, features=features, concave=True)

    return {
        "reward": (ox.Reward(), lambda p: p.build_total("reward")),
        "entropy": (ox.Entropy(), lambda p: p.build_state_entropy()),
        "reward+pair-entropy": (
            ox.Reward() + 0.3 * ox.Entropy(actions=True),
            lambda p: p.build_total("reward") + 0.3 * cp.sum(cp.entr(p.table / p.mass)),
        ),
        "coverage": (
            ox.LogCoverage(),
            lambda p: cp.sum(cp.log(p.state_distribution * p.mass + 0.125)),
        ),
        "renyi-half": (
            ox.Entropy(order=0.5),
            lambda p: 2 * cp.log(cp.sum(cp.sqrt(p.state_distribution))),
        ),
        "js": (ox.Imitation(target=target_table), build_negative_js),
        "kl": (
            ox.Imitation(target=state_target, divergence="kl"),
            lambda p: -cp.sum(cp.rel_entr(state_target, p.state_distribution)),
        ),
        "design-D": (ox.Design(features), lambda p: cp.log_det(build_information_matrix(p))),
        "design-A": (ox.Design(features, "A"), lambda p: -cp.tr_inv(build_information_matrix(p))),
        "design-E": (
            ox.Design(features, "E"),
            lambda p: cp.lambda_min(build_information_matrix(p)),
        ),
        "max-min": (declare_concave(jnp.min, get_gain), lambda p: cp.min(p.build_total("gain"))),
        "nash": (
            declare_concave(lambda z: jnp.log(z).sum(), get_gain),
            lambda p: cp.sum(cp.log(p.build_total("gain"))),
        ),
        "norm": (
            declare_concave(lambda z: -jnp.linalg.norm(z - z.mean()), get_gain)
            + 0.05 * ox.Reward(),
            lambda p: 0.05 * p.build_total("reward") - build_gain_deviation(p),
        ),
        "squares": (
            declare_concave(lambda x: -((x - target_table) ** 2).sum()),
            lambda p: -cp.sum_squares(p.table - target),
        ),
        "distance": (
            declare_concave(lambda x: -jnp.abs(x.sum(axis=1) - 3 * state_target).sum())
            + ox.Reward(),
            lambda p: (
                p.build_total("reward") - cp.norm1(p.state_distribution * p.mass - 3 * state_target)
            ),
        ),
        "least-visited": (
            declare_concave(lambda x: x.sum(axis=1).min()),
            lambda p: cp.min(p.state_distribution) * p.mass,
        ),
    }


def build_constraint_cases(model, criterion):
    """Map each name to constraints that are tight under the uniform policy, and their formulas."""

    def evaluate_uniform(utility):
        problem = ox.Problem(model, utility, **criterion)
        return ox.evaluate(problem, build_uniform_policy(model)).value

    total = evaluate_uniform(ox.Total("cost"))
    mean = evaluate_uniform(ox.Mean("cost"))
    reward = evaluate_uniform(ox.Reward())
    cases = {
        "none": ([], lambda p: []),
        "total": ([ox.Total("cost") <= total], lambda p: [p.build_total("cost") <= total]),
        "mean+reward": (
            [ox.Mean("cost") <= mean, ox.Reward() >= reward],
            lambda p: [
                p.build_total("cost") <= mean * p.step_count,
                p.build_total("reward") >= reward,
            ],
        ),
    }
    if criterion.get("after_end") != "stop":
        entropy = evaluate_uniform(ox.Entropy())
        cases["entropy"] = (
            [ox.Entropy() >= entropy],
            lambda p: [p.build_state_entropy() >= entropy],
        )
    return cases


def build_bandit(**arms):
    """Build a one-state model. Each action's outcomes are (probability, reward, cost)."""
    rows = [("here", name, "here", *outcome) for name, arm in arms.items() for outcome in arm]
    return ox.TabularMDP.from_rows(rows, start="here", columns=("reward", "cost"))


def assert_certified(result, optimum, tolerance=1e-6):
    """Assert that the gap is within `tolerance` and bounds the error, up to cvxpy's accuracy."""
    scale = max(1, abs(optimum))
    assert result.status == "optimal"
    assert result.gap <= tolerance * max(1, abs(result.value))
    assert -3e-7 * scale <= optimum - result.value <= result.gap + 3e-8 * scale
    assert all(report.met for report in result.constraints)
