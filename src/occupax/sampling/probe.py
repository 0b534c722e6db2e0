"""Bind a problem to its sampler, using uniform rollouts where shapes or scales are unknown."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from occupax.core.request import Request
from occupax.core.trajectory import Step
from occupax.policies.base import PolicySpec
from occupax.policies.conversion import Uniform
from occupax.problem import Problem
from occupax.pytrees import Array
from occupax.sampling.base import MAX_COUNT, Sampler
from occupax.task import Budget
from occupax.utilities.context import BindingContext, UnseenSignalError
from occupax.utilities.objective import ConstrainedObjective
from occupax.utilities.terms import MaxAffineTerm

# The samples that estimate scales, and the maximum fraction of the training budget that they use.
_SCALE_PROBE_BUDGET = Budget(episodes=10, steps=1_000)
_MAX_BUDGET_FRACTION = 0.05
# The samples to search for an infrequent signal before reporting its name as unknown.
_SIGNAL_SEARCH_BUDGET = Budget(episodes=500, steps=100_000)


class Probe:
    """Samples of the uniform policy, drawn on demand and counted against `budget`."""

    def __init__(self, problem: Problem, sampler: Sampler, budget: Budget) -> None:
        self._problem = problem
        self._sampler = sampler
        self._budget = budget
        # One seed for all runs, so that bins made from the sample are the same for every policy.
        self._sampler_state = sampler.init_state(0)
        self._batches: list[Step] = []
        self._scale_sample: Step | None = None
        self.episode_count = 0
        self.step_count = 0

    def _sample_uniform(self, episodes: float, steps: float) -> None:
        spec = PolicySpec(Uniform(), self._sampler.env_spaces, self._problem.criterion, True)
        request = Request(spec.architecture.init(spec, 0, None), max(1, int(episodes)))
        max_steps = max(1, int(min(steps, MAX_COUNT)))
        remaining_budget = self._budget.subtract_samples(self.episode_count, self.step_count)
        if min(remaining_budget.episodes, remaining_budget.steps) < 1:
            return
        self._sampler_state, trajectory = self._sampler.collect_rollouts(
            self._sampler_state, spec, request, remaining_steps=max_steps
        )
        self._batches.append(trajectory.steps)
        self.episode_count += int(trajectory.episodes)
        self.step_count += int(trajectory.budget_step_count)

    def get_scale_sample(self) -> Step:
        """Return the steps from which scales are estimated. The first call samples them."""
        if self._scale_sample is None:
            budget = self._budget
            episodes = min(_SCALE_PROBE_BUDGET.episodes, _MAX_BUDGET_FRACTION * budget.episodes)
            steps = min(_SCALE_PROBE_BUDGET.steps, _MAX_BUDGET_FRACTION * budget.steps)
            self._sample_uniform(episodes, steps)
            self._scale_sample = self._batches[-1]
        return self._scale_sample

    def bind_objective(self) -> ConstrainedObjective:
        """Return the bound objective, and restrict the sampler to the signals that it reads."""
        problem = self._problem
        sampler = self._sampler
        env_spaces = sampler.env_spaces
        context = BindingContext(
            env_spaces,
            problem.criterion,
            sampler.signal_shapes or {},
            sampler.states,
            sampler.actions,
            sampler.action_mask,
        )
        if env_spaces.table_shape is None:
            sample = self.get_scale_sample()
            observations = np.concatenate([sample.observation, sample.next_observation])
            coordinates = env_spaces.observation_space.to_coordinates(observations)
            context = replace(context, observation_sample=coordinates)
        utilities = [problem.utility, *(constraint.utility for constraint in problem.constraints)]
        if sampler.signal_shapes is not None:
            objective = problem.bind_objective(context)
        elif any(utility.reads_signals for utility in utilities):
            objective, context = self._search_for_signals(context)
            names = ("reward", *_find_used_signals(objective, context))
            sampler.signal_shapes = {name: context.signals[name] for name in names}
        else:
            objective = problem.bind_objective(context)
            sampler.signal_shapes = {}
        if any(isinstance(term, MaxAffineTerm) for term in objective.terms):
            # Risk measures take the range of their outcomes from samples.
            objective = problem.bind_objective(replace(context, steps=self.get_scale_sample()))
        return objective

    def _search_for_signals(
        self, context: BindingContext
    ) -> tuple[ConstrainedObjective, BindingContext]:
        """Double the sample until it contains every signal that the problem reads."""
        search_budget = Budget(
            min(_SIGNAL_SEARCH_BUDGET.episodes, self._budget.episodes / 2),
            min(_SIGNAL_SEARCH_BUDGET.steps, self._budget.steps / 2),
        )
        if not self._batches:
            self._sample_uniform(1, min(_SCALE_PROBE_BUDGET.steps, search_budget.steps))
        while True:
            signals = {"reward": self._batches[0].reward.shape[1:]}
            for steps in self._batches:
                signals |= {name: column.shape[1:] for name, column in steps.signals.items()}
            context = replace(context, signals=signals)
            try:
                return self._problem.bind_objective(context), context
            except UnseenSignalError:
                remaining_budget = search_budget.subtract_samples(
                    self.episode_count, self.step_count
                )
                if min(remaining_budget.episodes, remaining_budget.steps) < 1:
                    raise
                self._sample_uniform(
                    min(self.episode_count, remaining_budget.episodes), remaining_budget.steps
                )


def _find_used_signals(objective: ConstrainedObjective, context: BindingContext) -> list[str]:
    """Return the names of the signals that the jaxpr of the objective's features reads."""
    zero_steps = context.make_zero_steps(1)

    def sum_features(signals: dict[str, Array]) -> list[Array]:
        steps = replace(jax.tree.map(jnp.asarray, zero_steps), signals=signals)
        return [
            features.add_steps(jnp.zeros(features.size), steps, jnp.ones(1))
            for features in objective.features
        ]

    jaxpr = jax.make_jaxpr(sum_features)(zero_steps.signals)
    operand_ids = {id(operand) for equation in jaxpr.eqns for operand in equation.invars}
    inputs = zip(sorted(zero_steps.signals), jaxpr.invars, strict=True)
    return [name for name, variable in inputs if id(variable) in operand_ids]
