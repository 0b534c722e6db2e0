"""The return type of `learn`, `solve` and `evaluate`."""

import dataclasses
import math
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from occupax._support.json_values import to_json_value
from occupax.policies.policy import Policy
from occupax.pytrees import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from occupax.problem import Problem

Interval = tuple[float, float]
_CONSTRAINT_SUMMARY_KEYS = (
    *("name", "limit", "at_most", "use", "interval", "price", "slack", "met", "straddles_bound"),
    *("discount", "undiscounted_mean", "undiscounted_steps"),
)
_NON_SCALAR_FIELDS = ("policy", "occupancy", "history", "constraints", "terminal_states")
# Two values that agree to this relative precision print identically in a summary.
_DISPLAY_PRECISION = 1e-5


@dataclass(frozen=True)
class ConstraintReport:
    """The value of one constraint function under a policy, compared with its bound.

    Attributes:
        name: The constraint as text, such as `"mean(cost) <= 2"`.
        limit: The bound, which is the constraint's right-hand side.
        at_most: Whether `limit` is an upper bound.
        use: The value of the constraint function under the policy.
        interval: A 95% confidence interval for `use`; None if `use` is exact.
        price: The shadow price (Lagrange multiplier): the increase in the objective for each unit
            by which the bound is relaxed. None if it is unknown.
        noise: The part of the interval's half-width that is due to the variance between episodes.
        tolerance: The largest violation that rounding explains, in the constraint's own units.
        discount: The discount factor of `use`; 1 if it is undiscounted.
        undiscounted_mean: For a discounted `Mean`, the same mean with equal weights on all steps.
        undiscounted_steps: The number of initial steps that `undiscounted_mean` covers.

    Example:
        >>> import occupax as ox
        >>> problem = ox.Problem("FrozenLake-v1", constraints=[ox.Total("reward") <= 1])
        >>> report = ox.evaluate(problem, "uniform").constraints[0]
        >>> report.met, round(report.slack, 1)
        (True, 1.0)
    """

    name: str
    limit: float
    at_most: bool
    use: float
    interval: Interval | None = None
    price: float | None = None
    noise: float = math.inf
    tolerance: float = 0.0
    discount: float = 1.0
    undiscounted_mean: float | None = None
    undiscounted_steps: int | None = None

    @property
    def slack(self) -> float:
        """The distance from `use` to the bound; negative when the constraint is violated."""
        return self._compute_slack(self.use)

    @property
    def met(self) -> bool:
        """Whether `use`, exact or estimated, is inside the bound, up to rounding."""
        return self._is_inside(self.use)

    @property
    def straddles_bound(self) -> bool:
        """Whether `interval` has values on both sides of the bound, so that `met` is uncertain."""
        return len({self._is_inside(end) for end in self.interval or ()}) > 1

    def _compute_slack(self, value: float) -> float:
        return self.limit - value if self.at_most else value - self.limit

    def _is_inside(self, value: float) -> bool:
        return bool(self._compute_slack(value) >= -self.tolerance)

    def format_remarks(self) -> str:
        """Describe the discounting of `use`, and anything that qualifies `met`.

        Returns:
            The clauses that end the constraint's line in a summary.

        Example:
            >>> ConstraintReport("total(cost) <= 2", 2, True, 1.5, discount=0.9).format_remarks()
            'discounted by 0.9'
        """
        is_straddled = self.straddles_bound and self.interval != (-math.inf, math.inf)
        remarks = ["the interval straddles the bound"] if is_straddled else []
        remarks.append(
            f"discounted by {self.discount:.15g}" if self.discount < 1 else "undiscounted"
        )
        mean = self.undiscounted_mean
        if mean is not None and not math.isclose(
            mean, self.use, rel_tol=_DISPLAY_PRECISION, abs_tol=self.tolerance
        ):
            violation = "" if self._is_inside(mean) else ", outside the bound"
            remarks.append(
                f"the undiscounted mean of the first {self.undiscounted_steps:,} steps is "
                f"{mean:.5g}{violation}"
            )
        return "; ".join(remarks)

    def __str__(self) -> str:
        shadow_price = "" if self.price is None else f", shadow price {self.price:.4g}"
        status = f"slack {self.slack:.3g}" if self.met else f"NOT MET by {-self.slack:.3g}"
        value = format_estimate(self.use, self.interval)
        return f"{self.name}: value {value}, {status}{shadow_price}; {self.format_remarks()}"


def build_constraint_reports(
    problem: "Problem", constraint_values: Array, tolerances: Array
) -> tuple[ConstraintReport, ...]:
    """One report for each constraint, from its value and its rounding tolerance."""
    return tuple(
        ConstraintReport(
            str(constraint),
            constraint.bound,
            constraint.is_upper_bound,
            float(value),
            tolerance=float(tolerance),
            discount=problem.criterion.discount,
        )
        for constraint, value, tolerance in zip(
            problem.constraints, constraint_values, tolerances, strict=True
        )
    )


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A policy, its evaluation, and the record of the method that produced it.

    Attributes:
        policy: The returned policy.
        problem: The utility, environment and criterion, as text.
        value: The utility of `policy`; None if it was not evaluated.
        interval: A 95% confidence interval for a Monte Carlo `value`; None if `value` is exact.
        gap: A certified upper bound on the optimality gap, the optimum minus `value`.
        occupancy: The occupancy measure λ as a (states, actions) array, if both are enumerable.
        constraints: One report for each constraint, in the problem's order.
        history: Training curves, as columns of equal length. They include `episodes`, `steps`,
            and the `value` estimated from the training samples.
        method: The name of the algorithm or solver, or `"evaluate"`.
        settings: The hyperparameters that the method used.
        status: The reason why the method stopped.
        notes: Warnings and remarks about the result.
        episodes: The number of episodes sampled.
        steps: The number of environment steps sampled.
        scoring_steps: The number of steps in the final evaluation, which the budget excludes.
        ended_share: The absorbing-state mass, as a fraction of λ.
        unseen_share: The discounted mass after truncation, as a fraction of λ.
        grid: (rows, columns), if the states are the cells of a grid world.
        terminal_states: A mask of the states in which no action is taken, if the model is known.

    Example:
        >>> import occupax as ox
        >>> result = ox.solve(ox.Problem("FrozenLake-v1", discount=0.9))
        >>> round(result.value, 3), result.status, result.occupancy.shape
        (0.069, 'optimal', (16, 4))
    """

    policy: Policy
    problem: str
    value: float | None = None
    interval: Interval | None = None
    gap: float | None = None
    occupancy: Array | None = None
    constraints: tuple[ConstraintReport, ...] = ()
    history: dict[str, Array] = field(default_factory=dict)
    method: str = "evaluate"
    settings: dict[str, Any] = field(default_factory=dict)
    status: str = ""
    notes: tuple[str, ...] = ()
    episodes: int = 0
    steps: int = 0
    scoring_steps: int = 0
    ended_share: float | None = None
    unseen_share: float = 0.0
    grid: tuple[int, int] | None = None
    terminal_states: Array | None = None

    @property
    def model_fit(self) -> float | None:
        """The occupancy model's recent mean held-out log-likelihood, in nats, if one was fitted."""
        log_likelihoods = self.history.get("held_out_fit", ())
        return float(log_likelihoods[-10:].mean()) if len(log_likelihoods) else None

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the result to a run directory, which `load` reads.

        Args:
            folder: The run directory. It is created if necessary.
            overwrite: Whether to replace a run that is already in the directory.

        Raises:
            InputError: If the directory holds a run and `overwrite` is false, is locked by
                another run, or is not writable.

        Example:
            >>> import occupax as ox
            >>> result = ox.evaluate(ox.Problem("FrozenLake-v1"), "uniform")
            >>> result.save("uniform-run")
            >>> ox.load("uniform-run").value == result.value
            True
        """
        from occupax.results.run_directory import create_run_directory

        with create_run_directory(folder, overwrite) as run_directory:
            assert run_directory is not None
            run_directory.save(self)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the policy in a format that is usable without occupax.

        Args:
            path: A `.csv` file for a labelled table, or an `.onnx` file for an ONNX model.

        Raises:
            InputError: If `path` has another suffix, or the policy has no form in that format.

        Example:
            >>> import occupax as ox
            >>> from pathlib import Path
            >>> ox.evaluate(ox.Problem("FrozenLake-v1"), "uniform").export("policy.csv")
            >>> Path("policy.csv").read_text().splitlines()[:2]
            ['state,action,probability', '0,0,0.25']
        """
        from occupax.export.policy_file import export_policy

        export_policy(self.policy, path, self.terminal_states)

    def plot(self, kind: str | None = None, *, optimum: "float | Result | None" = None) -> "Figure":
        """Draw the plots that the HTML report shows.

        Args:
            kind: "learning", "occupancy", "policy" or "constraints". By default, all that apply.
            optimum: A reference line for the learning curve: a number, or the result of `solve`.

        Returns:
            A Matplotlib figure, registered with pyplot.

        Raises:
            InputError: If `kind` is unknown, or the result has no data for it.

        Example:
            >>> import occupax as ox
            >>> result = ox.evaluate(ox.Problem("FrozenLake-v1"), "uniform")
            >>> result.plot("occupancy").savefig("occupancy.svg")
        """
        from occupax.plotting.figures import build_result_figure

        optimal_value = optimum.value if isinstance(optimum, Result) else optimum
        return build_result_figure(self, kind, optimal_value)

    def _repr_html_(self) -> str:
        from occupax.results.notebook import render_notebook_html

        return render_notebook_html(self)

    def summary(self) -> dict[str, Any]:
        """Convert the result to JSON-compatible values.

        Returns:
            Every attribute except the policy and the arrays. A non-finite number becomes None.

        Example:
            >>> import occupax as ox
            >>> ox.evaluate(ox.Problem("FrozenLake-v1"), "uniform").summary()["method"]
            'evaluate'
        """
        names = [spec.name for spec in dataclasses.fields(self)]
        values = {name: getattr(self, name) for name in names if name not in _NON_SCALAR_FIELDS}
        values["constraints"] = [
            {name: getattr(report, name) for name in _CONSTRAINT_SUMMARY_KEYS}
            for report in self.constraints
        ]
        if self.model_fit is not None:
            values["model_fit"] = self.model_fit
        summary: dict[str, Any] = to_json_value(values)
        return summary

    def summary_rows(self) -> list[tuple[str, str]]:
        """Format the result as it is printed.

        Returns:
            One (label, text) pair for each line.

        Example:
            >>> import occupax as ox
            >>> result = ox.evaluate(ox.Problem("FrozenLake-v1"), "uniform")
            >>> [label for label, text in result.summary_rows()][:2]
            ['problem', 'value']
        """
        rows = [("problem", self.problem)]
        if self.value is not None:
            suffix = "" if self.interval else " (exact)"
            rows.append(("value", format_estimate(self.value, self.interval) + suffix))
        if self.gap is not None:
            rows.append(("gap", f"at most {self.gap:.2g} below the optimum"))
        rows += [("constraint", str(report)) for report in self.constraints]
        if self.ended_share:
            text = f"{self.ended_share:.1%} of the occupancy is in an absorbing state"
            rows.append(("after end", text))
        if self.method != "evaluate":
            rows.append(("method", self._format_method()))
        if self.model_fit is not None:
            rows.append(("model fit", f"{self.model_fit:.3g} nats on held-out episodes"))
        sample_counts = []
        if self.steps:
            sample_counts.append(f"{self.episodes:,} episodes, {self.steps:,} steps")
        if self.scoring_steps:
            sample_counts.append(f"{self.scoring_steps:,} evaluation steps")
        if sample_counts:
            rows.append(("samples", ", and ".join(sample_counts)))
        if self.status:
            rows.append(("stopped", self.status))
        return rows + [("note", note) for note in self.notes]

    def _format_method(self) -> str:
        settings = ", ".join(
            f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in self.settings.items()
        )
        return f"{self.method} ({settings})" if settings else self.method

    def __str__(self) -> str:
        return "\n".join(f"{label:<11}{text}" for label, text in self.summary_rows())

    __repr__ = __str__


def format_estimate(value: float, interval: Interval | None) -> str:
    if interval is None:
        return f"{value:.7g}"
    if interval == (-math.inf, math.inf):
        return f"{value:.5g} (no interval)"
    return f"{value:.5g} (95% interval {interval[0]:.5g} to {interval[1]:.5g})"
