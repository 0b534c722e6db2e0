"""Choose the sampler for a problem's environment."""

from contextlib import ExitStack, suppress

from gymnasium.envs.registration import EnvSpec

from occupax._support.errors import NoModelError
from occupax.envs.gymnasium.factory import make_env
from occupax.envs.jax.classic_control import find_jax_equivalent
from occupax.envs.jax.protocol import TabularEnvironment, is_jax_environment
from occupax.envs.tabular.from_gymnasium import is_unmodified_toy_text
from occupax.envs.tabular.model import TabularMDP
from occupax.problem import Problem
from occupax.sampling.base import Sampler
from occupax.sampling.gymnasium.sampler import GymnasiumSampler
from occupax.sampling.jax.sampler import CompiledSampler


def open_sampler(problem: Problem) -> Sampler:
    """Return a sampler for `problem.env`.

    An environment id is compiled where possible. An instance or a factory is stepped in Python.
    """
    source = problem.env
    if isinstance(source, TabularMDP):
        return _make_tabular_sampler(source)
    if is_jax_environment(source):
        return CompiledSampler(source, problem.masks, is_user_defined=True)
    if isinstance(source, EnvSpec):
        if jax_env := find_jax_equivalent(source):
            return CompiledSampler(jax_env, problem.masks)
        # Only Gymnasium's own tables are known to match all of `step`, including `info`.
        if is_unmodified_toy_text(source):
            with suppress(NoModelError):
                return _make_tabular_sampler(problem.model)
    env = make_env(source)
    if env is source:
        return GymnasiumSampler(env, problem.masks)
    with ExitStack() as on_failure:
        on_failure.callback(env.close)
        sampler = GymnasiumSampler(env, problem.masks, source)
        on_failure.pop_all()
    return sampler


def _make_tabular_sampler(model: TabularMDP) -> Sampler:
    sampler = CompiledSampler(
        TabularEnvironment.from_model(model), model.env_spaces.has_action_mask
    )
    sampler.signal_shapes = {name: column.shape[1:] for name, column in model.signals.items()}
    sampler.states = model.states
    sampler.actions = model.actions
    sampler.action_mask = model.action_mask if model.env_spaces.has_action_mask else None
    return sampler
