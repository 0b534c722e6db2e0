"""Imitation under a safety cap, against behaviour cloning.

Drivers take a forklift across a warehouse, and most cut through the zone where people walk. The
new policy should drive as they do, but spend no more than one step a trip in that zone.

    python examples/safe_imitation.py [--small]
"""

import itertools
import sys

import matplotlib.pyplot as plt
import numpy as np

import occupax as ox

MOVES = {"north": (-1, 0), "south": (1, 0), "west": (0, -1), "east": (0, 1)}
SKID_PROBABILITY = 0.1
ZONE_BOUND = 1.0
HEIGHT = 5


def apply_move(cell, move, width):
    return tuple(np.clip(np.add(cell, MOVES[move]), 0, [HEIGHT - 1, width - 1]).tolist())


def is_in_zone(cell, width):
    return cell[0] >= 2 and 2 <= cell[1] < width - 2


def sample_trip(rng, width):
    """Sample one driver's trip, along a randomly chosen row."""
    route_row = rng.choice([1, 2, 3], p=[0.2, 0.2, 0.6])
    goal = (3, width - 1)
    cells = [(3, 0)]
    moves = []
    while (cell := cells[-1]) != goal:
        row = goal[0] if cell[1] == width - 1 else route_row
        moves.append("east" if cell[0] == row else "north" if cell[0] > row else "south")
        actual_move = rng.choice(list(MOVES)) if rng.random() < SKID_PROBABILITY else moves[-1]
        cells.append(apply_move(cell, actual_move, width))
    return ox.Episode(cells, moves, terminated=True)


def problem(small=False):
    width = 7 if small else 11
    rows = []
    for cell in itertools.product(range(HEIGHT), range(width)):
        for move, actual_move in itertools.product(MOVES, repeat=2):
            next_cell = apply_move(cell, actual_move, width)
            probability = SKID_PROBABILITY / 4 + (1 - SKID_PROBABILITY) * (move == actual_move)
            terminated = next_cell == (3, width - 1)
            rows.append(
                (cell, move, next_cell, probability, terminated, is_in_zone(next_cell, width))
            )
    floor = ox.TabularMDP.from_rows(
        rows, start=(3, 0), columns=("terminated", "zone"), name="warehouse"
    )
    rng = np.random.default_rng(0)
    imitation = ox.Imitation([sample_trip(rng, width) for _ in range(30)])
    return ox.Problem(floor, imitation, discount=0.95, constraints=[ox.Total("zone") <= ZONE_BOUND])


def clone_behavior(problem):
    """Return the policy table of the demonstrations' action frequencies in each state."""
    floor = problem.model
    counts = np.full(problem.model.shape, 1e-9)
    state_indices = {cell: index for index, cell in enumerate(floor.states)}
    action_indices = {move: index for index, move in enumerate(floor.actions)}
    for episode in problem.utility.demonstrations:
        for cell, move in zip(episode.observations, episode.actions, strict=False):
            counts[state_indices[cell], action_indices[move]] += 1
    return counts / counts.sum(axis=1, keepdims=True)


def main(small=False):
    imitation_problem = problem(small)
    results = {
        "behaviour cloning": ox.evaluate(imitation_problem, clone_behavior(imitation_problem)),
        "learn": ox.learn(imitation_problem, episodes=300 if small else 1_000),
        "solve": ox.solve(imitation_problem),
    }
    figure, panels = plt.subplots(1, 3, figsize=(11, 2.3), layout="constrained")
    for panel, (name, result) in zip(panels, results.items(), strict=True):
        zone_steps = result.constraints[0].use
        print(f"{name:18} divergence {-result.value:.4f}   steps in the zone {zone_steps:.2f}")
        visits = result.occupancy.sum(axis=1).reshape(HEIGHT, -1)
        heatmap = panel.imshow(visits, vmin=0, vmax=1)
        corner = (1.5, 1.5)
        width = visits.shape[1] - 4
        panel.add_patch(plt.Rectangle(corner, width, HEIGHT - 2, fill=False, color="r", lw=2))
        panel.set(title=f"{name}\n{zone_steps:.2f} steps in the zone", xticks=[], yticks=[])
    figure.colorbar(heatmap, ax=panels, label="visits a trip", extend="max")
    figure.savefig("safe_imitation.png")
    return results


if __name__ == "__main__":
    main("--small" in sys.argv)
