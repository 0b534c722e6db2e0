"""A patrol that is hard to predict, against a random walk.

The guard should be equally likely to be in each room, and should maximise an observer's
uncertainty about the guard's position and next move.

    python examples/patrol.py [--small]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

import occupax as ox

# Letters are rooms, dots the corridor, and the guard starts at the top left.
FLOOR = """
aaa#bbb#ccc#ddd
aaa#bbb#ccc#ddd
aaa#bbb#ccc#ddd
#a###b###c###d#
...............
##e#####f####g#
eeeee#fffff#ggg
eeeee#fffff#ggg
"""
SMALL_FLOOR = """
aa#bb#cc
#a#b###c
........
"""
MOVES = {"north": (-1, 0), "south": (1, 0), "west": (0, -1), "east": (0, 1)}


def label_cells(small):
    """Return the label of the room or corridor that each open cell belongs to."""
    lines = (SMALL_FLOOR if small else FLOOR).split()
    cells = {(y, x): area for y, line in enumerate(lines) for x, area in enumerate(line)}
    return {cell: area for cell, area in cells.items() if area != "#"}


def problem(small=False):
    area = label_cells(small)
    rows = [
        ((y, x), move, (y + down, x + right), 1.0)
        for y, x in area
        for move, (down, right) in MOVES.items()
        if (y + down, x + right) in area
    ]
    floor = ox.TabularMDP.from_rows(rows, start=(0, 0), columns=(), name="patrol")
    return ox.Problem(floor, ox.Entropy(groups=area) + ox.Entropy(actions=True), discount=0.99)


def main(small=False):
    patrol_problem = problem(small)
    area = label_cells(small)
    results = {
        "random walk": ox.evaluate(patrol_problem, "uniform"),
        "learn": ox.learn(patrol_problem, episodes=30 if small else 100),
        "solve": ox.solve(patrol_problem),
    }
    cells = np.array(list(patrol_problem.model.states))
    state_areas = np.array([area[cell] for cell in patrol_problem.model.states])
    figure, panels = plt.subplots(1, 3, figsize=(11, 2.6), layout="constrained")
    for panel, (name, result) in zip(panels, results.items(), strict=True):
        distribution = result.occupancy.sum(axis=1) / result.occupancy.sum()
        min_fraction = min(distribution[state_areas == label].sum() for label in set(state_areas))
        print(
            f"{name:12} value {result.value:.3f}   "
            f"time in the least watched room {min_fraction:.1%}"
        )
        image = np.full(cells.max(axis=0) + 1, np.nan)
        image[tuple(cells.T)] = 100 * distribution
        heatmap = panel.imshow(image, vmin=0, vmax=300 / len(cells))
        panel.set(title=name, xticks=[], yticks=[])
    figure.colorbar(heatmap, ax=panels, label="% of the time", extend="max")
    figure.savefig("patrol.png")
    return results


if __name__ == "__main__":
    main("--small" in sys.argv)
