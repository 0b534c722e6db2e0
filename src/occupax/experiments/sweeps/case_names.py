"""The directory of a case, by which a sweep finds the runs that it has made already."""

import math
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax

from occupax._support.devices import prefer_cpu
from occupax._support.errors import InputError
from occupax.api.checkpoints import TrainConfig, bind_run
from occupax.api.identity import (
    BoundProblem,
    Identity,
    check_learner,
    check_problem,
    compute_identity,
    read_identity,
)
from occupax.api.learn import resolve_initial_policy
from occupax.evaluation.evaluate import evaluate
from occupax.experiments.sweeps.cases import Case
from occupax.pytrees import Array
from occupax.results.saved_run import SavedRun, read_run
from occupax.sampling.factory import open_sampler
from occupax.serialization.encoding import encode_tree
from occupax.serialization.fingerprints import compute_data_digest
from occupax.serialization.records import serialize
from occupax.training.setup import prepare_training, resolve_budget

# The fields of a train config that are the same for all runs of a case.
_CASE_FIELDS = ("algorithm", "budget", "policy", "evaluate", "evaluation_steps", "x64")
_MAX_LABEL_LENGTH = 80
_DIGEST_LENGTH = 8
_VALUE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class _PreparedCase:
    bound: BoundProblem
    identity: Identity
    config_digest: str


def find_case_directory_name(case: Case, root: Path | None = None) -> str:
    """The varied values as text, then a digest of all that the case's results depend on.

    So when the problem changes, a sweep does not reuse the results of the old one. The digest
    may also change with an upgrade. Then the name is that of the directory in `root` whose runs
    pass the checks that `resume` makes.
    """
    label = ",".join(f"{name.rpartition('.')[2]}={value}" for name, value in case.values.items())
    label = re.sub(r"[^\w=,.+-]+", "_", label, flags=re.ASCII)
    is_truncated = len(label) > _MAX_LABEL_LENGTH
    label = label[:_MAX_LABEL_LENGTH].lstrip(".-") or "runs"
    with _prepare_case(case) as prepared:
        name = f"{label}@{_compute_case_digest(case, prepared)[:_DIGEST_LENGTH]}"
        # Cases with one label may differ in dynamics that only a model's checksum would show.
        is_ambiguous = is_truncated and prepared.identity.model_checksum is None
        if root is None or (root / name).exists() or is_ambiguous:
            return name
        return _find_earlier_name(case, prepared, sorted(root.glob(f"{label}@*"))) or name


@contextmanager
def _prepare_case(case: Case) -> Iterator[_PreparedCase]:
    arguments = case.arguments
    algorithm = arguments["algorithm"]
    policy = arguments.get("policy")
    budget = resolve_budget(algorithm, arguments.get("episodes"), arguments.get("steps"))
    x64 = bool(jax.enable_x64.value)
    train_config = TrainConfig(
        algorithm,
        budget,
        0,
        resolve_initial_policy(policy),
        arguments.get("evaluate", True),
        None,
        x64,
    )
    train_config = replace(train_config, evaluation_steps=arguments.get("evaluation_steps"))
    with prefer_cpu(), closing(open_sampler(case.problem)) as sampler:
        trainer, state = prepare_training(case.problem, sampler, algorithm, budget, 0, policy)
        bound = bind_run(case.problem, trainer, state)
        yield _PreparedCase(
            bound, compute_identity(bound, trainer), _digest_config(serialize(train_config))
        )


def _digest_tree(tree: Any) -> str:
    arrays: dict[str, Array] = {}
    layout = encode_tree(tree, "", arrays)
    return str(compute_data_digest([layout, arrays]))


def _digest_config(config: Any) -> str:
    return _digest_tree([config.fields[name] for name in _CASE_FIELDS])


def _compute_case_digest(case: Case, prepared: _PreparedCase) -> str:
    bound = prepared.bound
    texts = [str(case.problem), case.values, case.run_config and case.run_config.env_args]
    components = [
        re.sub(r" at 0x\w+", "", repr(texts)),
        prepared.config_digest,
        serialize(prepared.identity),
        serialize(bound.sampler.env_spaces),
        serialize(bound.objective) if bound.is_objective_repeatable(prepared.identity) else None,
    ]
    return _digest_tree(components)


def _find_earlier_name(case: Case, prepared: _PreparedCase, directories: list[Path]) -> str | None:
    """The one directory that holds this case's runs, preferring the latest format version."""
    matches: dict[int, list[str]] = {}
    for directory in directories:
        with suppress(InputError):
            saved = _read_sample_run(directory)
            if saved and _is_run_of_case(saved, case, prepared):
                matches.setdefault(saved.format_version, []).append(directory.name)
    names = matches[max(matches)] if matches else []
    return names[0] if len(names) == 1 else None


def _read_sample_run(directory: Path) -> SavedRun | None:
    """A finished run in `directory` or, if it has none, any readable one."""
    saved = None
    for path in sorted(directory.glob("seed-*")):
        with suppress(InputError):
            if (saved := read_run(path)).is_finished:
                break
    return saved


def _is_run_of_case(saved: SavedRun, case: Case, prepared: _PreparedCase) -> bool:
    """Raises `InputError` for a run of another problem, and for one without a checkpoint."""
    if _digest_config(saved.read_checkpoint_entry("config")) != prepared.config_digest:
        return False
    env_args = [config and config.env_args for config in (saved.run_config, case.run_config)]
    if env_args[0] != env_args[1]:
        return False
    check_problem(saved, prepared.bound)
    identity = prepared.identity
    check_learner(saved, identity)
    if saved.format_version > 1:
        return read_identity(saved).initial_params_digest == identity.initial_params_digest
    has_user_code = identity.dynamics or identity.utility_functions or identity.policy_functions
    return not (has_user_code and saved.is_finished) or _has_same_values(saved, case)


def _has_same_values(saved: SavedRun, case: Case) -> bool:
    """Version 1 has no fingerprints of the user's code, so its policy is evaluated again."""
    stored_result = saved.read_result(case.arguments.get("policy"))
    if stored_result.value is None:
        return True
    current_result = evaluate(case.problem, stored_result.policy, seed=saved.metadata["seed"])
    estimates = [
        [
            (result.value, result.interval),
            *((item.use, item.interval) for item in result.constraints),
        ]
        for result in (stored_result, current_result)
    ]
    return all(map(_do_estimates_agree, *estimates))


def _do_estimates_agree(*estimates: tuple[Any, tuple[float, float] | None]) -> bool:
    """Whether the intervals overlap. An exact value is an interval of zero width."""
    intervals = [interval or (value, value) for value, interval in estimates]
    low = max(interval[0] for interval in intervals)
    high = min(interval[1] for interval in intervals)
    return low <= high or math.isclose(low, high, rel_tol=_VALUE_TOLERANCE)
