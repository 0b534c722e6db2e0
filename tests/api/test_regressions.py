"""End-to-end regression tests, for failures that no unit test would detect."""

import gymnasium
import jax
import numpy as np
import pytest

import occupax as ox

# Hillier and Lieberman's machine. Costs are negated, and an action with no rows is forbidden.
WEAR = {
    "new": (0, {"minor": 7 / 8, "major": 1 / 16, "dead": 1 / 16}),
    "minor": (-1e3, {"minor": 3 / 4, "major": 1 / 8, "dead": 1 / 8}),
    "major": (-3e3, {"major": 1 / 2, "dead": 1 / 2}),
}
MACHINE = [
    *[
        (state, "run", next_state, p, cost)
        for state, (cost, transitions) in WEAR.items()
        for next_state, p in transitions.items()
    ],
    ("major", "overhaul", "minor", 1, -4e3),
    *[(state, "replace", "new", 1, -6e3) for state in ("minor", "major", "dead")],
    ("spare", "replace", "new", 1, 0),  # Never visited.
]


def test_risk_measure_distinguishes_rewards_of_a_repeated_outcome():
    # Going up from the start may slip left and stay, or slip right, fall, and be back there too.
    up_policy = np.tile([1.0, 0, 0, 0], (48, 1))

    def evaluate_utility(utility):
        return ox.evaluate(
            ox.Problem("CliffWalkingSlippery-v1", utility, horizon=1), up_policy
        ).value

    rewards = [-1, -1, -100]
    for of in ("step", "return"):
        assert evaluate_utility(ox.CVaR(1 / 3, of=of)) == pytest.approx(-100)
        assert evaluate_utility(ox.MeanVariance(1, of=of)) == pytest.approx(
            np.mean(rewards) - np.var(rewards)
        )


def test_learn_and_solve_allow_the_same_actions(tmp_path):
    model = ox.TabularMDP.from_rows(MACHINE, start="new")
    problem = ox.Problem(model, average=True)
    solved = ox.solve(problem)
    learned = ox.learn(problem, episodes=10)
    assert (solved.value, learned.value) == pytest.approx((-5000 / 3, -5000 / 3), rel=0.01)
    for name, result in {"solved": solved, "learned": learned}.items():
        result.save(tmp_path / name)
        policy = ox.load(tmp_path / name).policy
        np.testing.assert_array_equal(policy.action_mask, model.has_outcomes)
        assert not policy.table()[~model.has_outcomes].any()
        assert policy.act("spare") == "replace"


class MaskedInInfo(gymnasium.Env):
    """The forbidden action would pay most. The last state is never reached."""

    observation_space = gymnasium.spaces.Discrete(2)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": np.array([1, 1, 0], np.int8)}

    def step(self, action):
        assert action != 2
        return 0, float(action), True, False, self.reset()[1]


def test_loaded_policy_keeps_info_masks_and_requires_one_in_unvisited_states(tmp_path):
    ox.learn(ox.Problem(MaskedInInfo()), episodes=50, evaluate=False).save(tmp_path / "run")
    policy = ox.load(tmp_path / "run").policy
    assert policy.probabilities(0)[2] == 0
    assert policy.probabilities(1, mask=[0, 1, 1])[0] == 0
    with pytest.raises(ox.InputError, match="pass mask="):
        policy.act(1)


def test_stochastic_policy_satisfies_a_constraint_that_its_mode_violates():
    rows = [
        ("alive", "safe", "zero", 1, 0, 0, False),
        ("alive", "risky", "one", 0.375, 0, 0, False),
        ("alive", "risky", "caught", 0.625, 0, 1, True),
        ("zero", "collect", "done", 1, 0, 0, True),
        ("one", "collect", "done", 1, 1, 0, True),
    ]
    model = ox.TabularMDP.from_rows(rows, start="alive", columns=("reward", "caught", "terminated"))
    problem = ox.Problem(model, horizon=2, constraints=[ox.Total("caught") <= 0.5])
    result = ox.solve(problem)
    rng = np.random.default_rng(0)
    assert (result.value, result.constraints[0].use) == pytest.approx((0.3, 0.5))
    risky_fraction = np.mean(
        [result.policy.act("alive", time=0, rng=rng) == "risky" for _ in range(2_000)]
    )
    assert 0.375 * risky_fraction == pytest.approx(0.3, abs=0.01)
    (greedy,) = ox.evaluate(problem, np.eye(3)[result.policy.table().argmax(-1)]).constraints
    assert (greedy.use, greedy.met) == (pytest.approx(0.625), False)


@pytest.mark.parametrize(
    ("utility", "message"),
    [
        (lambda z: z.argmax() * 1.0, "no gradient"),
        (lambda z: np.linalg.norm(z), "NumPy"),
        (lambda z: jax.numpy.log(0 * z).sum(), "NaN or infinite"),
    ],
)
def test_solve_rejects_a_utility_with_no_gradient(utility, message):
    with pytest.raises(ox.InputError, match=message):
        ox.solve(ox.Problem("FrozenLake-v1", utility))


@pytest.mark.parametrize("actions", [[0, *[1] * 11, 2], None])
@pytest.mark.parametrize("env", ["CliffWalking-v1", gymnasium.make("CliffWalking-v1")])
def test_imitation_infers_termination_from_a_terminal_state(env, actions):
    problem = ox.Problem(env, ox.Imitation([ox.Episode([36, *range(24, 36), 47], actions)]))
    along_the_cliff = np.eye(4)[[1] * 35 + [2, 0] + [0] * 11]
    assert ox.evaluate(problem, along_the_cliff).value == pytest.approx(0, abs=1e-9)


def test_utility_closing_over_numpy_arrays_supports_both_precisions():
    model = ox.TabularMDP.from_rows(MACHINE, start="new")
    target = np.full(model.shape, 0.2)
    scales = np.array([1e-3, 2e-3])
    distance_term = ox.Utility(lambda table: -((table - target) ** 2).sum(), concave=True)
    reward_term = ox.Utility(
        jax.numpy.min, features=lambda step: step.reward * scales, concave=True
    )
    problem = ox.Problem(model, distance_term + reward_term, discount=0.5)
    optimal_value = ox.solve(problem).value
    assert ox.learn(problem, "nvrpg", episodes=20).value <= optimal_value == ox.solve(problem).value


def test_compiled_program_size_is_independent_of_rollout_length(tmp_path):
    model = ox.TabularMDP.from_rows(MACHINE, start="new")
    problem = ox.Problem(model, ox.Entropy())
    line_counts = {}
    try:
        for length in (10, 1_000):
            jax.config.update("jax_dump_ir_to", str(dump_directory := tmp_path / str(length)))
            ox.learn(problem, ox.NVRPG(rollout_length=length), episodes=4, evaluate=False)
            line_counts[length] = sum(
                path.read_text().count("\n") for path in dump_directory.glob("*")
            )
    finally:
        jax.config.update("jax_dump_ir_to", "")
    assert line_counts[1_000] < 1.2 * line_counts[10]
