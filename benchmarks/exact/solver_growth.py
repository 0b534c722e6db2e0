"""How `solve` scales where a utility's features couple several states, against one factorisation.

That happens where episodes can terminate in any state, and under a horizon.
"""

import occupax as ox
from benchmarks.api.everything_inputs import (
    build_grid_model,
    make_demonstrations,
    time_factorization,
)
from benchmarks.exact.solver import time_call

STATE_COUNTS = (500, 5_000, 20_000)
OBJECTIVES = {
    "entropy of pairs": lambda state_count: (ox.Entropy(actions=True), []),
    "imitation": lambda state_count: (ox.Imitation(make_demonstrations(state_count)), []),
    "log coverage": lambda state_count: (ox.LogCoverage(), []),
    "Rényi of order 2": lambda state_count: (ox.Entropy(order=2), []),
    "entropy under a limit": lambda state_count: (ox.Entropy(), [ox.Mean("cost") <= 1]),
}


def time_solve(problem, repeats):
    seconds, result = time_call(lambda: ox.solve(problem), repeats)
    assert result.status == "optimal"
    return seconds


def main(quick):
    baselines = {
        state_count: time_factorization(build_grid_model(state_count))
        for state_count in STATE_COUNTS[: 2 if quick else 3]
    }
    print("one factorisation:", ", ".join(f"{baseline:.2g} s" for baseline in baselines.values()))
    for name, make_objective in OBJECTIVES.items():
        cells = []
        for state_count, baseline in baselines.items():
            utility, constraints = make_objective(state_count)
            problem = ox.Problem(build_grid_model(state_count), utility, constraints=constraints)
            seconds = time_solve(problem, 2 if state_count < STATE_COUNTS[-1] else 1)
            cells.append(f"{state_count:,} states {seconds:.2g} s ({seconds / baseline:.0f}x)")
        print(f"{name}: {', '.join(cells)}", flush=True)
    for horizon in (10,) if quick else (10, 20, 30):
        seconds = time_solve(
            ox.Problem(build_grid_model(STATE_COUNTS[0]), ox.Entropy(), horizon=horizon), 1
        )
        print(
            f"entropy on {STATE_COUNTS[0]} states over {horizon} steps: {seconds:.2g} s", flush=True
        )
