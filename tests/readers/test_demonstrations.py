"""Recorded episodes from tables, NPZ files and Minari datasets."""

import gc
import json
import warnings
from contextlib import suppress

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import occupax as ox
from occupax.core.criterion import Criterion
from occupax.core.env_spaces import EnvSpaces
from occupax.datasets import demonstrations
from occupax.readers import episodes, npz
from occupax.utilities.context import BindingContext
from occupax.utilities.demonstration_steps import DemonstrationSteps
from tests.support.mutations import measure_accepted_fraction

# One episode terminates in state 5; the other is truncated in state 6.
EPISODES = [([0, 1, 5], [2, 1], True), ([0, 4, 4, 6], [1, 0, 3], False)]
TABLE = """episode,state,action,next_state,terminated
a,0,2,1,false
a,1,1,5,true
b,0,1,4,false
b,4,0,4,false
b,4,3,6,false
"""


def to_episode_tuples(demonstrations):
    def to_list(values):
        return None if values is None else np.asarray(values).tolist()

    return [
        (to_list(episode.observations), to_list(episode.actions), episode.terminated)
        for episode in demonstrations
    ]


@pytest.fixture(scope="module")
def read_episodes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demonstrations")

    def read_episodes(source, **options):
        if isinstance(source, str):
            (path := directory / "demos.csv").write_bytes(source.encode())
        else:
            np.savez(path := directory / "demos.npz", **source)
        return to_episode_tuples(ox.read_demonstrations(path, **options))

    return read_episodes


STEPS = {"obs": [0, 1, 0, 4, 4], "actions": [2, 1, 1, 0, 3], "next_obs": [1, 5, 4, 4, 6]}
PADDED = {"observations": [[0, 1, 5, -1], [0, 4, 4, 6]], "actions": [[2, 1, -1], [1, 0, 3]]}
EQUIVALENT_SOURCES = {
    "next states": TABLE,
    "last rows without actions": "Episode;State;Action;Done\n1;0;2;0\n;1;1;1\n;5;;\n"
    "2;0;1.0;0\n;4;0;0\n;4;3;0\n;6;NA;0\nTotal;20;7;1",
    "interleaved": "episode,t,obs,action,terminated\n0,2,5,,1\n1,0,0,1,0\n0,0,0,2,0\n1,1,4,0,0\n"
    "0,1,1,1,0\n1,3,6,,0\n1,2,4,3,0",
    "flags": STEPS | {"terminals": [0, 1, 0, 0, 0], "timeouts": [0, 1, 0, 0, 1]},
    "done at a time limit": STEPS | {"dones": [0, 1, 0, 0, 1], "timeouts": [0, 0, 0, 0, 1]},
    "ids": STEPS | {"episode": [7, 7, 9, 9, 9], "terminated": [0, 1, 0, 0, 0]},
    "lengths": {
        "states": [0, 1, 5, 0, 4, 4, 6],
        "actions": [2, 1, 1, 0, 3],
        "lengths": [2, 3],
        "terminated": [True, False],
    },
    "padded": PADDED | {"lengths": [2, 3], "terminated": [True, False]},
    "masked": PADDED | {"mask": [[1, 1, 0], [1, 1, 1]], "terminated": [True, False]},
    "padded flags": PADDED | {"terminations": [[0, 1, 1], [0, 0, 0]]},
}


@pytest.mark.parametrize("source", EQUIVALENT_SOURCES.values(), ids=EQUIVALENT_SOURCES)
def test_read_demonstrations_excludes_padding_and_final_observations_from_steps(
    read_episodes, source
):
    assert read_episodes(source) == EPISODES


@pytest.mark.parametrize(
    ("text", "episode_count"),
    [
        ("episode,state\nT-1,0\nT-1,0\nT-2,0\nT-2,0\nt-2,0\nT-3,0", 4),
        ("episode,state\n1,0\n1,0\n11,0\n2,0\n2,0", 3),
        ("episode,state\nMonday,0\nMonday,0\nMondya,0\nFriday,0\nFriday,0", 3),
        ("episode,step,state\n1,0,0\n1,1,0\n2,2,0\n3,0,0\n3,1,0", 3),
    ],
)
def test_read_demonstrations_takes_each_name_as_an_episode(read_episodes, text, episode_count):
    assert len(read_episodes(text)) == episode_count


def build_flagged_sources(title, length):
    """A table and two array layouts of episodes of 7 and `length` steps, both ending in a flag."""
    flags = [*[0] * 6, 1, *[0] * (length - 1), 1]
    rows = "".join(f"{int(row > 6)},0,0,{flag}\n" for row, flag in enumerate(flags))
    arrays = {"obs": [0] * len(flags), "actions": [0] * len(flags), title: flags}
    return f"episode,state,action,{title}\n{rows}", arrays, arrays | {"lengths": [7, length]}


@pytest.mark.parametrize("length", [48, 49, 50, 99, 100, 101, 200])
def test_done_terminates_at_any_length(read_episodes, length):
    zeros = [0] * (2 * length)
    flags = [*[0] * (length - 1), 1] * 2
    rows = "".join(f"{row // length},0,0,0,{flag}\n" for row, flag in enumerate(flags))
    arrays = {"obs": zeros, "actions": zeros, "next_obs": zeros, "done": flags}
    for source in (f"episode,state,action,next_state,done\n{rows}", arrays):
        assert [terminated for _, _, terminated in read_episodes(source)] == [True, True]


@pytest.mark.parametrize(
    ("title", "length", "expected"),
    [("done", 37, False), ("terminals", 37, False), ("done", 36, True), ("terminated", 37, True)],
)
def test_time_limit_truncates_episodes_of_that_length(read_episodes, title, length, expected):
    for source in build_flagged_sources(title, length):
        assert [terminated for _, _, terminated in read_episodes(source, time_limit=37)] == [
            True,
            expected,
        ]


@pytest.mark.parametrize("time_limit", [2, 3])
def test_time_limit_applies_to_states_alone(read_episodes, time_limit):
    text = "episode,state,done\n1,a,0\n1,b,1\n2,a,0\n2,a,0\n2,b,1"
    assert [terminated for _, _, terminated in read_episodes(text, time_limit=time_limit)] == [
        True,
        False,
    ]


def test_time_limit_rejects_a_longer_episode(read_episodes):
    with pytest.raises(ox.InputError, match="Episode 'b' has 3 steps, more than time_limit=2"):
        read_episodes(TABLE, time_limit=2)


def test_next_state_is_compared_on_the_scale_of_the_states(read_episodes):
    states = 1e-9 * np.array([[1.0], [2], [3]])
    with pytest.raises(ox.InputError, match="next_state is not the state"):
        read_episodes({"obs": states, "next_obs": states + 5e-9, "episode": [0, 0, 0]})


def test_named_columns_map_to_dict_space_keys(tmp_path):
    box = gymnasium.spaces.Box
    space = gymnasium.spaces.Dict({"speed": box(0, 9), "pos": box(0, 9, (2,))})
    env_spaces = EnvSpaces.from_gymnasium(space, gymnasium.spaces.Discrete(2))
    (tmp_path / "d.csv").write_text("episode,obs_pos_x,obs_speed,obs_pos_y\n1,1,3,2")
    np.savez(tmp_path / "d.npz", obs_speed=[3], obs_pos=[[1, 2]], lengths=[1])
    for name in ("d.csv", "d.npz"):
        recorded = ox.read_demonstrations(tmp_path / name)
        steps = DemonstrationSteps.from_demonstrations(
            recorded, BindingContext(env_spaces, Criterion(0.9), {})
        ).steps
        assert steps.observation.tolist() == [[1, 2, 3]]


def test_read_demonstrations_accepts_states_without_actions(read_episodes):
    text = "episode,state,terminated\n1,new,\n1,worn,\n1,closed,yes\n2,new,"
    assert read_episodes(text) == [(["new", "worn", "closed"], None, True), (["new"], None, False)]


@pytest.mark.parametrize(
    "source",
    [
        "episode,obs[1],obs[0],action\n1,-2,0.5,0.25\n1,4,3,-0.75",
        "episode;state_x;state_v;action\n;m;m/s;-\n1;0,5;-2;0,25\n1;3;4;-0,75",
        'episode,state,action\n1,[ 0.5 -2. ],0.25\n1,"[3.0, 4.0]",(0.75)',
        {"observations": [[0.5, -2], [3, 4]], "actions": [0.25, -0.75], "episode_starts": [1, 0]},
    ],
)
def test_read_demonstrations_parses_continuous_observations_and_actions(read_episodes, source):
    ((observations, actions, _),) = read_episodes(source)
    assert observations == [[0.5, -2], [3, 4]]
    assert np.array(actions, float).ravel().tolist() == [0.25, -0.75]


@pytest.mark.parametrize("last", ["1.0", "1.00"])
def test_decimal_states_match_the_string_labels_of_a_model(tmp_path, last):
    (tmp_path / "d.csv").write_text(f"episode,state\n1,0.0625\n1,{last}")
    model = ox.TabularMDP.from_rows(
        [("0.0625", "a", last, 1, 0), (last, "a", last, 1, 0)], start=last
    )
    problem = ox.Problem(model, ox.Imitation(ox.read_demonstrations(tmp_path / "d.csv")), horizon=2)
    assert problem.model_objective.terms[0].target.tolist() == [0.5, 0.5]


INVALID_SOURCES = {
    r"line 4 \(episode 'b'.*next_state is not the state": TABLE.replace("1,4,f", "1,3,f"),
    "line 3 .*terminates here, but has more rows": TABLE.replace("b,", "a,").replace("1,5", "1,0"),
    "line 5 .*action is empty": TABLE.replace("4,0,4", "4,,4"),
    "line 4 .*rows are not contiguous": "episode,state\n1,0\n2,0\n1,0",
    "line 3 .*next step is missing": "episode,step,state\n1,0,0\n1,1,0\n1,3,0",
    "line 4 .*duplicate of this step": "episode,step,state\n1,0,0\n1,1,0\n1,1,0",
    "line 3 .*time decreases": "episode,T,state\n1,20.5,0\n1,18,0",
    "line 3 .*spreadsheet error": "episode,state\n1,0\n#REF!,0",
    "line 2 .*one of state_0, state_1 is empty": "episode,state_0,state_1,action\n1,0,,1\n1,0,1,1",
    "'acton'. If it is 'action'": TABLE.replace("action", "acton"),
    "no column 'episode'": "state,action\n0,1",
    "no array marks the episode boundaries": STEPS,
    "add an array 'lengths'": {"obs": [0, 1, 2], "actions": [0, 1], "terminated": [0, 1]},
    "does not fit 2 episodes": STEPS | {"lengths": [2, 2]},
    "not padding": {"obs": [[0, 1, 2, 3]], "terminated": [[1, 0, 0, 0]]},
    "no array 'observations'. It has: x": {"x": [1]},
    "holds Python objects": {"obs": np.array([[0], [0, 1]], object), "lengths": [1, 2]},
}


@pytest.mark.parametrize(
    ("message", "source"), INVALID_SOURCES.items(), ids=range(len(INVALID_SOURCES))
)
def test_read_demonstrations_reports_the_location_and_cause(read_episodes, message, source):
    with pytest.raises(ox.InputError, match=message):
        read_episodes(source)


def test_read_demonstrations_rejects_oversized_sources(tmp_path, read_episodes, monkeypatch):
    monkeypatch.setattr(demonstrations, "MAX_OBSERVATIONS", 4)
    monkeypatch.setitem(vars(episodes.DEMONSTRATION_SCHEMA), "max_rows", 4)
    for source in (TABLE, EQUIVALENT_SOURCES["ids"]):
        with pytest.raises(
            ox.InputError, match=r"5 (rows; .*the maximum|observations, and the limit) is 4"
        ):
            read_episodes(source)
    monkeypatch.setattr(npz, "MAX_FILE_BYTES", 1_000_000)
    np.savez_compressed(tmp_path / "zeros.npz", obs=np.zeros(250_000))
    with pytest.raises(ox.InputError, match=r"Uncompressed, zeros\.npz is 2[.0-9]* MB"):
        ox.read_demonstrations(tmp_path / "zeros.npz")


def test_read_demonstrations_accepts_long_headers_and_long_cells(read_episodes):
    titles = ",".join(f"observation_of_the_joint_{i}" for i in range(4_000))
    assert np.shape(read_episodes(f"episode,{titles}\n1{',0.5' * 4_000}")[0][0]) == (1, 4_000)
    assert np.shape(read_episodes(f"episode,state\n1,[{'0.5 ' * 40_000}]")[0][0]) == (1, 40_000)


def test_read_demonstrations_rejects_a_truncated_npz_file(tmp_path):
    np.savez(path := tmp_path / "demos.npz", **EQUIVALENT_SOURCES["ids"])
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(ox.InputError, match="damaged"):
        ox.read_demonstrations(path)


KEYS = ["obs", "actions", "next_obs", "done", "timeouts", "lengths", "mask", "episode", "step"]
ARRAYS = st.builds(
    lambda shape, cells, dtype: np.resize(cells, shape).astype(dtype),
    st.sampled_from([(), (0,), (2,), (4,), (4, 1), (2, 2), (2, 3), (2, 3, 2)]),
    st.lists(st.integers(0, 2), min_size=1, max_size=4),
    st.sampled_from([int, float, bool, str]),
)


def test_read_npz_returns_episodes_or_an_input_error(read_episodes):
    is_accepted = []

    @settings(derandomize=True, deadline=None, database=None, max_examples=200)
    @given(
        ARRAYS,
        st.dictionaries(st.sampled_from([*KEYS[1:], "obs_1"]), ARRAYS, max_size=3),
        st.booleans(),
    )
    def check_arrays(observations, others, has_episode_array):
        if has_episode_array:
            others = {"episode": np.zeros(observations.shape[:1], int)} | others
        is_accepted.append(False)
        with suppress(ox.InputError):
            for states, actions, _ in read_episodes({"obs": observations, **others}):
                assert len(states) - len(actions or states) in (0, 1)
            is_accepted[-1] = True

    check_arrays()
    assert 0.05 <= np.mean(is_accepted) < 1


FRAGMENTS = [*',;\n"[] .-#0', "", "NA", "Total", "[1.5 2]", "[1.5]", "[]", "-0,55", "_0", "\n\n"]


VECTOR_TABLE = "episode,step,s_0,s_1,a\n1,0,.5,1,[1.5]\n1,1,2,3,[2.5]\n2,0,1,1,[.5]"


def test_read_demonstrations_returns_episodes_or_an_input_error(read_episodes):
    def check_episodes(text):
        assert sum(len(actions or []) for _, actions, _ in read_episodes(text)) <= text.count("\n")

    texts = [TABLE, VECTOR_TABLE]
    assert 0.05 <= measure_accepted_fraction(check_episodes, texts, FRAGMENTS, max_examples=80) < 1


# Minari leaves a temporary directory to the garbage collector.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_read_demonstrations_loads_a_minari_dataset(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gymnasium.make("Blackjack-v1"))
    expected = []
    for seed in range(4):
        observations = [list(env.reset(seed=seed)[0])]
        actions = []
        terminated = False
        while not terminated:
            actions.append(int(observations[-1][0] < 19))
            observation, _, terminated, _, _ = env.step(actions[-1])
            observations.append(list(observation))
        expected.append((observations, actions, True))
    with warnings.catch_warnings(action="ignore"):  # It asks for an author and a description.
        dataset = env.create_dataset("cards/small-v0")
        env.close()
        del env
        gc.collect()
    for source in ("cards/small-v0", tmp_path / "cards/small-v0", dataset):
        assert to_episode_tuples(ox.read_demonstrations(source)) == expected
    with pytest.raises(ox.InputError, match="minari download other-v0"):
        ox.read_demonstrations("other-v0")
    path = tmp_path / "cards/small-v0/data/metadata.json"
    metadata = json.loads(path.read_text())
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    with pytest.raises(ox.InputError, match="would run code"):
        ox.read_demonstrations("cards/small-v0")
