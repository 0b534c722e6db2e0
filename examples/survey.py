"""A survey robot that places its measurements, against uniform sampling.

A boat measures a lake's temperature at every step, to fit a quadratic surface. A current pushes
it east. D-optimal design makes the confidence region of the six coefficients smallest.

    python examples/survey.py [--small]
"""

import itertools
import sys

import matplotlib.pyplot as plt
import numpy as np

import occupax as ox

MOVES = {"stay": (0, 0), "north": (-1, 0), "south": (1, 0), "west": (0, -1), "east": (0, 1)}
DRIFT_PROBABILITY = 0.15
PRIOR = 1e-3


def compute_quadratic_basis(cell, size):
    y, x = 2 * np.array(cell) / (size - 1) - 1
    return [1, x, y, x * x, x * y, y * y]


def problem(small=False):
    size = 5 if small else 9
    rows = []
    cells = list(itertools.product(range(size), repeat=2))
    for (y, x), (move, (down, right)) in itertools.product(cells, MOVES.items()):
        for drift, probability in ((0, 1 - DRIFT_PROBABILITY), (1, DRIFT_PROBABILITY)):
            next_cell = np.clip([y + down, x + right + drift], 0, size - 1)
            rows.append(((y, x), move, tuple(next_cell.tolist()), probability))
    lake = ox.TabularMDP.from_rows(rows, start=(size - 1, size // 2), columns=(), name="survey")
    design = ox.Design(
        {cell: compute_quadratic_basis(cell, size) for cell in cells}, "D", prior=PRIOR
    )
    return ox.Problem(lake, design, discount=0.99)


def main(small=False):
    survey_problem = problem(small)
    results = {
        "learn": ox.learn(survey_problem, episodes=30 if small else 100),
        "solve": ox.solve(survey_problem),
    }
    size = round(len(survey_problem.model.states) ** 0.5)
    features = np.array(
        [compute_quadratic_basis(cell, size) for cell in survey_problem.model.states]
    )
    # The uniform baseline is idealised: it needs no travel time.
    distributions = {"uniform sampling": np.full(size**2, 1 / size**2)}
    for name, result in results.items():
        distributions[name] = result.occupancy.sum(axis=1) / result.occupancy.sum()

    values = {}
    figure, panels = plt.subplots(1, 3, figsize=(10, 3.2), layout="constrained")
    for panel, (name, distribution) in zip(panels, distributions.items(), strict=True):
        values[name] = np.linalg.slogdet(
            (features.T * distribution) @ features + PRIOR * np.eye(6)
        )[1]
        d_efficiency = np.exp((values[name] - values["uniform sampling"]) / 6)
        print(
            f"{name:17} log det {values[name]:.3f}   "
            f"a measurement is worth {d_efficiency:.2f} uniform"
        )
        heatmap = panel.imshow(100 * distribution.reshape(size, size), vmin=0, vmax=12)
        panel.set(title=name, xticks=[], yticks=[])
    figure.colorbar(heatmap, ax=panels, label="% of the measurements", extend="max")
    figure.savefig("survey.png")
    return values


if __name__ == "__main__":
    main("--small" in sys.argv)
