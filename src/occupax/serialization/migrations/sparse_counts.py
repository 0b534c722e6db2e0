"""Version 2 keeps a model-based learner's counts and tables for the visited states only."""

import math

import numpy as np

from occupax.serialization.migrations.registry import Fields, register_migration
from occupax.serialization.records import FROM_TEMPLATE, Record


def _make_sparse_table(table: np.ndarray, states: np.ndarray | None = None) -> Record:
    states = np.arange(table.shape[-2]) if states is None else states
    default = np.full((*table.shape[:-2], 1, table.shape[-1]), 1 / table.shape[-1])
    rows = table[..., states, :]
    return Record("sparse_table", {"states": states, "rows": rows, "default": default})


def _make_behavior(table: np.ndarray) -> Record:
    return Record(
        "behavior", {"policy": _make_sparse_table(table), "rollout_length": FROM_TEMPLATE}
    )


@register_migration("transition_counts", from_version=1)
def index_counts_by_visited_state(fields: Fields) -> None:
    states = np.unique(fields["outcomes"][:, [0, 2]])
    fields["states"] = states
    fields["start_counts"] = fields["start_counts"][states]
    fields["forbidden"] = fields["forbidden"][states]
    fields["truncation_counts"] = np.zeros(len(states))
    # Version 1 kept only the means, so the variance comes from the samples after the checkpoint.
    fields["signals"] = {
        name: Record(
            "signal_statistics",
            {"mean": mean, "variance": np.zeros_like(mean), "minimum": mean, "maximum": mean},
        )
        for name, mean in fields["signals"].items()
    }


@register_migration("count_plan", from_version=1)
def add_budget(fields: Fields) -> None:
    # `configure` sets the budget again on resuming.
    del fields["is_budget_unlimited"]
    fields.update(episode_budget=math.inf, step_budget=math.inf)


@register_migration("count_plan_state", from_version=1)
def make_count_plan_tables_sparse(fields: Fields) -> None:
    counts = fields["counts"].fields
    plan = fields["plan"].fields
    # Before the first sample, the plan is the starting policy and covers every state.
    states = counts["states"] if len(counts["states"]) else np.arange(len(plan["visits"]))
    plan["action_probabilities"] = _make_sparse_table(plan["action_probabilities"], states)
    plan["visits"] = plan["visits"][states].sum(axis=1)
    if not isinstance(plan["params"], dict):
        plan["params"] = None
    step_count, table = fields["last_convergence_check"]
    fields.update(
        behavior=_make_behavior(np.exp(fields.pop("behaviour_logits"))),
        last_convergence_check=(step_count, _make_sparse_table(table)),
        round_start=fields["step_count"],
        exploration_batch_steps=FROM_TEMPLATE,
        # Restarts make this too high, which only makes the planner solve more often.
        episode_count=int(counts["start_counts"].sum()),
        # Version 1 counted stalled doublings even while untried pairs were reachable.
        stalled_doubling_count=min(fields["stalled_doubling_count"], 1),
    )


@register_migration("model_based_player_state", from_version=1)
def make_player_tables_sparse(fields: Fields) -> None:
    del fields["constraint_variance"]
    fields.update(
        mixture=_make_sparse_table(fields["mixture"]),
        behavior=_make_behavior(fields.pop("behaviour_policy")),
        batch_count=0,
    )
