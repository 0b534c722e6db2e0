import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import occupax as ox
from tests.support.policies import BOX_SPACE, NETWORK, POLICY_FACTORIES, make_random_policy
from tests.support.problems import MACHINE_CSV

SAMPLE_COUNT = 4_000


def create_onnx_session(policy):
    onnx = pytest.importorskip("onnx")
    runtime = pytest.importorskip("onnxruntime")
    ox.Result(policy, "").export("policy.onnx")
    onnx.checker.check_model("policy.onnx", full_check=True)
    runtime.disable_telemetry_events()
    runtime.set_seed(0)
    return runtime.InferenceSession("policy.onnx", providers=["CPUExecutionProvider"])


def run_onnx_model(model, **available_inputs):
    inputs = {node.name: available_inputs[node.name] for node in model.get_inputs()}
    return dict(
        zip([node.name for node in model.get_outputs()], model.run(None, inputs), strict=True)
    )


def flatten_observation(value):
    if isinstance(value, dict):
        return flatten_observation(tuple(value[key] for key in sorted(value)))
    return (
        np.concatenate([*map(flatten_observation, value)])
        if isinstance(value, tuple)
        else np.ravel(value)
    )


@pytest.mark.parametrize("name", POLICY_FACTORIES)
def test_onnx_model_matches_the_policys_action_distribution(name):
    full_policy, observations = POLICY_FACTORIES[name]()
    model = create_onnx_session(full_policy)
    member = len(full_policy.members) - 1
    policy = full_policy.members[member]
    is_discrete = full_policy.spec.env_spaces.observation_space.discrete_start is not None
    for time, observation in enumerate(observations):
        accumulated_return = 0.9 * time
        model_input = observation
        if policy.states:
            model_input = json.loads(model.get_modelmeta().custom_metadata_map["states"]).index(
                model_input
            )
        outputs = run_onnx_model(
            model,
            observation=np.full(SAMPLE_COUNT, model_input)
            if is_discrete
            else np.float32([flatten_observation(model_input)] * SAMPLE_COUNT),
            time=np.full(SAMPLE_COUNT, time),
            reward_so_far=np.full(SAMPLE_COUNT, accumulated_return, np.float32),
            member=np.array(member),
        )
        inputs = policy._compute_outputs_and_mask(observation, time, accumulated_return, None)
        distribution = policy.spec.distribution
        if "probabilities" in outputs:
            expected = distribution.compute_probabilities(*inputs)
            np.testing.assert_allclose(outputs["probabilities"][0], expected, atol=1e-5)
            np.testing.assert_array_equal(outputs["probabilities"][0] == 0, expected == 0)
        rng = np.random.default_rng(0)
        codes = np.array(
            [distribution.sample(*inputs, distribution.sample_noise(rng)) for _ in range(400)]
        )
        expected_actions = policy.spec.env_spaces.to_action_coordinates(codes)
        onnx_actions = outputs["action"].reshape(SAMPLE_COUNT, -1)
        standard_error = onnx_actions.std(axis=0) / np.sqrt(len(expected_actions))
        assert (
            np.abs(expected_actions.mean(axis=0) - onnx_actions.mean(axis=0))
            <= 4.5 * standard_error + 1e-6
        ).all()
        assert (
            np.abs(expected_actions.std(axis=0) - onnx_actions.std(axis=0))
            <= 4.5 * standard_error + 1e-6
        ).all()
        low, high = policy.spec.env_spaces.action_space.coordinates[:2]
        assert ((low <= onnx_actions) & (onnx_actions <= high)).all()


def test_onnx_model_outputs_a_gaussian_in_action_units():
    policy = make_random_policy(ox.Network(()), BOX_SPACE, spaces.Box(10, 14, (1,)))[0]
    layer = {"weight": np.array([[0, 0], [0.5, 0], [0, 0]]), "bias": np.array([0, -1.0])}
    scaling = {"centre": np.array([0, 200, 0.0]), "spread": np.array([1, 100, 1.0])}
    policy = replace(policy, params={"scaling": scaling, "layers": [layer]})
    outputs = run_onnx_model(
        create_onnx_session(policy), observation=np.float32([[0, 250, 0], [0, 1e6, 0]])
    )
    np.testing.assert_allclose(outputs["mean"][:, 0], [12.5, 22], rtol=1e-6)
    np.testing.assert_allclose(outputs["deviation"], 2 / np.e, rtol=1e-6)


def test_onnx_model_takes_the_environments_mask_as_an_input():
    policy, observations = make_random_policy(NETWORK, BOX_SPACE, spaces.Discrete(3))
    env_spaces = replace(policy.spec.env_spaces, has_action_mask=True)
    policy = replace(policy, spec=replace(policy.spec, env_spaces=env_spaces))
    mask = [1, 0, 1]
    outputs = run_onnx_model(
        create_onnx_session(policy), observation=np.float32(observations), mask=np.bool_([mask] * 4)
    )
    expected = [policy.probabilities(observation, mask=mask) for observation in observations]
    np.testing.assert_allclose(outputs["probabilities"], expected, atol=1e-5)
    assert not outputs["probabilities"][:, 1].any()


def test_export_command_writes_a_labelled_table(command):
    Path("m.csv").write_text(MACHINE_CSV.replace("repair", "=repair"))
    command("solve", "m.csv", "--start", "new", "--out", "run")
    with open(command("export", "run")["file"], newline="") as file:
        rows = [row for row in csv.DictReader(file) if float(row["probability"]) > 0.99]
    actions_by_state = {row["state"]: row["action"] for row in rows}
    assert actions_by_state == {"new": "wait", "worn": "'=repair", "broken": "'=repair"}
    assert "--overwrite" in command("export", "run", fails=2)
    assert "exists" in command("export", "run", "--out", "m.csv", fails=2)
    for arguments in (
        ("export", "run", "--out"),
        ("solve", "m.csv", "--start", "new", "--policy-csv"),
    ):
        assert "part of a run" in command(*arguments, "run/history.csv", fails=2)
    assert "must end in" in command("export", "run", "--out", "policy.pt", fails=2)


def test_export_lists_the_thresholds_of_a_return_table():
    ox.Result(POLICY_FACTORIES["table of the reward so far"]()[0], "").export("policy.csv")
    lines = Path("policy.csv").read_text().splitlines()
    assert lines[0] == "time,state,reward_so_far_up_to,action,probability"
    assert lines[3] == "1,1,0.75,0,1.0"
    assert lines[4].startswith("1,1,,0,0.2")
    with pytest.raises(ox.InputError, match="onnx"):
        ox.Result(POLICY_FACTORIES["network"]()[0], "").export("other.csv")


@pytest.mark.parametrize(
    ("name", "input_name", "invalid_values"),
    [
        ("labelled table", "observation", [[-1], [3]]),
        ("linear", "observation", [[0], [4]]),
        ("timed table", "observation", [[[2, 0, 4]], [[1, 0, 0]], [[2, 0.5, 0]]]),
        ("timed table", "time", [[-1], [4]]),
        ("mixture of tables", "member", [-1, 3]),
        ("mixture of networks", "observation", [[[2, 6, 6]], [[0, np.nan, 6]], [[0, 6, np.inf]]]),
        ("table of the reward so far", "reward_so_far", [[np.nan]]),
    ],
)
def test_onnx_model_rejects_input_out_of_range(name, input_name, invalid_values):
    policy, observations = POLICY_FACTORIES[name]()
    model = create_onnx_session(policy)
    is_discrete = policy.spec.env_spaces.observation_space.discrete_start is not None
    inputs = {
        "observation": np.array([1])
        if is_discrete
        else np.float32([flatten_observation(observations[0])]),
        "time": np.array([1]),
        "member": np.array(0),
        "reward_so_far": np.float32([0]),
    }
    assert run_onnx_model(model, **inputs)["probabilities"].sum() == pytest.approx(1)
    for value in invalid_values:
        with pytest.raises(Exception, match=f"{input_name}_must_be"):
            run_onnx_model(
                model, **inputs | {input_name: np.array(value, inputs[input_name].dtype)}
            )


def test_onnx_metadata_is_valid_json_for_an_unbounded_space():
    metadata = (
        create_onnx_session(POLICY_FACTORIES["network"]()[0]).get_modelmeta().custom_metadata_map
    )
    parsed = {name: json.loads(text, parse_constant=pytest.fail) for name, text in metadata.items()}
    assert parsed["observation_space"]["low"] == [-1, 100, None]


def test_onnx_model_applies_a_mask_to_every_action_component():
    policy, observations = make_random_policy(NETWORK, BOX_SPACE, spaces.MultiDiscrete([40, 40]))
    env_spaces = replace(policy.spec.env_spaces, has_action_mask=True)
    model = create_onnx_session(replace(policy, spec=replace(policy.spec, env_spaces=env_spaces)))
    mask = np.zeros((4, 80), bool)
    mask[:, 7] = True
    with pytest.raises(Exception, match="mask_must_allow_an_action"):
        run_onnx_model(model, observation=np.float32(observations), mask=mask)
    mask[:, 40 + 9] = True
    actions = run_onnx_model(model, observation=np.float32(observations), mask=mask)["action"]
    assert actions.tolist() == [[7, 9]] * 4


def test_evaluate_reads_a_table_without_terminal_states(command):
    expected = command("solve", "FrozenLake-v1", "--discount", 0.9, "--policy-csv", "p.csv")
    with open("p.csv", newline="") as file:
        states = {int(row["state"]) for row in csv.DictReader(file)}
    assert set(range(16)) - states == {5, 7, 11, 12, 15}
    problem = ox.Problem("FrozenLake-v1", discount=0.9)
    assert ox.evaluate(problem, "p.csv").value == pytest.approx(expected["value"])
    low, high = ox.evaluate(problem, "p.csv", episodes=500).interval
    assert low < expected["value"] < high
