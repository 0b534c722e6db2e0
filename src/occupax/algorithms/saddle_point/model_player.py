"""The policy player for finite spaces: the best response on the empirical model.

The mixture is stored as the table with the same occupancy, π(a | s) ∝ Σₖ weightₖ λₖ(s, a). After
each batch that table's occupancy is recomputed on the updated model, so early errors vanish.
"""

import math
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

import jax
import numpy as np

from occupax.algorithms.model_based.behavior import Behavior, perturb_policy, plan_exploration
from occupax.algorithms.model_based.counts import TransitionCounts
from occupax.algorithms.model_based.empirical_model import EmpiricalModel
from occupax.algorithms.model_based.margins import MARGIN_STANDARD_ERRORS, compute_margins
from occupax.algorithms.model_based.sparse_table import SparseTable
from occupax.algorithms.saddle_point.player import RoundResult, compute_bound_sensitivities
from occupax.core.request import Request
from occupax.core.trajectory import Trajectory
from occupax.exact.mdp.features import FeatureMatrix
from occupax.exact.mdp.polytope import OccupancyPolytope, PlanningResult
from occupax.exact.mdp.stopping_criteria import StoppingCriteria
from occupax.exact.program.expression import Expression
from occupax.exact.program.normalization import remove_offset
from occupax.exact.solvers.optimize import build_polytope
from occupax.policies.table import Table, normalize_rows
from occupax.pytrees import Array, PyTree, combine, pytree, to_host
from occupax.task import Budget, Task
from occupax.utilities.objective import FeatureExpectations

if TYPE_CHECKING:
    from occupax.algorithms.saddle_point.game import SaddlePointGame

_DEFAULT_ROUNDS = 200
_MAX_BATCHES = 50
_STOPPING_CRITERIA = StoppingCriteria(1e-4)
_ACTION_NOISE = 0.2

_update_dual = jax.jit(lambda game, *args: game.update_dual(*args))
_compute_violations = jax.jit(
    lambda objective, expectations: objective.compute_violations(
        objective.clip_to_domain(expectations)
    )
)


@pytree
class ModelBasedPlayerState:
    counts: TransitionCounts
    dual: PyTree
    round_index: int
    mixture: SparseTable
    behavior: Behavior
    batch_count: int
    episode_count: int
    step_count: int


class _BestResponseOracle:
    """Converts between a model's occupancy vectors and the objective's features, and plans."""

    def __init__(self, task: Task, polytope: OccupancyPolytope) -> None:
        self._polytope = polytope
        self._matrices = [
            FeatureMatrix.from_model(polytope.model, features) for features in task.goal.features
        ]
        self._warm_start: PlanningResult | None = None

    def compute_expectations(self, x: Array) -> FeatureExpectations:
        model = self._polytope.model
        occupancy = self._polytope.to_occupancy(x)
        return tuple(matrix.compute_expectations(model, occupancy) for matrix in self._matrices)

    def compute_best_response(self, gradient: FeatureExpectations) -> Array:
        polytope = self._polytope
        terms = list(zip(self._matrices, gradient, strict=True))
        pair_reward: Array = sum(matrix.pair_features @ weights for matrix, weights in terms)
        absorbing_reward = sum(matrix.absorbing_features @ weights for matrix, weights in terms)
        reward = polytope.expand_reward(
            polytope.pad_restart_pair(pair_reward[polytope.pair_indices]),
            polytope.termination_matrix @ absorbing_reward,
        )
        # Only the reward's direction matters, so the tolerance must not depend on scale or offset.
        reward = remove_offset(polytope, Expression(reward)).linear
        reward = reward / (np.abs(reward).max() or 1.0)
        self._warm_start = polytope.maximize_reward(reward, _STOPPING_CRITERIA, self._warm_start)
        return self._warm_start.policy

    def flatten_table(self, table: Array) -> Array:
        """Return `table` as a policy vector over the model's state-action pairs."""
        polytope = self._polytope
        stages = table.reshape(-1, math.prod(polytope.model.shape))[:, polytope.pair_indices]
        weights = np.pad(stages, [(0, 0), (0, int(polytope.has_restart_node))])
        mdp = polytope.sparse_mdp
        return mdp.normalize_to_policy(weights, mdp.uniform_policy).ravel()

    def extract_table(self, x: Array, fallback_policy: Array) -> Array:
        # Under the long-run average, the second candidate connects the recurrent classes of x.
        *_, policy = islice(self._polytope.extract_policies(x, fallback_policy), 2)
        return normalize_rows(self._polytope.to_policy_table(policy))


@pytree
class ModelBasedPlayer:
    episode_budget: float
    step_budget: float
    rounds: int

    @classmethod
    def from_budget(cls, budget: Budget, rounds: int | None) -> "ModelBasedPlayer":
        return cls(float(budget.episodes), float(budget.steps), rounds or _DEFAULT_ROUNDS)

    def init(
        self, game: "SaddlePointGame", task: Task, params: PyTree, key: Array
    ) -> ModelBasedPlayerState:
        table = SparseTable.from_logits(params)
        behavior = Behavior(table, task.criterion.compute_rollout_length())
        return ModelBasedPlayerState(
            counts=TransitionCounts.init(params.shape[-1]),
            dual=to_host(game.init_dual(task)),
            round_index=0,
            mixture=table,
            behavior=behavior,
            batch_count=0,
            episode_count=0,
            step_count=0,
        )

    def request(self, task: Task, state: ModelBasedPlayerState) -> Request:
        mean_length = (
            state.step_count / state.episode_count
            if state.episode_count
            else task.criterion.compute_rollout_length()
        )
        total_episodes = min(self.episode_budget, self.step_budget / mean_length)
        batch_size = total_episodes / min(_MAX_BATCHES, self.rounds)
        logits = _to_logits(task, state.behavior.policy)
        return Request(logits, math.ceil(batch_size), max_length=state.behavior.rollout_length)

    def step(
        self,
        game: "SaddlePointGame",
        task: Task,
        state: ModelBasedPlayerState,
        trajectory: Trajectory,
    ) -> ModelBasedPlayerState:
        budget = Budget(self.episode_budget, self.step_budget)
        used_before = budget.compute_used_fraction(state.episode_count, state.step_count)
        state = replace(
            state,
            counts=state.counts.update(task, trajectory, state.behavior.rollout_length),
            batch_count=state.batch_count + 1,
            episode_count=state.episode_count + int(trajectory.episodes),
            step_count=state.step_count + int(trajectory.budget_step_count),
        )
        used_after = budget.compute_used_fraction(state.episode_count, state.step_count)
        is_final = used_after >= 1
        model = EmpiricalModel(state.counts)
        polytope = build_polytope(model, task.criterion)
        oracle = _BestResponseOracle(task, polytope)

        policy = oracle.flatten_table(model.restrict_policy(state.mixture))
        x = polytope.compute_occupancy_vector(policy)
        mixture = oracle.compute_expectations(x)
        # Extrapolated to the standard error at the end of the budget.
        error = math.sqrt(used_after) * _compute_standard_error(
            task, model, state, mixture, is_final
        )
        # The oracle removes a reward's offset wherever that changes no policy.
        centers_signals = not polytope.has_termination
        dual = state.dual
        if state.round_index == 0:
            result = RoundResult(0, mixture, mixture, error, centers_signals)
            dual = to_host(_update_dual(game, task, dual, result))

        k = max(state.round_index, 1)
        round_count = round((self.rounds + 1 - k) * (used_after - used_before) / (1 - used_before))
        min_end = k + max(1, round_count)
        # The multipliers may lag behind the model, and further rounds take no samples.
        max_end = min_end + self.rounds * is_final
        while k < min_end or (k < max_end and _is_unsafe(task, mixture, error)):
            policy = oracle.compute_best_response(dual.reward)
            member_x = polytope.compute_occupancy_vector(policy)
            member = oracle.compute_expectations(member_x)
            weight = game.get_mixture_weight(k)
            x, mixture = combine((1 - weight, (x, mixture)), (weight, (member_x, member)))
            result = RoundResult(k, member, mixture, error, centers_signals)
            dual = to_host(_update_dual(game, task, dual, result))
            k += 1

        table = model.extend_policy(oracle.extract_table(x, policy))
        if state.batch_count % 2:
            occupancy = polytope.to_occupancy(x).pair_mass.sum(axis=1)
            behavior = plan_exploration(state.counts, task.criterion, occupancy, _ACTION_NOISE)
        else:
            behavior = perturb_policy(state.counts, task.criterion, table, _ACTION_NOISE)
        return replace(state, dual=dual, round_index=k, mixture=table, behavior=behavior)

    def answer(
        self, game: "SaddlePointGame", task: Task, state: ModelBasedPlayerState
    ) -> tuple[PyTree, Array | None]:
        return _to_logits(task, state.mixture), None


def _compute_standard_error(
    task: Task,
    model: EmpiricalModel,
    state: ModelBasedPlayerState,
    mixture: FeatureExpectations,
    is_final: bool,
) -> Array:
    """Return the standard error of each constraint's violation, widened for rare events."""
    if not task.goal.constraints:
        return np.zeros(0)
    table = model.restrict_policy(state.mixture)
    margins = compute_margins(task, model, table, [state.step_count], is_final=is_final)
    sensitivities = np.array(compute_bound_sensitivities(task, mixture))
    return sensitivities * margins / MARGIN_STANDARD_ERRORS


def _is_unsafe(task: Task, mixture: FeatureExpectations, error: Array) -> bool:
    """Return whether `mixture` lacks the confidence margin of some constraint."""
    if not task.goal.constraints:
        return False
    violations = np.asarray(_compute_violations(task.goal, mixture))
    return bool((violations + MARGIN_STANDARD_ERRORS * error > 0).any())


def _to_logits(task: Task, table: SparseTable) -> Array:
    shape = Table.compute_shape(task.policy_spec)
    assert shape is not None
    return table.to_logits(shape)
