"""Every method's defaults on lakes that none was tuned on."""

import numpy as np

import occupax as ox
from benchmarks.support.lakes import make_random_lake, print_table

METHODS = ["nvrpg", "tsivr-pg", "variational-pg", "linear-pg", "pg-oma", "maxent", "primal-dual"]
# Side length, fraction of frozen cells, and the seed of the map.
LAKES = [(4, 0.8, 11), (5, 0.85, 12), (8, 0.85, 14)]
TARGET_GAP = 0.25


def print_gaps(episodes, seeds, lakes):
    columns = []
    for lake in lakes:
        problem = ox.Problem(make_random_lake(*lake), ox.Entropy(), discount=0.95)
        comparison = ox.compare(
            problem, METHODS, episodes=episodes, seeds=seeds, points=1, workers=1
        )
        final_values = np.array([comparison.curves[name][:, -1] for name in METHODS])
        columns.append(
            (comparison.optimum - final_values) / (comparison.optimum - comparison.start)
        )
    rows = [["Median gap", *(f"{side}×{side}" for side, *_ in lakes), "Worst run"]]
    for name, method_gaps in zip(METHODS, np.swapaxes(columns, 0, 1), strict=True):
        rows.append(
            [name, *(f"{gap:.3f}" for gap in (*np.median(method_gaps, axis=1), method_gaps.max()))]
        )
    print(
        f"Entropy, discount 0.95, {episodes:,} episodes, {seeds} seeds; "
        f"the target is {TARGET_GAP}\n"
    )
    print_table(rows)


def main(quick):
    print_gaps(*((2_000, 1, LAKES[:1]) if quick else (100_000, 3, LAKES)))
