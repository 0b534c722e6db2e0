"""How a run executes: its device, its sampling loop and its buffer donation, chosen once."""

from dataclasses import dataclass

import jax
import numpy as np

from occupax._support.devices import is_on_cpu, use_accelerator
from occupax.core.request import Request
from occupax.policies.base import PolicySpec
from occupax.pytrees import PyTree
from occupax.sampling.jax.vectorized import choose_num_envs

# From about these sizes on, the work in each operation should outweigh its launch on a GPU.
_MIN_ACCELERATOR_ENVS = 256
_MIN_ACCELERATOR_PARAMS = 100_000
# For a smaller state, copies take less time than compiling the initial copy that donation needs.
_MIN_DONATED_BYTES = 2**20


@dataclass(frozen=True)
class ExecutionMode:
    """The choices that set-up makes for a run.

    Attributes:
        num_envs: The copies of a JAX environment in a vectorised loop.
        is_vectorized: Whether the compiled loop steps all copies together, or one at a time.
        uses_accelerator: Whether the inner loop runs on the accelerator, if there is one.
        donates_state: Whether updates within an iteration overwrite the algorithm's state in place.
    """

    num_envs: int = 1
    is_vectorized: bool = False
    uses_accelerator: bool = False
    donates_state: bool = False


def choose_execution_mode(
    policy_spec: PolicySpec, params: PyTree, request: Request | None, state: PyTree
) -> ExecutionMode:
    """Return the mode for a run that starts from `params`.

    Args:
        policy_spec: The policy that is trained.
        params: Its initial parameters.
        request: The first request, or None unless sampling is part of the compiled loop.
        state: The algorithm's initial state, or None if its updates run on the host.
    """
    num_envs = 1 if request is None else choose_num_envs(request)
    param_count = sum(np.size(leaf) for leaf in jax.tree.leaves(params))
    is_large_network = (
        param_count >= _MIN_ACCELERATOR_PARAMS and not policy_spec.architecture.is_tabular
    )
    uses_accelerator = num_envs >= _MIN_ACCELERATOR_ENVS or is_large_network
    # A CPU samples whole episodes fastest one after another, unless the request asks for copies.
    needs_copies = request is not None and num_envs > 1 and bool(request.steps or request.num_envs)
    with use_accelerator(uses_accelerator):
        is_vectorized = needs_copies or not is_on_cpu()
    state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    return ExecutionMode(
        num_envs, is_vectorized, uses_accelerator, state_bytes >= _MIN_DONATED_BYTES
    )
