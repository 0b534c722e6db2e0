"""JAX reimplementations of Gymnasium's classic control environments."""

from gymnasium.envs.registration import EnvSpec

from occupax.envs.jax.classic_control.acrobot import Acrobot
from occupax.envs.jax.classic_control.cartpole import CartPole
from occupax.envs.jax.classic_control.mountain_car import MountainCar, MountainCarContinuous
from occupax.envs.jax.classic_control.pendulum import Pendulum
from occupax.envs.jax.protocol import JaxEnvironment

_BY_ENTRY_POINT: dict[str, type[JaxEnvironment]] = {
    f"gymnasium.envs.classic_control.{name}": env_class
    for name, env_class in (
        ("acrobot:AcrobotEnv", Acrobot),
        ("cartpole:CartPoleEnv", CartPole),
        ("continuous_mountain_car:Continuous_MountainCarEnv", MountainCarContinuous),
        ("mountain_car:MountainCarEnv", MountainCar),
        ("pendulum:PendulumEnv", Pendulum),
    )
}


def find_jax_equivalent(spec: EnvSpec) -> JaxEnvironment | None:
    """Return the JAX equivalent of `spec`, unless it has keyword arguments or extra wrappers."""
    env_class = _BY_ENTRY_POINT.get(str(spec.entry_point))
    return env_class() if env_class and not spec.kwargs and not spec.additional_wrappers else None
