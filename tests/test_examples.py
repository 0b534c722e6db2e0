"""Each worked example runs at its small size, and outperforms its baseline."""

import matplotlib
import pytest

from examples import bridges, patrol, perishables, safe_imitation, survey


@pytest.fixture(autouse=True)
def _assert_one_plot_is_saved(tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    yield
    assert len(list(tmp_path.glob("*.png"))) == 1


@pytest.mark.parametrize(
    "example", [bridges, patrol, survey, perishables], ids=lambda module: module.__name__
)
def test_example_learned_policy_outperforms_baseline(example):
    results = example.main(small=True).values()
    baseline, learned, optimum = (getattr(result, "value", result) for result in results)
    assert baseline + 0.5 * (optimum - baseline) < learned <= optimum + 1e-5


def test_safe_imitation_meets_constraint_that_cloning_violates():
    cloned, learned, optimum = safe_imitation.main(small=True).values()
    assert not cloned.constraints[0].met
    assert learned.constraints[0].met
    assert optimum.value - 0.03 < learned.value <= optimum.value
