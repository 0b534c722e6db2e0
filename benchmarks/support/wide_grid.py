"""A square grid whose walls come from a hash, so that its cells are never enumerated."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]], np.int32)


class WideGrid:
    """Start in the middle. A tenth of the cells are walls, and a tenth of the moves are random."""

    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self, side):
        self.side = side
        self.observation_space = gymnasium.spaces.MultiDiscrete([side, side])

    def reset(self, key):
        cell = jnp.full(2, self.side // 2)
        return cell, cell

    def step(self, key, cell, action):
        slip = jax.random.randint(key, (), 0, 40)
        target = cell + jnp.asarray(MOVES)[jnp.where(slip < 4, slip, action)]
        row, column = (target - self.side // 2).astype(jnp.uint32)
        cell_hash = row * np.uint32(2_654_435_761) + column * np.uint32(2_246_822_519) + 7
        is_wall = ((cell_hash ^ (cell_hash >> 15)) * np.uint32(3_266_489_917) >> 16) % 10 == 0
        cell = jnp.where(is_wall | (target < 0).any() | (target >= self.side).any(), cell, target)
        return cell, cell, 0.0, False, {}
