"""Learning algorithms: frozen settings with `init`, `request` and `step`."""

import dataclasses
from pkgutil import resolve_name
from typing import Any

from occupax._support.errors import make_unknown_name_error
from occupax.algorithms.base import Algorithm

DEFAULT_ALGORITHM = "auto"

# Imported lazily, so that a run loads the dependencies of one algorithm only.
ALGORITHM_REGISTRY = {
    "auto": "auto:Auto",
    "count-plan": "model_based.count_plan:CountPlan",
    "natural-pg": "actor_critic.natural_pg:NaturalPG",
    "nvrpg": "policy_gradient.nvrpg:NVRPG",
    "linear-pg": "policy_gradient.linear_pg:LinearPG",
    "pg-oma": "policy_gradient.pg_oma:PGOMA",
    "tsivr-pg": "policy_gradient.tsivr_pg:TSIVRPG",
    "maxent": "saddle_point.maxent:MaxEnt",
    "primal-dual": "saddle_point.primal_dual:PrimalDual",
    "variational-pg": "policy_gradient.variational_pg:VariationalPG",
    "reinforce": "policy_gradient.reinforce:Reinforce",
}


def create_algorithm(name: str, **settings: Any) -> Algorithm[Any]:
    """Return the algorithm called `name`, with `settings` overriding its `named_settings`."""
    if name not in ALGORITHM_REGISTRY:
        raise make_unknown_name_error("algorithm", name, ALGORITHM_REGISTRY)
    algorithm_class = resolve_name(f"{__name__}.{ALGORITHM_REGISTRY[name]}")
    fields = dataclasses.fields(algorithm_class)
    field_names = [field.name for field in fields if not field.name.startswith("_")]
    for setting in settings:
        if setting not in field_names:
            raise make_unknown_name_error(f"{name} setting", setting, field_names)
    algorithm: Algorithm[Any] = algorithm_class(**algorithm_class.named_settings | settings)
    return algorithm
