"""The learning curves on the algorithms' pages."""

import occupax as ox
from benchmarks.support.lakes import save_figure

ENTROPY_PROBLEM = ox.Problem("FrozenLake8x8-v1", ox.Entropy(), discount=0.95)
REWARD_PROBLEM = ox.Problem("FrozenLake-v1", discount=0.95)
CONSTRAINED_PROBLEM = ox.Problem("FrozenLake-v1", discount=0.95, constraints=[ox.Entropy() >= 2.45])

PAGES = {
    "nvrpg": (ENTROPY_PROBLEM, 20_000, {"nvrpg": "nvrpg", "NVRPG(), as printed": ox.NVRPG()}),
    "tsivr-pg": (ENTROPY_PROBLEM, 20_000, {"tsivr-pg": "tsivr-pg", "TSIVRPG()": ox.TSIVRPG()}),
    "variational-pg": (
        ENTROPY_PROBLEM,
        20_000,
        {"variational-pg": "variational-pg", "VariationalPG()": ox.VariationalPG()},
    ),
    "reinforce": (
        REWARD_PROBLEM,
        20_000,
        {"reinforce": "reinforce", "Reinforce()": ox.Reinforce()},
    ),
    "maxent": (ENTROPY_PROBLEM, 2_000, ["maxent", ox.MaxEnt(step_size=0.1)]),
    "primal-dual": (
        CONSTRAINED_PROBLEM,
        5_000,
        ["primal-dual", ox.PrimalDual(cost_player="leader")],
    ),
}


def main(quick):
    for page, (problem, episodes, algorithms) in PAGES.items():
        episodes, seeds = (episodes // 20, 2) if quick else (episodes, 8)
        comparison = ox.compare(problem, algorithms, episodes=episodes, seeds=seeds, workers=1)
        print(comparison, end="\n\n", flush=True)
        if not quick:
            save_figure(comparison.plot(), page)
