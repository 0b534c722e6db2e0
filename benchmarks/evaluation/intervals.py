"""How often the 95% intervals of `evaluate` cover the exact value, over 200 seeds.

Each case hides a known model behind an environment, so the exact value is there to compare with.
"""

import bisect

import gymnasium
import numpy as np

import occupax as ox
from occupax.envs.jax.protocol import TabularEnvironment


class Stepped(gymnasium.Env):
    """A Gymnasium environment that samples `model` without exposing its table."""

    def __init__(self, model):
        self.observation_space = model.states.space
        self.action_space = model.actions.space
        self.start_state = int(model.start.argmax())
        self.outcomes = {}
        for row, pair in enumerate(zip(model.state.tolist(), model.action.tolist(), strict=True)):
            cumulative, steps = self.outcomes.setdefault(pair, ([0.0], []))
            info = {name: float(column[row]) for name, column in model.signals.items()}
            terminated = bool(model.terminated[row])
            steps.append((int(model.next_state[row]), info.pop("reward"), terminated, False, info))
            cumulative.append(cumulative[-1] + model.probability[row])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.start_state
        return self.state, {}

    def step(self, action):
        cumulative, steps = self.outcomes[self.state, action]
        step = steps[bisect.bisect(cumulative, self.np_random.random(), hi=len(steps)) - 1]
        self.state = step[0]
        return step


def machine(wear_probability):
    """Return a machine that wears through 12 grades, and is rarely replaced."""
    rows = []
    for grade in range(12):
        for action, replacement_probability in enumerate((0.0, wear_probability / 2)):
            next_grade = min(grade + 1, 11)
            reward = 12.0 - grade
            rows += [
                (grade, action, grade, 1 - wear_probability - replacement_probability, reward, 0),
                (grade, action, next_grade, wear_probability, reward - 3, 1),
                (grade, action, 0, replacement_probability, -20, 30),
            ]
    return ox.TabularMDP.from_rows(rows, start=0, columns=("reward", "cost"))


def cases():
    """Return each case's model, time limit (None for compiled sampling), utility and settings."""
    small, large = (ox.TabularMDP.from_gymnasium(f"FrozenLake{size}-v1") for size in ("", "8x8"))
    fast_machine = machine(0.1)
    slow_machine = machine(0.02)
    costs = {"constraints": [ox.Total("cost") <= 1, ox.Mean("cost") <= 1], "discount": 0.95}
    design = ox.Design(np.vander(np.linspace(-1, 1, 12), 3))
    imitation = ox.Imitation(target=np.arange(1.0, 13))
    return {
        "Reward; total and mean of a cost": (fast_machine, None, ox.Reward(), costs),
        "The same, stepped": (fast_machine, 10_000, ox.Reward(), costs),
        "The same, cut at 20 steps": (fast_machine, 20, ox.Reward(), costs),
        "Reward in 1.4% of episodes": (small, None, ox.Reward(), {}),
        "Reward in 0.2% of episodes, stepped": (large, 10_000, ox.Reward(), {}),
        "Entropy": (large, None, ox.Entropy(), {}),
        "Entropy, cut at 30 steps": (large, 30, ox.Entropy(), {}),
        "Log coverage": (large, None, ox.LogCoverage(), {}),
        "Jensen-Shannon": (fast_machine, None, imitation, {"discount": 0.95}),
        "D-design": (fast_machine, None, design, {"discount": 0.95}),
        "CVaR of the return": (fast_machine, None, ox.CVaR(0.1, of="return"), {"horizon": 15}),
        "Mean-variance of a step": (
            fast_machine,
            None,
            ox.MeanVariance(0.5, of="step"),
            {"horizon": 50},
        ),
        "Long-run average": (fast_machine, None, ox.Reward(), {"average": True}),
        "The same, mixing in hundreds of steps": (
            slow_machine,
            None,
            ox.Reward(),
            {"average": True},
        ),
        "The same, cut at 200 steps": (fast_machine, 200, ox.Reward(), {"average": True}),
    }


def coverage(model, time_limit, utility, settings, episodes, seeds):
    """Return the fraction of intervals that cover the exact value, and each constraint's."""
    return measure_interval_coverage(model, time_limit, utility, settings, episodes, seeds)[0]


def measure_interval_coverage(model, time_limit, utility, settings, episodes, seeds):
    """Return the covered and the withheld fractions. A withheld interval is infinite, so covers."""
    exact = ox.evaluate(ox.Problem(model, utility, **settings), "uniform")
    exact_values = np.array([exact.value, *(report.use for report in exact.constraints)])
    env = (
        gymnasium.wrappers.TimeLimit(Stepped(model), time_limit)
        if time_limit
        else TabularEnvironment.from_model(model)
    )
    problem = ox.Problem(env, utility, **settings)
    intervals = []
    for seed in seeds:
        result = ox.evaluate(problem, "uniform", episodes=episodes, seed=seed)
        intervals.append([result.interval, *(report.interval for report in result.constraints)])
    low, high = np.moveaxis(intervals, 2, 0)
    return ((low <= exact_values) & (exact_values <= high)).mean(axis=0), np.isinf(
        high - low
    ).mean()


def format_cell(covered_fractions, withheld_fraction):
    text = ", ".join(f"{100 * fraction:.1f}" for fraction in covered_fractions)
    return text + f" ({100 * withheld_fraction:.1f} withheld)" * bool(withheld_fraction)


def main(quick):
    print("| Case | 20 episodes | The default |\n|---|---|---|")
    seeds = range(3 if quick else 200)
    for name, case in cases().items():
        cells = [format_cell(*measure_interval_coverage(*case, size, seeds)) for size in (20, None)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
