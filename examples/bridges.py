"""Bridge maintenance under a yearly budget, against the best threshold rule.

Each bridge has a grade, from 0 (closed) up to new, and joints that are sealed or leak. Leaks make
it decay faster. Money is in thousands, for each bridge and year.

    python examples/bridges.py [--small]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

import occupax as ox

SPEND = {"wait": 0, "reseal": 25, "repair": 260, "replace": 900}
ROADWORKS = {"wait": 0, "reseal": 1, "repair": 15, "replace": 60}  # Delay cost to drivers.
BUDGET = 30


def simulate_decay(grade, leaks, grade_count):
    """Yield each state that a year of wear can lead to, with its probability."""
    decay_probability = (0.035 if leaks else 0.012) * grade_count
    leak_probability = 1.0 if leaks else 0.2
    grades = ((grade, 1 - decay_probability), (max(grade - 1, 0), decay_probability))
    joints = ((False, 1 - leak_probability), (True, leak_probability))
    for next_grade, grade_probability in grades:
        for next_leaks, joints_probability in joints:
            yield (next_grade, next_leaks), grade_probability * joints_probability


def build_model(grade_count):
    best_grade = grade_count - 1
    rows = []
    for grade in range(grade_count):
        for leaks in (False, True):
            state = (grade, leaks)
            delay = 400 * (1 - grade / best_grade) ** 3  # The cost of weight limits and detours.
            treated_states = {
                "wait": state,
                "reseal": (grade, False),
                "repair": (min(grade + grade_count // 3, best_grade - 1), leaks),
                "replace": (best_grade, False),
            }
            for action, treated_state in treated_states.items():
                reward = -delay - ROADWORKS[action]
                for next_state, probability in simulate_decay(*treated_state, grade_count):
                    rows.append((state, action, next_state, probability, reward, SPEND[action]))
    return ox.TabularMDP.from_rows(
        rows, start=(best_grade, False), columns=("reward", "spend"), name="bridges"
    )


def problem(small=False):
    budget = ox.Mean("spend") <= BUDGET
    return ox.Problem(
        build_model(6 if small else 9), ox.Reward(), average=True, constraints=[budget]
    )


def evaluate_threshold_rules(problem):
    """Evaluate every rule of the form "repair (or replace) at this grade or below, else wait"."""
    bridges = problem.model
    grades = np.array([grade for grade, _ in bridges.states])
    one_hot = dict(zip(bridges.actions, np.eye(len(SPEND)), strict=True))
    for action in ("repair", "replace"):
        for threshold in range(grades.max()):
            table = np.where((grades <= threshold)[:, None], one_hot[action], one_hot["wait"])
            yield f"{action} at grade {threshold}", ox.evaluate(problem, table)


def main(small=False):
    bridge_problem = problem(small)
    solved = ox.solve(bridge_problem)
    learned = ox.learn(bridge_problem, episodes=50 if small else 300)
    rules = dict(evaluate_threshold_rules(bridge_problem))
    affordable = [name for name, rule in rules.items() if rule.constraints[0].met]
    best_rule = max(affordable, key=lambda name: rules[name].value)
    results = {best_rule: rules[best_rule], "learn": learned, "solve": solved}
    for name, result in results.items():
        print(f"{name:20} delay {-result.value:6.1f}   spend {result.constraints[0].use:5.1f}")

    figure, (tradeoff_axes, policy_axes) = plt.subplots(
        1, 2, figsize=(10, 3.8), layout="constrained"
    )
    points = [(rule.constraints[0].use, -rule.value) for rule in rules.values()]
    tradeoff_axes.plot(*np.transpose(points), "o", color="0.7", label="threshold rules")
    for (name, result), marker in zip(results.items(), "ox*", strict=True):
        tradeoff_axes.plot(
            result.constraints[0].use, -result.value, marker, markersize=10, label=name
        )
    tradeoff_axes.axvline(BUDGET, color="k", linestyle=":", label="budget")
    tradeoff_axes.set(
        xlabel="yearly spend", ylabel="yearly cost of delays", xlim=(0, 110), yscale="log"
    )
    tradeoff_axes.legend()
    visited = solved.occupancy.sum(axis=1) > 1e-6
    names = [f"{grade}{' leaks' * leaks}" for grade, leaks in bridge_problem.model.states]
    image = policy_axes.imshow(solved.policy.table()[visited].T, cmap="Blues", aspect="auto")
    policy_axes.set_xticks(range(visited.sum()), np.array(names)[visited], rotation=90)
    policy_axes.set_yticks(range(len(SPEND)), list(bridge_problem.model.actions))
    policy_axes.set(xlabel="grade", title="The optimal plan")
    figure.colorbar(image, label="probability")
    figure.savefig("bridges.png")
    return results


if __name__ == "__main__":
    main("--small" in sys.argv)
