"""Convert a `RunConfig` into the keyword arguments of `learn` and `solve`."""

from typing import Any

from occupax.config.expressions import ExpressionEvaluator
from occupax.config.run_config import RunConfig


def build_learn_arguments(run_config: RunConfig) -> dict[str, Any]:
    """Return the keyword arguments of `learn` that `run_config` sets."""
    from occupax.algorithms import DEFAULT_ALGORITHM, create_algorithm

    algorithm: Any = run_config.algorithm
    if run_config.settings:
        algorithm = create_algorithm(algorithm or DEFAULT_ALGORITHM, **run_config.settings)
    policy = run_config.policy
    if policy:
        policy = ExpressionEvaluator(run_config.get_directory("policy")).build_policy(policy)
    arguments = {
        "algorithm": algorithm,
        "episodes": run_config.episodes,
        "steps": run_config.steps,
        "seed": run_config.seed,
        "policy": policy,
        "evaluate": run_config.evaluate,
        "evaluation_steps": run_config.evaluation_steps,
    }
    return {key: value for key, value in arguments.items() if value is not None}


def build_solve_arguments(run_config: RunConfig) -> dict[str, Any]:
    """Return the keyword arguments of `solve` that `run_config` sets."""
    arguments = {"tolerance": run_config.tolerance, "time_limit": run_config.time_limit}
    return {key: value for key, value in arguments.items() if value is not None}
