"""The rollout lengths of a Monte Carlo evaluation, and the episodes that fit in a step budget."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from occupax.core.criterion import Criterion
from occupax.sampling.base import MAX_COUNT

MIN_EPISODES = 5
"""The minimum number of long rollouts in a batch, and of episodes for an interval."""

# The fraction of the discounted mass that lies past a short rollout, and past a long one.
_MASS_AFTER_SHORT = 1e-2
_MASS_AFTER_LONG = 1e-12
_LONG_FRACTION = 1 / 8


@dataclass(frozen=True)
class RolloutLengths:
    """Most rollouts are truncated at `short`. A random subsample continues to `long`.

    Late steps have small weights, so few are needed. But with none, a large late reward is missed.
    """

    short: int
    long: int
    min_step_count: int = 1
    """The number of sub-environments that step together, including idle ones."""

    @classmethod
    def from_criterion(cls, criterion: Criterion, min_step_count: int) -> "RolloutLengths":
        return cls(
            criterion.compute_rollout_length(_MASS_AFTER_SHORT),
            criterion.compute_rollout_length(_MASS_AFTER_LONG),
            min_step_count,
        )

    def fit_step_limit(self, max_steps: float, min_length: int) -> "RolloutLengths":
        """Fit `MIN_EPISODES` rollouts in `max_steps`, or fewer if they need `min_length`."""
        if math.isinf(max_steps):
            return self
        steps_per_rollout = max_steps / self._round_up(MIN_EPISODES)
        # The steps past `short` get at most half of the total.
        long = min(steps_per_rollout, self.short + steps_per_rollout / 2)
        long = max(long, min(min_length, max_steps / self._round_up(2)), 1)
        return RolloutLengths(
            min(self.short, int(long)), min(self.long, int(long)), self.min_step_count
        )

    def count_long(self, episodes: int) -> int:
        """Return how many rollouts of a batch continue to `long`."""
        if self.long == self.short:
            return episodes
        return min(episodes, max(MIN_EPISODES, math.ceil(episodes * _LONG_FRACTION)))

    def count_episodes(self, max_steps: float, episode_length: float = math.inf) -> int:
        """Return the largest batch within `max_steps`, if episodes end after `episode_length`."""

        def count_steps(episodes: int) -> float:
            long_count = self.count_long(episodes)
            long_steps = self._round_up(long_count) * min(self.long, episode_length)
            short_steps = self._round_up(episodes - long_count) * min(self.short, episode_length)
            return long_steps + short_steps

        return bisect_right(range(1, MAX_COUNT), max_steps, key=count_steps)

    def _round_up(self, episodes: int) -> int:
        return math.ceil(episodes / self.min_step_count) * self.min_step_count
