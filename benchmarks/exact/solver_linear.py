"""`solve` on plain rewards: against QuantEcon, against HiGHS under a budget, and from a large CSV.

Every side starts from its own form of the model, already built. Only `solve` also evaluates its
policy again and proves a bound.
"""

import resource
import tempfile
from pathlib import Path

import highspy
import numpy as np
from scipy import sparse
from scipy.sparse import linalg

import occupax as ox
from benchmarks.exact.solver import TIMEOUT_FACTOR, run_in_process, time_call
from benchmarks.exact.solver_models import FAMILIES, Matrices, make_lake_model

DISCOUNTS = (0.9, 0.99, 0.999)


def time_quantecon(matrices, discount, value, has_fill_in):
    """Time the faster of QuantEcon's two best methods. Termination becomes an absorbing state."""
    from quantecon.markov import DiscreteDP

    transitions = matrices.transitions
    state_count = matrices.transitions.shape[1]
    reward = matrices.reward * (1 - discount)
    state = matrices.state
    action = matrices.action
    if (termination_probability := 1 - transitions.sum(axis=1)).max() > 1e-9:
        absorbing_column = sparse.csr_array(
            (termination_probability * (termination_probability > 1e-9))[:, None]
        )
        transitions = sparse.block_array(
            [[transitions, absorbing_column], [None, sparse.eye_array(1)]], format="csr"
        )
        reward = np.append(reward, 0)
        state = np.append(state, state_count)
        action = np.append(action, 0)
    peer = DiscreteDP(reward, sparse.csr_matrix(transitions), discount, state, action)
    times = {}
    for method in ("mpi",) if has_fill_in else ("mpi", "pi"):
        settings = {"method": method, "epsilon": 1e-6 * max(1, abs(value)), "max_iter": 10_000}
        if method == "pi":
            settings["max_iter"] = 100
        times[method], solution = time_call(lambda: peer.solve(**settings), 3)  # noqa: B023
        assert abs(solution.v[0] - value) <= 2e-6 * max(1, abs(value))
    chain = discount * peer.RQ_sigma(solution.sigma)[1]
    return min(times.values()), min(times, key=times.get), time_scipy_occupancy(chain, has_fill_in)


def time_scipy_occupancy(chain, has_fill_in):
    """Return the seconds for the policy's occupancy by SciPy's faster solver."""
    system = (sparse.eye_array(chain.shape[0]) - chain.T).tocsc()
    start = np.eye(1, chain.shape[0])[0]
    initial_guess = np.full(chain.shape[0], 1e-3)
    seconds, (_, failed) = time_call(
        lambda: linalg.bicgstab(system, start, initial_guess, rtol=1e-12, maxiter=300), 3
    )
    direct_seconds = (
        np.inf if has_fill_in else time_call(lambda: linalg.spsolve(system, start), 3)[0]
    )
    assert not (has_fill_in and failed)
    return direct_seconds if failed else min(seconds, direct_seconds)


def solve_with_highs(matrices, budget, method):
    matrix = sparse.vstack([matrices.balance, matrices.cost[None]], format="csc")
    program = highspy.HighsLp()
    highs = highspy.Highs()
    program.num_row_, program.num_col_ = matrix.shape
    program.col_cost_ = -matrices.reward
    program.col_lower_ = np.zeros(matrix.shape[1])
    program.col_upper_ = np.full(matrix.shape[1], np.inf)
    program.row_lower_ = np.append(matrices.start, -np.inf)
    program.row_upper_ = np.append(matrices.start, budget)
    entries = program.a_matrix_
    entries.start_ = matrix.indptr
    entries.index_ = matrix.indices
    entries.value_ = matrix.data
    highs.setOptionValue("output_flag", False)
    highs.setOptionValue("solver", method)
    highs.passModel(program)
    return time_call(highs.run)[0], -highs.getObjectiveValue()


def compare_solvers(family, state_count, discount):
    model = FAMILIES[family](state_count)
    matrices = Matrices.from_model(model, discount)

    def solve(utility, *constraints):
        return ox.solve(ox.Problem(model, utility, discount=discount, constraints=constraints))

    solve_seconds, unconstrained = time_call(lambda: solve(ox.Reward()), 3)
    quantecon_seconds, method, scipy_seconds = time_quantecon(
        matrices, discount, unconstrained.value, family == "random"
    )
    line = (
        f"{family:<9} {state_count:>6} {discount:<5} plain {solve_seconds:.4f} s, "
        f"{quantecon_seconds / solve_seconds:.2f}x {method}"
        f", {(quantecon_seconds + scipy_seconds) / solve_seconds:.2f}x with the occupancy"
    )

    unconstrained_cost = solve(ox.Reward(), ox.Total("cost") <= 1e9).constraints[0].use
    budget = (unconstrained_cost - solve(-ox.Total("cost")).value) / 2
    solve_seconds, constrained = time_call(
        lambda: solve(ox.Reward(), ox.Total("cost") <= budget), 2
    )
    assert unconstrained.status == constrained.status == "optimal"
    timeout = highs_seconds = TIMEOUT_FACTOR * solve_seconds
    for method in ("simplex", "ipm"):
        seconds, value = run_in_process(
            highs_seconds + 0.1, solve_with_highs, matrices, budget, method
        ) or (highs_seconds, 0)
        # HiGHS is given a hundred times the tolerance, since it often needs that.
        if abs(value - constrained.value) <= 1e-4 * max(1, abs(value)):
            highs_seconds = min(highs_seconds, seconds)
    print(
        f"{line}; budget {solve_seconds:.3f} s, "
        f"{'>' * (highs_seconds == timeout)}{highs_seconds / solve_seconds:.1f}x",
        flush=True,
    )


def time_csv_solve(path):
    read_seconds, model = time_call(lambda: ox.read_model(path, start="0"))
    solve_seconds, result = time_call(lambda: ox.solve(ox.Problem(model)))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return (
        f"{len(model.states):,} states from {len(model.state):,} rows of CSV: read in "
        f"{read_seconds:.1f} s, {result.status} in {solve_seconds:.1f} s, {memory:.2f} GB"
    )


def benchmark_largest_csv(state_count):
    import polars

    model = make_lake_model(state_count)
    names = ("state", "action", "next_state", "probability", "terminated")
    columns = {name: getattr(model, name) for name in names} | {"reward": model.signals["reward"]}
    with tempfile.TemporaryDirectory() as directory:
        polars.DataFrame(columns).write_csv(path := Path(directory) / "lake.csv")
        print(run_in_process(None, time_csv_solve, path))


def main(quick):
    for state_count in (1_000,) if quick else (1_000, 10_000):
        for family in FAMILIES:
            for discount in DISCOUNTS[1:2] if quick else DISCOUNTS:
                compare_solvers(family, state_count, discount)
    benchmark_largest_csv(10_000 if quick else 1_000_000)
