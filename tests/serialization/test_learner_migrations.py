import numpy as np

from occupax.results.saved_run import read_run
from tests.serialization.saved.archives import ARCHIVES, extract_archive


def test_released_learners_resume_without_offsets_or_rare_cost_margins(tmp_path):
    extract_archive(ARCHIVES[0], tmp_path)
    nvrpg, natural_pg = (
        read_run(tmp_path / "unfinished" / name).read_checkpoint_entry("train_state").fields
        for name in ("nvrpg-constrained", "natural-pg-constrained")
    )
    assert nvrpg["algorithm_state"].fields["baseline"].fields["offsets"] is None
    assert natural_pg["algorithm_state"].fields["offsets"] is None
    assert natural_pg["algorithm_state"].fields["has_reward_varied"]
    history = nvrpg["multiplier_controller"].fields["constraint_history"].fields
    expected = np.zeros((len(history["rollout_counts"]), 1))
    assert expected.size
    np.testing.assert_array_equal(history["zero_cost_violations"], expected, strict=True)
