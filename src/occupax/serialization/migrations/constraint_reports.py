"""Version 2 adds terminal states, and a constraint's tolerance, discount and undiscounted mean."""

import math

from occupax.serialization.migrations.registry import Fields, register_migration


@register_migration("result", from_version=1)
def extend_result(fields: Fields) -> None:
    fields["terminal_states"] = None
    criterion = fields["policy"].fields["spec"].fields["criterion"]
    for report in fields["constraints"]:
        report.fields.setdefault("noise", math.inf)  # The earliest files lack it.
        bound = report.fields["bound"]
        # The scale of the signal is not stored. But a gap proves that the solver found the policy
        # feasible, so any violation is rounding, even at a bound of 0.
        sign = 1 if report.fields["is_upper_bound"] else -1
        violation = (report.fields["constraint_value"] - bound) * sign
        report.fields.update(
            tolerance=max(1e-6 * abs(bound), 0.0 if fields["gap"] is None else violation),
            discount=criterion.fields["discount"],
            undiscounted_mean=None,
            undiscounted_steps=None,
        )
