"""The vectorised code that a GPU runs, compared on any device with the sequential code."""

from contextlib import contextmanager
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import occupax as ox
from occupax._support import devices
from occupax._support.recurrences import scan_parallel
from occupax.core.request import Request
from occupax.policies.base import PolicySpec
from occupax.policies.table import Table
from occupax.sampling.factory import open_sampler
from occupax.sampling.jax import vectorized
from occupax.task import Task
from occupax.training.iteration_statistics import IterationStatistics

PROBLEM = ox.Problem("FrozenLake-v1", ox.Entropy(), discount=0.9)
sample_vectorized = jax.jit(vectorized.sample_vectorized, static_argnames="policy_spec")
update_statistics = jax.jit(IterationStatistics.update)


def sample_batch(state=None, remaining_episodes=10**6, remaining_steps=10**6, **request_arguments):
    sampler = open_sampler(PROBLEM)
    policy = PolicySpec(Table(), sampler.env_spaces, PROBLEM.criterion)
    request = Request(np.zeros((16, 4), np.float32), **request_arguments)
    bounds = np.int32(
        request.compute_sampling_bounds(policy.criterion, remaining_episodes, remaining_steps)
    )
    state, trajectory = sample_vectorized(
        sampler.env, state or sampler.init_state(0), policy, request, bounds
    )
    return state, jax.tree.map(np.asarray, trajectory), sampler, policy, request


def assert_valid_batch(trajectory):
    steps = trajectory.steps[: trajectory.step_count]
    is_last = trajectory.is_last[: trajectory.step_count]
    assert (steps.next_observation[:-1] == steps.observation[1:])[~is_last[:-1]].all()
    assert (np.diff(steps.time) == 1)[~is_last[:-1]].all()
    assert not steps.terminated[~is_last].any()
    np.testing.assert_array_equal(
        trajectory.episode_ends[: trajectory.episodes], np.flatnonzero(is_last)
    )
    assert not steps.terminated[
        trajectory.episode_ends[trajectory.finished_count : trajectory.episodes]
    ].any()


def test_vectorized_sampler_with_one_env_matches_sequential():
    _, trajectory, sampler, policy, request = sample_batch(steps=200)
    sequential = sampler.collect_rollouts(sampler.init_state(0), policy, request)[1]
    jax.tree.map(np.testing.assert_array_equal, trajectory.steps, sequential.steps)
    assert (trajectory.episodes, trajectory.finished_count) == (
        sequential.episodes,
        sequential.finished_count,
    )


def test_vectorized_episodes_match_the_exact_occupancy():
    state, trajectory, *_ = sample_batch(episodes=4_000)
    assert_valid_batch(trajectory)
    assert trajectory.episodes == trajectory.finished_count == 4_000
    steps = trajectory.steps[: trajectory.step_count]
    model = PROBLEM.model
    visits = np.bincount(steps.observation, 0.9**steps.time, 16) / 4_000
    exact = ox.evaluate(ox.Problem(model, discount=0.9, after_end="stop"), "uniform").occupancy
    np.testing.assert_allclose(visits, exact.sum(axis=1), atol=0.06)
    assert (sample_batch(state, episodes=4_000)[1].steps.action != trajectory.steps.action).any()


@pytest.mark.parametrize(("episodes", "steps"), [(7, 10**6), (10**6, 777), (10**6, 5)])
def test_vectorized_sampler_stops_at_the_budget(episodes, steps):
    trajectory = sample_batch(None, episodes, steps, episodes=4_000)[1]
    assert_valid_batch(trajectory)
    assert trajectory.episodes == episodes or trajectory.step_count == steps


def test_iteration_statistics_sum_rollouts_across_vectorized_fragments():
    state = vectorized.broadcast_state(open_sampler(PROBLEM).init_state(1), 64)
    statistics = None
    for _ in range(40):
        # Three time steps per fragment, so that most rollouts span a fragment boundary.
        state, trajectory, _, policy, request = sample_batch(
            state, remaining_steps=192, steps=4_096
        )
        assert_valid_batch(trajectory)
        task = Task(PROBLEM.model_objective, np.zeros(0), policy)
        statistics = update_statistics(
            statistics or IterationStatistics.init(task, task.goal.zeros()),
            task,
            request,
            trajectory,
        )
        if statistics.finished_count >= 20:
            assert statistics.feature_expectations[0].sum() == pytest.approx(10, rel=0.02)
    assert statistics.step_count == 40 * 192


@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.sampled_from([1, 37, 64]), st.booleans(), st.integers(0, 99))
def test_scan_parallel_equals_a_python_loop(count, reverse, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(count, 3))
    decay = rng.random(count) * (rng.random(count) < 0.9)
    total = 0
    expected = np.zeros_like(values)
    for row in reversed(range(count)) if reverse else range(count):
        expected[row] = total = values[row] + decay[row] * total
    actual = scan_parallel(*jax.device_put((values, decay)), reverse)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_batched_seeds_match_single_runs():
    batch = ox.learn_seeds(PROBLEM, ox.NVRPG(), seeds=3, backend="batched", episodes=300)
    single_results = [ox.learn(PROBLEM, ox.NVRPG(), seed=seed, episodes=300) for seed in range(3)]
    # The two programs round differently, which in time changes a draw.
    for batched_result, single_result in zip(batch, single_results, strict=True):
        assert batched_result.history["value"][:20] == pytest.approx(
            single_result.history["value"][:20], abs=1e-4
        )
        assert batched_result.value == pytest.approx(single_result.value, abs=0.05)
    assert len({result.value for result in batch}) == 3
    with pytest.raises(ox.InputError, match="cannot be batched"):
        ox.learn_seeds(PROBLEM, seeds=2, backend="batched", episodes=10)


def test_learn_converges_with_the_gpu_code_paths(monkeypatch):
    for module in (
        "estimators",
        "core.trajectory",
        "_support.recurrences",
        "_support.xla_fusion",
        "sampling.jax.sampler",
        "training.execution",
    ):
        monkeypatch.setattr(f"occupax.{module}.is_on_cpu", lambda: False)
    best = ox.solve(PROBLEM).value
    uniform = ox.evaluate(PROBLEM, "uniform").value
    # An explicit device keeps this compilation cache separate from that of other tests.
    with jax.default_device(jax.devices()[0]):
        for algorithm, episodes in ((ox.NVRPG(batch_size=64), 60_000), ("natural-pg", 2_000)):
            value = ox.learn(PROBLEM, algorithm, episodes=episodes).value
            assert best - value < 0.25 * (best - uniform)


class DeviceReport(Exception):
    """Reports the device on which the inner loop would have run."""


@pytest.fixture
def default_device(monkeypatch):
    """Makes `devices` see a GPU beside the CPU, and stops each run at its inner loop."""

    @contextmanager
    def default_device(device):
        previous = default_device.value
        default_device.value = device
        try:
            yield
        finally:
            default_device.value = previous

    def make_stub(mode):
        def raise_report(*arguments, **keywords):
            precision = jax.default_matmul_precision.value
            raise DeviceReport(f"{mode} on {default_device.value} at precision {precision}")

        return raise_report

    default_device.value = None
    fake_jax = SimpleNamespace(
        config=SimpleNamespace(jax_platforms=None),
        default_backend=lambda: "gpu",
        local_devices=lambda: ["gpu"],
        default_device=default_device,
        default_matmul_precision=jax.default_matmul_precision,
    )
    monkeypatch.setattr(devices, "jax", fake_jax)
    monkeypatch.setattr("occupax.training.inner_loop.InnerLoop.run", make_stub("single"))
    monkeypatch.setattr(
        "occupax.experiments.batched_seeds._run_batched_updates", make_stub("batched")
    )
    return default_device


@pytest.mark.parametrize(
    ("algorithm", "seeds", "policy", "expected"),
    [
        (ox.NVRPG(), 1, None, "single on cpu at precision None"),
        (ox.NVRPG(batch_size=256), 1, None, "single on gpu at precision highest"),
        (ox.NVRPG(), 1, ox.Network((400, 400)), "single on gpu"),
        (ox.NVRPG(), 127, None, "single on cpu"),
        (ox.NVRPG(), 128, None, "batched on gpu at precision highest"),
        ("auto", 128, None, "single on cpu"),
    ],
)
def test_learn_seeds_uses_the_gpu_only_for_large_batches_or_networks(
    default_device, algorithm, seeds, policy, expected
):
    with pytest.raises(DeviceReport, match=expected):
        ox.learn_seeds(PROBLEM, algorithm, seeds=seeds, policy=policy, episodes=1_000, workers=1)
    assert default_device.value is None


def test_learn_respects_the_default_device(default_device):
    for device, algorithm in (("gpu", ox.NVRPG()), ("cpu", ox.NVRPG(batch_size=256))):
        with default_device(device), pytest.raises(DeviceReport, match=f"single on {device}"):
            ox.learn(PROBLEM, algorithm, episodes=1_000)


def test_learn_converges_with_a_vectorized_fragment():
    algorithm = ox.NaturalPG(fragment=4_096, memory=2)
    result = ox.learn(ox.Problem("CartPole-v1"), algorithm, steps=150_000)
    assert result.steps == 150_000
    assert result.value > 95
    assert result.history["value"].max() < 103
