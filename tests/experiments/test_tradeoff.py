"""Trade-off curves, against a closed form."""

import numpy as np
import pytest

import occupax as ox

# The action picks the next state, and being "rich" pays 1.
ROWS = [(s, a, a, 1, s == "rich") for s in ("rich", "poor") for a in ("rich", "poor")]
MODEL = ox.TabularMDP.from_rows(ROWS, start="rich", name="$a^$")


def test_tradeoff_summands_match_the_softmax_solution(tmp_path):
    weights = np.array([0.5, 1, 100])
    curve = ox.tradeoff(
        lambda w: ox.Problem(MODEL, ox.Reward() + w * ox.Entropy(), average=True), weights
    )
    table = curve.table()
    rich = 1 / (1 + np.exp(-1 / weights))
    entropy = -rich * np.log(rich) - (1 - rich) * np.log(1 - rich)
    assert list(table) == ["w", "value", "gap", "reward", "entropy", "status"]
    np.testing.assert_allclose(table["value"], rich + weights * entropy, rtol=1e-6)
    np.testing.assert_allclose([table["reward"], table["entropy"]], [rich, entropy], atol=2e-3)
    frontier = curve.plot(tmp_path / "curve.png").axes[-1]
    assert (frontier.get_xlabel(), frontier.get_ylabel()) == ("entropy", "reward")
    np.testing.assert_allclose(frontier.lines[0].get_ydata(), table["reward"])


def test_tradeoff_by_learning_follows_the_sign_of_the_weight():
    curve = ox.tradeoff(
        lambda sign: ox.Problem(MODEL, sign * ox.Reward(), discount=0.5),
        [-1, 1],
        "learn",
        episodes=500,
    )
    assert curve.table()["value"] == pytest.approx([-1, 2], abs=0.2)
    assert all(0 < result.episodes <= 500 for result in curve.results)
