"""The cases of `everything`. Each is a function from a scale (1, 10 or 100) to a `Job`."""

import io
import itertools
import pkgutil
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gymnasium
import jax.numpy as jnp
import numpy as np
import polars as pl
from matplotlib.figure import Figure
from safetensors.numpy import load_file

import occupax as ox
from benchmarks.api import everything_inputs as inputs
from benchmarks.api.everything_inputs import (
    GridEnv,
    build_grid_model,
    measure_min_seconds,
    time_env_steps,
    time_factorization,
    write_frame,
)
from occupax.algorithms import ALGORITHM_REGISTRY
from occupax.cli import commands
from occupax.utilities.base import BaseUtility


@dataclass
class Job:
    size: str
    call: Callable[[], object]
    time_baseline: Callable[[], float]
    """Returns the seconds that the baseline takes."""
    prepare_command: Callable[[], str] | None = None
    """Writes the files for the same job as a command, and returns its arguments."""
    recompiles: bool = True
    """Whether this size needs different compiled code from the smallest."""


def make_learn_call(problem, algorithm, steps, **options):
    return partial(ox.learn, problem, algorithm, steps=steps, evaluate=False, **options)


def write_model_file(state_count):
    return (
        write_frame(inputs.build_grid_rows(state_count), f"yard-{state_count}.csv") + " --start 0"
    )


def make_table_job(name, scale):
    state_count = 100 * scale
    steps = 2_000 * scale
    utility, text = (ox.Reward(), "reward") if name == "reinforce" else (ox.Entropy(), "entropy")
    return Job(
        f"{state_count:,} states, {steps:,} steps",
        make_learn_call(ox.Problem(build_grid_model(state_count), utility), name, steps),
        lambda: time_env_steps(GridEnv(state_count), steps),
        lambda: (
            f"learn {write_model_file(state_count)} --utility {text} "
            f"--algorithm {name} --steps {steps}"
        ),
    )


def make_network_job(name, scale):
    # With explicit widths, the cells do not depend on the probe's fraction of the budget.
    steps = 400 * scale
    velocity_entropy = ox.Entropy(dimensions={4: 0.5, 5: 1.0})
    utility = ox.Reward() if name == "reinforce" else velocity_entropy
    call = make_learn_call(ox.Problem("Acrobot-v1", utility), name, steps)
    time_baseline = partial(time_env_steps, gymnasium.make("Acrobot-v1"), steps)
    return Job(f"{steps:,} steps", call, time_baseline, recompiles=False)


def stack_reward_and_cost(step):
    return jnp.stack([step.reward, step.signals["cost"]])


def compute_minimum(totals):
    return jnp.min(totals)


def compute_nonconcave_utility(occupancy):
    return jnp.sin(occupancy.sum(axis=1)).sum()


def make_max_min_utility(state_count=None):
    return ox.Utility(compute_minimum, features=stack_reward_and_cost, concave=True)


MAX_MIN_EXPRESSION = (
    f"utility({__name__}:compute_minimum,features={__name__}:stack_reward_and_cost,concave=true)"
)
# For each utility class: a factory that takes the state count, and the equivalent expression.
UTILITIES = {
    "Reward": (lambda state_count: ox.Reward(), "reward"),
    "Total": (lambda state_count: ox.Total("cost"), "total(cost)"),
    "Mean": (lambda state_count: ox.Mean("cost"), "mean(cost)"),
    "Entropy": (lambda state_count: ox.Entropy(actions=True), "entropy(actions=true)"),
    "LogCoverage": (lambda state_count: ox.LogCoverage(), "log-coverage"),
    "Imitation": (
        lambda state_count: ox.Imitation(inputs.make_demonstrations(state_count)),
        "imitation(shown.csv)",
    ),
    "Design": (
        lambda state_count: ox.Design(inputs.make_features(state_count)),
        "design(features.npy)",
    ),
    "MeanVariance": (lambda state_count: ox.MeanVariance(1, of="step"), "mean-variance(1,of=step)"),
    "CVaR": (lambda state_count: ox.CVaR(0.5, of="step"), "cvar(0.5,of=step)"),
    "Utility": (make_max_min_utility, MAX_MIN_EXPRESSION),
}


def make_utility_learning_job(name, scale):
    steps = 3_000 * scale
    call = make_learn_call(
        ox.Problem(build_grid_model(400), UTILITIES[name][0](400)), "nvrpg", steps
    )
    return Job(
        f"{steps:,} steps", call, lambda: time_env_steps(GridEnv(400), steps), recompiles=False
    )


def make_solver_job(scale, make_utility, flags, min_state_count=50, **options):
    state_count = min_state_count * scale
    model = build_grid_model(state_count)
    utility = make_utility(state_count)

    def prepare_command():
        write_frame(inputs.build_demonstration_rows(1_000, state_count), "shown.csv")
        np.save("features.npy", inputs.make_features(state_count))
        return f"solve {write_model_file(state_count)} {flags}"

    return Job(
        f"{state_count:,} states",
        lambda: ox.solve(ox.Problem(model, utility, **options)),
        partial(time_factorization, model),
        prepare_command if flags else None,
    )


def make_utility_solving_job(name, scale):
    return make_solver_job(scale, UTILITIES[name][0], f"--utility {UTILITIES[name][1]}")


# The solver's methods that no unconstrained, discounted case above exercises.
COST_CONSTRAINTS = [ox.Mean("cost") <= 1]
SOLVER_PATHS = {
    "horizon": (ox.Reward(), {"horizon": 50}),
    "average": (ox.Reward(), {"average": True}),
    "linear limit": (ox.Reward(), {"constraints": COST_CONSTRAINTS}),
    "concave, limit": (ox.Entropy(), {"constraints": COST_CONSTRAINTS}),
    "concave, horizon": (ox.Entropy(), {"horizon": 10}),
    "concave, average": (ox.Entropy(), {"average": True}),
    "Rényi of order 2": (ox.Entropy(order=2), {}),
    "risk of the return": (ox.CVaR(0.2, of="return"), {"horizon": 8}),
    "not concave": (compute_nonconcave_utility, {"min_state_count": 20}),
}


def make_solver_path_job(name, scale):
    utility, options = SOLVER_PATHS[name]
    return make_solver_job(scale, lambda state_count: utility, "", **options)


def compute_linear_logits(params, observation):
    return observation @ params


def _make_cartpole():
    return gymnasium.make("CartPole-v1")


# For each sampler: the environment factory, and the arguments of `learn`.
SAMPLERS = {
    "table, nvrpg": (partial(GridEnv, 400), {}),
    "table, nvrpg as printed": (partial(GridEnv, 400), {"algorithm": ox.NVRPG()}),
    "table, auto": (partial(GridEnv, 400), {"algorithm": "auto"}),
    "masks (Taxi)": (partial(gymnasium.make, "Taxi-v4"), {}),
    "network (CartPole)": (_make_cartpole, {}),
    "real actions (Pendulum)": (partial(gymnasium.make, "Pendulum-v1"), {}),
    "own policy (CartPole)": (
        _make_cartpole,
        {"policy": ox.Custom(compute_linear_logits, np.zeros((4, 2)))},
    ),
    "vector (CartPole)": (partial(gymnasium.make_vec, "CartPole-v1", 8, "sync"), {}),
    "JAX environment": (inputs.PointMassEnv, {}),
}


def make_sampler_job(name, scale):
    make_env, options = SAMPLERS[name]
    steps = 400 * scale
    is_compiled = make_env is inputs.PointMassEnv
    problem = ox.Problem(make_env() if is_compiled else make_env)
    call = make_learn_call(problem, steps=steps, **{"algorithm": "nvrpg"} | options)
    time_baseline = partial(
        inputs.time_jax_scan if is_compiled else time_env_steps, make_env(), steps
    )
    return Job(f"{steps:,} steps", call, time_baseline, recompiles=False)


def make_reader_job(content, suffix, row_count, scale):
    row_count *= scale
    if content == "model":
        frame = inputs.build_grid_rows(row_count // 15)
        read_file = partial(ox.read_model, start=0)
    else:
        frame = inputs.build_demonstration_rows(row_count)
        read_file = ox.read_demonstrations
    if suffix == "minari":
        import minari

        path = inputs.write_minari_dataset(row_count)
        time_baseline = lambda: list(minari.MinariDataset(path).iterate_episodes())  # noqa: E731
    else:
        path = write_frame(frame, f"{content}-{row_count}.{suffix}")
        loaders = {
            "csv": pl.read_csv,
            "xlsx": pl.read_excel,
            "npz": lambda file: dict(np.load(file)),
        }
        time_baseline = partial(loaders[suffix], path)
    return Job(
        f"{row_count:,} rows",
        partial(read_file, path),
        partial(measure_min_seconds, time_baseline),
        recompiles=False,
    )


READERS = [
    ("model", "csv", 30_000),
    ("model", "xlsx", 300),
    ("demonstrations", "csv", 20_000),
    ("demonstrations", "npz", 20_000),
    ("demonstrations", "minari", 200),
]

_output_indices = itertools.count()


def make_output_name(suffix=""):
    return f"out-{next(_output_indices)}{suffix}"


def make_training_job(scale, run_job, run_count, command_template):
    """Return a job whose baseline is `run_count` plain calls of `learn`."""
    steps = 5_000 * scale
    flags = f"{write_model_file(100)} --utility entropy --algorithm nvrpg --steps {steps}"
    problem = ox.Problem(ox.read_model("yard-100.csv", start=0), ox.Entropy())
    Path("yard.toml").write_text('env = "yard-100.csv"\nstart = 0\nutility = "entropy"')
    plain_learn = partial(ox.learn, problem, "nvrpg", steps=steps)
    return Job(
        f"{steps:,} steps",
        partial(run_job, problem, steps),
        lambda: run_count * measure_min_seconds(plain_learn, 2),
        lambda: command_template.format(flags=flags, out=make_output_name(), steps=steps),
    )


def make_learn_job(scale):
    def run_job(problem, steps):
        return ox.learn(problem, "nvrpg", steps=steps, out=make_output_name())

    return make_training_job(scale, run_job, 1, "learn {flags} --out {out}")


def make_resume_job(scale):
    def copy_initial_run():
        return shutil.copytree("begun", make_output_name())

    def run_job(problem, steps):
        return ox.resume(copy_initial_run(), problem, steps=steps)

    job = make_training_job(scale, run_job, 1, "")
    ox.learn(job.call.args[0], "nvrpg", steps=200, out="begun", overwrite=True)
    job.prepare_command = lambda: (
        f"resume {copy_initial_run()} --problem yard.toml --steps {job.call.args[1]}"
    )
    return job


def make_sweep_job(scale):
    def run_job(problem, steps):
        return ox.sweep(problem, "nvrpg", seeds=2, steps=steps, out=make_output_name())

    return make_training_job(scale, run_job, 2, "sweep {flags} --seeds 2 --out {out}")


def make_compare_job(scale):
    def run_job(problem, steps):
        return ox.compare(problem, ["nvrpg"], seeds=2, steps=steps)

    return make_training_job(scale, run_job, 2, "compare {flags} --seeds 2")


def make_saved_run_job(scale, call, time_baseline, command_template):
    """Return a job on the directory of a solved run."""
    state_count = 300 * scale
    run_directory = make_output_name()
    problem = ox.Problem(build_grid_model(state_count))
    ox.solve(problem).save(run_directory)
    model = write_model_file(state_count)
    Path("yard.toml").write_text(f'env = "yard-{state_count}.csv"\nstart = 0')
    return Job(
        f"{state_count:,} states",
        partial(call, problem, run_directory),
        partial(time_baseline, problem, run_directory),
        lambda: command_template.format(run=run_directory, model=model, out=make_output_name()),
        recompiles=False,
    )


def _time_model_factorization(problem, run_directory):
    return time_factorization(problem.model)


def _time_csv_export(problem, run_directory):
    (arrays,) = Path(run_directory).glob("*.safetensors")
    frame = inputs.build_grid_rows(problem.model.shape[0])[
        :: inputs.ACTION_COUNT * inputs.OUTCOME_COUNT, :4
    ]
    return measure_min_seconds(
        lambda: (load_file(arrays), frame.write_csv(make_output_name(".csv")))
    )


def _time_plotting(problem, run_directory):
    def draw_figures():
        for _ in range(2):
            figure = Figure(layout="constrained")
            figure.subplots().barh(list(map(str, range(24))), range(24))
            figure.savefig(io.StringIO(), format="svg")

    return measure_min_seconds(draw_figures)


def _compute_tradeoff(problem, run_directory):
    def make_problem(bound):
        return ox.Problem(problem.model, constraints=[ox.Mean("cost") <= bound])

    return ox.tradeoff(make_problem, [0.5, 1, 3])


make_solve_job = partial(
    make_saved_run_job,
    call=lambda problem, run: ox.solve(ox.Problem(problem.model)),
    time_baseline=_time_model_factorization,
    command_template="solve {model}",
)
make_evaluate_job = partial(
    make_saved_run_job,
    call=lambda problem, run: ox.evaluate(ox.Problem(problem.model), ox.load(run).policy),
    time_baseline=_time_model_factorization,
    command_template="evaluate {run} --problem yard.toml",
)
make_export_job = partial(
    make_saved_run_job,
    call=lambda problem, run: ox.load(run).export(make_output_name(".csv")),
    time_baseline=_time_csv_export,
    command_template="export {run} --out {out}.csv",
)
make_report_job = partial(
    make_saved_run_job,
    call=lambda problem, run: ox.report([run], make_output_name(".html")),
    time_baseline=_time_plotting,
    command_template="report {run} --out {out}.html",
)
make_tradeoff_job = partial(
    make_saved_run_job,
    call=_compute_tradeoff,
    time_baseline=lambda problem, run: 3 * time_factorization(problem.model),
    command_template="tradeoff {model} --constraint mean(cost)<=most --vary most=0.5,1,3",
)


def build_cases():
    """Return the job factories by name. occupax lists the algorithms, utilities and commands."""
    utility_names = [
        name for name in ox.__all__ if BaseUtility in getattr(getattr(ox, name), "__mro__", ())
    ]
    # "auto" only selects one of the others.
    algorithm_names = [name for name in ALGORITHM_REGISTRY if name != "auto"]
    groups = {
        "table": (make_table_job, algorithm_names),
        "network": (make_network_job, algorithm_names),
        "sampler": (make_sampler_job, SAMPLERS),
        "learning": (make_utility_learning_job, utility_names),
        "solving": (make_utility_solving_job, utility_names),
        "solver": (make_solver_path_job, SOLVER_PATHS),
    }
    factories = {
        f"{group}: {name}": partial(make_job, name)
        for group, (make_job, names) in groups.items()
        for name in names
    }
    for content, suffix, row_count in READERS:
        factories[f"reader: {content}, {suffix}"] = partial(
            make_reader_job, content, suffix, row_count
        )
    for module in pkgutil.iter_modules(commands.__path__):
        factories[f"command: {module.name}"] = globals()[f"make_{module.name}_job"]
    return factories
