"""The default learner on finite problems, against N-VR-PG with its step tuned for each one.

For each learner: the first budget, in a geometric sequence of ratio √2 or 2, at which the median
gap over the seeds is at most 0.1 and every constraint is met in most of them.
"""

import numpy as np

import occupax as ox
from benchmarks.support.lakes import make_random_lake
from examples import bridges, patrol, safe_imitation, survey

TARGET_GAP = 0.1
MAX_STEPS = 4_000_000
"""The search stops once a run takes this many steps and 100 times the episodes of auto."""


def generate_tasks():
    yield "Taxi, reward (tuning)", ox.Problem("Taxi")
    yield "CliffWalking, reward (tuning)", ox.Problem("CliffWalking-v1")
    yield (
        "8×8 lake, coverage (tuning)",
        ox.Problem("FrozenLake8x8-v1", ox.LogCoverage(), discount=0.95),
    )
    yield "8×8 lake, reward (tuning)", ox.Problem("FrozenLake8x8-v1")
    yield "Taxi, entropy (tuning)", ox.Problem("Taxi", ox.Entropy(), discount=0.95)
    yield "CliffWalking, entropy", ox.Problem("CliffWalking-v1", ox.Entropy(), discount=0.95)
    yield (
        "6×6 lake, entropy",
        ox.Problem(make_random_lake(6, 0.8, seed=21), ox.Entropy(), discount=0.95),
    )
    yield "12×12 lake, entropy", ox.Problem(make_random_lake(12, 0.9, seed=22), ox.Entropy())
    for example in (patrol, survey, safe_imitation, bridges):
        yield example.__name__.split(".")[1], example.problem()


class BudgetSearch:
    def __init__(self, problem):
        self.problem = problem
        self.optimum = ox.solve(problem).value
        self.uniform_value = ox.evaluate(problem, "uniform").value

    def measure_gap(self, algorithm, episodes, seeds):
        """Return the median gap, and the steps of one run."""
        results = [
            ox.learn(self.problem, algorithm, episodes=episodes, seed=seed) for seed in seeds
        ]
        gaps = [
            (self.optimum - result.value) / abs(self.optimum - self.uniform_value)
            if all(report.met for report in result.constraints)
            else np.inf
            for result in results
        ]
        return np.median(gaps), results[0].steps

    def find_auto_budget(self, seeds):
        episodes = 2.0
        while self.measure_gap("auto", round(episodes), seeds)[0] > TARGET_GAP:
            episodes *= 2**0.5
        return round(episodes)

    def find_nvrpg_budget(self, algorithm, episodes, seeds):
        """Return the episodes, and whether they sufficed. Each budget tunes on a held-out seed."""
        initial_episodes = episodes
        while True:
            default_settings = ox.learn(
                self.problem, algorithm, episodes=episodes, seed=99
            ).settings
            fixed_settings = {name: default_settings[name] for name in ("batch_size", "baseline")}
            candidates = [
                ox.NVRPG(step_size=factor * default_settings["step_size"], **fixed_settings)
                for factor in (1 / 3, 1, 3)
            ]
            trials = [self.measure_gap(candidate, episodes, [99]) for candidate in candidates]
            best_index = int(np.argmin([gap for gap, _ in trials]))
            if (
                trials[best_index][0] < 1.5 * TARGET_GAP
                and self.measure_gap(candidates[best_index], episodes, seeds)[0] <= TARGET_GAP
            ):
                return episodes, True
            if trials[best_index][1] > MAX_STEPS and episodes >= 25 * initial_episodes:
                return episodes, False
            episodes *= 2


def main(quick):
    seeds = range(3 if quick else 10)
    lake_search = BudgetSearch(ox.Problem("FrozenLake8x8-v1", ox.LogCoverage(), discount=0.95))
    for episodes in (200, 1_000, 10_000):
        gap, _ = lake_search.measure_gap("auto", episodes, seeds)
        print(f"8×8 lake, {episodes:,} episodes: median gap {gap:.4f}")
    print("| Task | auto | N-VR-PG as printed | Ratio | By name | Ratio |")
    for title, problem in list(generate_tasks())[: 3 if quick else None]:
        search = BudgetSearch(problem)
        auto_episodes = search.find_auto_budget(seeds)
        row = f"| {title} | {auto_episodes:,} |"
        for algorithm in () if problem.criterion.average else (ox.NVRPG(), "nvrpg"):
            nvrpg_episodes, reached_target = search.find_nvrpg_budget(
                algorithm, 4 * auto_episodes, seeds
            )
            prefix = "" if reached_target else "over "
            row += f" {prefix}{nvrpg_episodes:,} | {prefix}{nvrpg_episodes / auto_episodes:.0f}× |"
        print(row, flush=True)
