"""The default learner on finite problems whose reward no undirected exploration finds."""

import numpy as np

import occupax as ox


def make_lock(state_count):
    """The right action, random in each state, advances. The wrong one pays 0.01 and restarts."""
    last = state_count - 1
    rows = [(last, action, last, 1.0, 100.0) for action in range(2)]
    for state, key in enumerate(np.random.default_rng(0).integers(2, size=last).tolist()):
        rows += [(state, key, state + 1, 1.0, 0.0), (state, 1 - key, 0, 1.0, 0.01)]
    return ox.TabularMDP.from_rows(rows, start=0)


def make_deep_sea(size):
    """Each step descends one row. Going right costs 0.01 in all, and `size` times pays 1."""
    right_actions = np.random.default_rng(0).integers(2, size=(size, size))
    rows = []
    for depth in range(size):
        is_last = depth == size - 1
        for column in range(depth + 1):
            right = int(right_actions[depth, column])
            reward = float(column == size - 1) - 0.01 / size
            state = (depth, column)
            rows.append((state, right, (depth + 1, column + 1), 1.0, reward, is_last))
            rows.append((state, 1 - right, (depth + 1, max(column - 1, 0)), 1.0, 0.0, is_last))
    return ox.TabularMDP.from_rows(rows, start=(0, 0), columns=("reward", "terminated"))


def make_river_swim(state_count, offset=0.0):
    """Going left is sure and pays 0.005 at the bank. Going right is slow and pays 1 at the end."""
    last = state_count - 1
    rows = [(0, "left", 0, 1.0, 0.005), (0, "right", 0, 0.4, 0.0), (0, "right", 1, 0.6, 0.0)]
    rows += [(state, "left", state - 1, 1.0, 0.0) for state in range(1, state_count)]
    for state in range(1, last):
        moves = {state - 1: 0.05, state: 0.6, state + 1: 0.35}
        rows += [(state, "right", *move, 0.0) for move in moves.items()]
    rows += [(last, "right", last - 1, 0.4, 0.0), (last, "right", last, 0.6, 1.0)]
    rows = [(*row[:-1], row[-1] + offset) for row in rows]
    return ox.TabularMDP.from_rows(rows, start=0)


def main(quick):
    cases = [
        ("Lock of 40", ox.Problem(make_lock(40)), None),
        ("Lock of 100", ox.Problem(make_lock(100)), 100_000),
        ("DeepSea 30", ox.Problem(make_deep_sea(30)), None),
        ("RiverSwim 50, average", ox.Problem(make_river_swim(50), average=True), None),
    ]
    seeds = range(2 if quick else 10)
    for title, problem, steps in cases:
        optimum = ox.solve(problem).value
        results = [ox.learn(problem, steps=steps, seed=seed) for seed in seeds]
        solved_count = sum(result.value >= 0.999 * optimum for result in results)
        median_steps = np.median([result.steps for result in results])
        print(
            f"{title}: optimum {optimum:.4g}, reached by {solved_count} of {len(seeds)} seeds, "
            f"median {median_steps:,.0f} steps",
            flush=True,
        )
