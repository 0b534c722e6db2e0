"""Imitation targets, the encoding of demonstrations, and input validation."""

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import occupax as ox
from occupax.core.spaces import Space
from occupax.utilities.encoders import encode_values

# A corridor 0, 1, 2, 3 that ends at 3. Only "on" is allowed at 2.
ROWS = [
    (0, "on", 1, 1, False),
    (0, "wait", 0, 1, False),
    (1, "on", 2, 1, False),
    (1, "wait", 1, 1, False),
    (2, "on", 3, 1, True),
]
CORRIDOR = ox.TabularMDP.from_rows(ROWS, start=0, columns=("terminated",))
STRAIGHT = ox.Episode([0, 1, 2, 3], ["on"] * 3, terminated=True)


def get_target(episodes, utility=ox.Imitation, **criterion):
    """Return the target distribution of the bound imitation term."""
    term = ox.Problem(CORRIDOR, utility(episodes), **criterion).model_objective.terms[0]
    return term.target.reshape(4, -1)


@pytest.mark.parametrize(
    "criterion",
    [
        {"discount": 0.9},
        {"horizon": 2},
        {"horizon": 7, "discount": 0.8},
        {"discount": 0.9, "after_end": "restart"},
        {"horizon": 7, "discount": 0.8, "after_end": "restart"},
        {"average": True},
    ],
    ids=str,
)
def test_target_equals_occupancy_of_demonstrating_policy(criterion):
    problem = ox.Problem(CORRIDOR, ox.Imitation([STRAIGHT]), **criterion)
    result = ox.evaluate(problem, np.tile([1.0, 0.0], (4, 1)))
    assert get_target([STRAIGHT], **criterion) == pytest.approx(
        result.occupancy / result.occupancy.sum()
    )
    assert result.value == pytest.approx(0, abs=1e-12)


def test_target_redistributes_truncated_episode_to_running_episodes():
    delayed = ox.Episode([0, 0, 1, 2, 3], ["wait", "on", "on", "on"], terminated=True)
    truncated = ox.Episode([0, 1], ["on"])
    # At time 0 there are three episodes; from time 1 the remaining two have weight 1/2 each.
    expected = [
        [2 / 3 + 1 / 4, 1 / 3],
        [1 / 4 + 1 / 8, 0],
        [1 / 8 + 1 / 16, 0],
        [(1 / 8 + 1 / 16) / 2] * 2,
    ]
    assert 2 * get_target([STRAIGHT, delayed, truncated], discount=0.5) == pytest.approx(
        np.array(expected)
    )


def test_target_weights_truncated_and_terminated_episodes_equally():
    waiting = ox.Episode([0] * 5, ["wait"] * 4)
    assert get_target([STRAIGHT, waiting], discount=0.99)[0, 1] == pytest.approx(0.5)


def test_imitation_accepts_labels_as_column_vectors():
    column = ox.Episode(np.arange(4)[:, None], np.array([["on"]] * 3), terminated=True)
    assert get_target([column]) == pytest.approx(get_target([STRAIGHT]))


def test_target_excludes_final_observation():
    with_last = ox.Episode([0, 0, 1], ["wait", "on"])
    without_last = ox.Episode([0, 0], ["wait", "on"])
    assert get_target([with_last]) == pytest.approx(get_target([without_last]))
    assert not get_target([with_last])[1].any()


def test_state_only_target_is_marginal_of_state_action_target():
    state_only = ox.Episode([0, 1, 2, 3], terminated=True)
    expected = get_target([STRAIGHT]).sum(axis=1, keepdims=True)
    assert get_target([state_only]) == pytest.approx(expected)
    assert get_target(
        [STRAIGHT], lambda episodes: ox.Imitation(episodes, actions=False)
    ) == pytest.approx(expected)


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=3))
def test_target_is_normalized_and_invariant_to_order_and_duplication(episode_specs):
    episodes = [
        ox.Episode([0] * wait_count + [0, 1, 2, 3] * terminates, terminated=terminates)
        for wait_count, terminates in episode_specs
    ]
    distribution = get_target(episodes, discount=0.7)
    assert distribution.sum() == pytest.approx(1)
    assert get_target(2 * episodes[::-1], discount=0.7) == pytest.approx(distribution)


def test_default_divergence_follows_sparse_demonstrations():
    states = [36, *range(24, 36), 47]
    actions = [0, *[1] * 11, 2]
    problem = ox.Problem("CliffWalking-v1", ox.Imitation([(states, actions, True)]), discount=0.95)
    for result in (ox.solve(problem), ox.learn(problem, episodes=200)):
        assert result.value > -0.01
        assert (result.policy.table()[states[:-1]].argmax(axis=1) == actions).all()


def test_solve_attains_target_given_by_label():
    target = {(0, "wait"): 2, (0, "on"): 1, (1, "on"): 1, (2, "on"): 1}
    result = ox.solve(ox.Problem(CORRIDOR, ox.Imitation(target=target), average=True))
    assert result.policy.probabilities(0) == pytest.approx([1 / 3, 2 / 3], abs=2e-3)


def test_encode_values_matches_space_encode():
    subspaces = {"b": gymnasium.spaces.Discrete(3, start=-1), "a": gymnasium.spaces.MultiBinary(2)}
    for space in (
        gymnasium.spaces.Dict(subspaces),
        gymnasium.spaces.Tuple([subspaces["b"], gymnasium.spaces.Box(-1, 1, (2, 2))]),
        gymnasium.spaces.MultiDiscrete([3, 4], start=[1, 2]),
    ):
        space.seed(0)
        values = [space.sample() for _ in range(9)]
        encoded_space = Space.from_gymnasium(space)
        assert np.array_equal(
            encode_values(encoded_space, None, values, "state"),
            [*map(encoded_space.encode, values)],
        )
    assert encode_values(encoded_space, None, ["(1, 2)", "[3, 5]"], "state").tolist() == [0, 11]


@pytest.mark.parametrize(
    ("make_utility", "message"),
    [
        (lambda: ox.Imitation(), "exactly one of demonstrations and target"),
        (lambda: ox.Imitation("demos.csv"), "read_demonstrations"),
        (lambda: ox.Imitation([STRAIGHT], "jensen"), "Known: js, kl"),
        (lambda: ox.Imitation([([0, 1, 2], ["on"])]), "3 observations and 1 actions"),
        (lambda: ox.Imitation([STRAIGHT, ([0, 1],)]), "for all episodes or for none"),
        (lambda: ox.Imitation([([0, 9], ["on"])]), "episode 0: Unknown state 9"),
        (lambda: ox.Imitation([STRAIGHT, ([2], ["wait"])]), "episode 1: step 0 .* forbidden"),
        (lambda: ox.Imitation([([0, 1, 2], ["on"] * 3, True)]), "last state is missing"),
        (lambda: ox.Imitation([([0, 1],)], actions=True), "no actions"),
        (lambda: ox.Imitation([([0, 1],)], features=lambda step: step.action), "do not contain"),
        (lambda: ox.Imitation([STRAIGHT], features=lambda step: step.reward), "do not contain"),
        (lambda: ox.Imitation(target=[1, 2]), r"shape \(4,\) or \(4, 2\)"),
        (lambda: ox.Imitation(target=[1, 2, -1, 0]), "at least 0"),
    ],
)
def test_imitation_rejects_invalid_input(make_utility, message):
    with pytest.raises(ox.InputError, match=message):
        ox.solve(ox.Problem(CORRIDOR, make_utility()))
