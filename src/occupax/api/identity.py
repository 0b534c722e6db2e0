"""Whether a problem is the one that a saved run was made for."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from occupax._support.errors import InputError
from occupax.api import env_fingerprints
from occupax.policies.custom import Custom
from occupax.problem import Problem
from occupax.pytrees import Array, PyTree
from occupax.results.result import Result
from occupax.results.saved_run import SavedRun
from occupax.sampling.base import Sampler
from occupax.serialization.fingerprints import (
    are_fingerprints_close,
    compute_data_digest,
    fingerprint_functions,
)
from occupax.serialization.migrations.registry import ObjectiveChangedError
from occupax.serialization.records import Code, Record, get_children, serialize
from occupax.training.trainer import Trainer
from occupax.utilities.objective import ConstrainedObjective

_ENV_FIELD_DESCRIPTIONS = {
    "is_compiled": "kind of environment (one is compiled, and the other is stepped in Python)",
    "model_checksum": "model",
    "transition_table_digest": "model",
    "env_arguments_digest": "environment's arguments",
}
_OBJECTIVE_TOLERANCE = 1e-4
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


class ProblemMismatchError(InputError):
    """The problem, or the user's code, differs from that of a saved run."""

    @classmethod
    def from_difference(cls, saved: SavedRun, difference: str) -> "ProblemMismatchError":
        return cls(
            f"This is not the problem that {saved.path} was made for. What differs is the "
            f"{difference}. To start from its policy, call learn(problem, "
            "policy=ox.load(...).policy)."
        )


@dataclass(frozen=True)
class Identity:
    """What a checkpoint records about its problem. A field that is None is not compared."""

    constraints: list[str]
    is_compiled: bool
    model_checksum: int | None
    transition_table_digest: str | None
    env_arguments_digest: str | None
    dynamics: dict[str, Array] | None
    utility_digest: str | None
    utility_functions: list[Array] | None
    policy_functions: list[Array] | None = None
    algorithm_functions: list[Array] | None = None
    initial_params_digest: str | None = None
    """Of a custom policy. Only a sweep compares it: `resume` reads the checkpoint's parameters."""


def read_identity(saved: SavedRun) -> Identity:
    identity: Identity = saved.deserialize(saved.read_checkpoint_entry("identity"), None)[0]
    return identity


@dataclass(frozen=True)
class BoundProblem:
    """A problem with its open sampler and its objective.

    Attributes:
        was_probed: Whether the objective may hold scales that were estimated from samples.
    """

    problem: Problem
    sampler: Sampler
    objective: ConstrainedObjective
    was_probed: bool

    @cached_property
    def identity(self) -> Identity:
        problem = self.problem
        sampler = self.sampler
        return Identity(
            constraints=[str(constraint) for constraint in problem.constraints],
            is_compiled=sampler.is_compiled,
            model_checksum=env_fingerprints.compute_model_checksum(problem, sampler),
            transition_table_digest=env_fingerprints.digest_transition_table(sampler),
            env_arguments_digest=env_fingerprints.digest_env_arguments(problem, sampler),
            dynamics=env_fingerprints.fingerprint_dynamics(sampler),
            utility_digest=compute_data_digest((problem.utility, problem.constraints)),
            utility_functions=fingerprint_functions(self.objective, sampler.env_spaces),
        )

    def is_objective_repeatable(self, identity: Identity) -> bool:
        """Whether the environment of `identity` gives the same objective at each binding."""
        return identity.is_compiled or not self.was_probed or identity.dynamics is not None


def compute_identity(bound_problem: BoundProblem, trainer: Trainer) -> Identity:
    """The problem's identity, with the user's code in the policy and in the algorithm."""
    spec = trainer.task.policy_spec
    params = (
        spec.architecture.init(spec, 0, None) if isinstance(spec.architecture, Custom) else None
    )
    return replace(
        bound_problem.identity,
        policy_functions=fingerprint_functions(spec.architecture, spec.env_spaces),
        algorithm_functions=fingerprint_functions(trainer.algorithm, spec.env_spaces),
        initial_params_digest=compute_data_digest(params),
    )


def check_problem_summary(saved: SavedRun, result: Result, problem: Problem) -> None:
    """Compare what every result holds. The utility's text is the syntax of problem files."""
    has_same_names = result.problem.startswith(f"{problem.utility} on {problem.name} (")
    if not has_same_names or result.policy.spec.criterion != problem.criterion:
        difference = f"problem: it was {result.problem}, and is {problem}"
        raise ProblemMismatchError.from_difference(saved, difference)
    if not saved.has_checkpoint:
        stored = [report.name for report in result.constraints]
        _check_constraints(saved, stored, problem)


def _check_constraints(saved: SavedRun, stored: list[str], problem: Problem) -> None:
    if stored != (current := [str(constraint) for constraint in problem.constraints]):
        difference = f"constraints: they were {stored}, and are {current}"
        raise ProblemMismatchError.from_difference(saved, difference)


def check_problem(saved: SavedRun, bound_problem: BoundProblem) -> None:
    """Raise `ProblemMismatchError` unless the checkpoint in `saved` belongs to this problem."""
    result = saved.read_result()
    check_problem_summary(saved, result, bound_problem.problem)
    stored = read_identity(saved)
    _check_constraints(saved, stored.constraints, bound_problem.problem)
    if result.policy.spec.env_spaces != bound_problem.sampler.env_spaces:
        raise ProblemMismatchError.from_difference(saved, "spaces")
    current = bound_problem.identity
    for name, difference in _ENV_FIELD_DESCRIPTIONS.items():
        values = getattr(stored, name), getattr(current, name)
        if None not in values and values[0] != values[1]:
            raise ProblemMismatchError.from_difference(saved, difference)
    if env_fingerprints.have_dynamics_changed(
        stored.dynamics, current.dynamics, bound_problem.sampler
    ):
        difference = "environment: the same seeds and actions now give other outcomes"
        raise ProblemMismatchError.from_difference(saved, difference)
    if not _are_functions_equal(stored.utility_functions, current.utility_functions):
        difference = "utility: one of its functions, or a constraint's, now gives other values"
        raise ProblemMismatchError.from_difference(saved, difference)
    if not _is_same_objective(saved, stored, bound_problem):
        raise ProblemMismatchError.from_difference(saved, "utility")


def check_learner(saved: SavedRun, current: Identity) -> None:
    """Raise `ProblemMismatchError` if a function of the policy or the algorithm has changed."""
    stored = read_identity(saved)
    functions = {
        "policy": (stored.policy_functions, current.policy_functions),
        "algorithm": (stored.algorithm_functions, current.algorithm_functions),
    }
    for name, fingerprints in functions.items():
        if not _are_functions_equal(*fingerprints):
            difference = f"{name}: its function now gives other values"
            raise ProblemMismatchError.from_difference(saved, difference)


def _are_functions_equal(stored: list[Array] | None, current: list[Array] | None) -> bool:
    if stored is None or current is None:
        return True
    return len(stored) == len(current) and all(map(are_fingerprints_close, stored, current))


def _is_same_objective(saved: SavedRun, stored: Identity, bound_problem: BoundProblem) -> bool:
    digests = stored.utility_digest, bound_problem.identity.utility_digest
    if digests[0] is not None and digests[0] == digests[1]:
        return True
    # The data is unknown, or was given in another form, so the bound objectives decide.
    try:
        objective = saved.read_objective(bound_problem.objective)
    except ObjectiveChangedError:
        return True  # Only its text is comparable, and `check_description` has compared that.
    is_repeatable = all(
        map(bound_problem.is_objective_repeatable, (stored, bound_problem.identity))
    )
    compare_values = is_repeatable or None not in digests
    return objective is not None and _are_trees_close(
        objective, serialize(bound_problem.objective), compare_values
    )


def _are_trees_close(stored: PyTree, current: PyTree, compare_values: bool) -> bool:
    """Compare the structure of two stored trees and, with `compare_values`, their numbers."""
    if isinstance(stored, Record):
        if not isinstance(current, Record) or stored.tag != current.tag:
            return False
        return all(
            _are_trees_close(stored.fields.get(name), value, compare_values)
            for name, value in current.fields.items()
        )
    if isinstance(stored, list | tuple | dict | Code):
        children = get_children(stored), get_children(current)
        return len(children[0]) == len(children[1]) and all(
            _are_trees_close(*pair, compare_values) for pair in zip(*children, strict=True)
        )
    if any(leaf is None or isinstance(leaf, str) for leaf in (stored, current)):
        return type(stored) is type(current) and stored == current
    if np.shape(stored) != np.shape(current):
        return False
    if not compare_values:
        return True
    values = np.asarray(stored, float)
    rounding = _FLOAT32_EPSILON * np.abs(values[np.isfinite(values)]).max(initial=0)
    return bool(np.allclose(current, values, _OBJECTIVE_TOLERANCE, rounding, equal_nan=True))
