"""`solve` against cvxpy on nonlinear utilities.

Each peer runs in a separate, warm process. It times out at `TIMEOUT_FACTOR` times the duration of
`solve`, at `MAX_TIMEOUT_SECONDS`, or at the time of a faster peer. Its solution counts if its
policy is within 1e-3 of the optimum; a gap above the 1e-6 that `solve` must certify is printed.
"""

import multiprocessing
import resource
import time
import warnings

import numpy as np

import occupax as ox
from benchmarks.exact.solver_models import FAMILIES, Matrices, make_lake_model

TIMEOUT_FACTOR = 10
MAX_TIMEOUT_SECONDS = 18.0
CASES = ((0.9, "entropy"), (0.99, "reward + entropy"), (0.999, "entropy"))
IMPORTS = ["cvxpy", "benchmarks.exact.solver", "occupax.api.solve", "occupax.utilities.exploration"]
PEERS = {"CLARABEL": {}, "SCS": {"eps": 1e-6}}


def time_call(function, repeats=1):
    """Return the minimum time of `repeats` calls, and the result."""
    times = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start_time)
    return min(times), result


def run_in_process(timeout, function, *arguments, warm_up=int):
    """Return the function's result from a new process, or None after `timeout` seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(IMPORTS)
    with context.Pool(1) as pool:
        pool.apply(warm_up)
        try:
            return pool.apply_async(function, arguments).get(timeout)
        except multiprocessing.TimeoutError:
            return None


def make_problem(model, discount, utility):
    mixed = (1 - discount) * ox.Reward() + 0.1 * ox.Entropy()
    return ox.Problem(model, ox.Entropy() if utility == "entropy" else mixed, discount=discount)


def solve_with_cvxpy(matrices, discount, utility, solver):
    import cvxpy as cp

    def solve_program():
        x = cp.Variable(len(matrices.reward), nonneg=True)
        objective = cp.sum(cp.entr(matrices.state_distribution @ x))
        if utility != "entropy":
            objective = (1 - discount) * matrices.reward @ x + 0.1 * objective
        problem = cp.Problem(cp.Maximize(objective), [matrices.balance @ x == matrices.start])
        try:
            with warnings.catch_warnings(action="ignore"):
                problem.solve(solver, **PEERS[solver])
        except cp.SolverError:
            return None
        return x.value

    return time_call(solve_program)


def warm_up_cvxpy():
    for solver in PEERS:
        solve_with_cvxpy(Matrices.from_model(make_lake_model(16), 0.9), *CASES[1], solver)


def time_first_solve(family, state_count, discount, utility):
    """Return the seconds, peak GB and value. Call it in a process that has traced nothing."""
    model = FAMILIES[family](state_count)
    seconds, result = time_call(lambda: ox.solve(make_problem(model, discount, utility)))
    assert result.status == "optimal"
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, result.value


def compare_solvers(family, state_count, discount, utility):
    model = FAMILIES[family](state_count)
    case = (discount, utility)
    cold_seconds = run_in_process(None, time_first_solve, family, state_count, *case)[0]
    problem = make_problem(model, *case)
    warm_seconds, result = time_call(lambda: ox.solve(problem), 3 if cold_seconds < 0.5 else 1)
    assert result.status == "optimal"
    matrices = Matrices.from_model(model, discount)
    verdicts = []
    peer_seconds = min(TIMEOUT_FACTOR * warm_seconds, MAX_TIMEOUT_SECONDS)
    timeout = peer_seconds
    for solver in PEERS:
        peer_result = run_in_process(
            peer_seconds + 0.1, solve_with_cvxpy, matrices, *case, solver, warm_up=warm_up_cvxpy
        )
        seconds, x = peer_result or (None, None)
        if x is None:
            verdicts.append(f"{solver} {'stopped' if seconds is None else 'failed'}")
            continue
        table = np.full(model.shape, 1e-300)
        table[model.has_outcomes] += np.maximum(x, 0)
        value = ox.evaluate(problem, table / table.sum(axis=1, keepdims=True)).value
        relative_gap = (result.value - value) / max(1, abs(value))
        verdicts.append(
            f"{solver} {seconds:.3g} s" + f" but {relative_gap:.0e} short" * (relative_gap > 1e-6)
        )
        peer_seconds = min(peer_seconds, seconds) if relative_gap <= 1e-3 else peer_seconds
    ratio = f"{'>' * (peer_seconds == timeout)}{peer_seconds / warm_seconds:.1f}x"
    print(
        f"{family:<9} {state_count:>6} {discount:<5} {utility:<16} first {cold_seconds:.3f} s, "
        f"{peer_seconds / cold_seconds:.1f}x; again {warm_seconds:.3f} s, {ratio:>6}  "
        f"({'; '.join(verdicts)})",
        flush=True,
    )


def benchmark_largest_lake(side):
    seconds, memory, value = run_in_process(
        None, time_first_solve, "lake", side**2, 0.99, "entropy"
    )
    print(f"entropy on {side**2:,} cells: {value:.6f} in {seconds:.1f} s and {memory:.2f} GB")


def main(quick):
    for state_count in (1_000,) if quick else (1_000, 10_000):
        for family in FAMILIES:
            for case in CASES[1:2] if quick else CASES:
                compare_solvers(family, state_count, *case)
    benchmark_largest_lake(100 if quick else 316)
