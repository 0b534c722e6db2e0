"""Write a policy in a form that needs no occupax."""

import os
from pathlib import Path

from occupax._support.atomic_write import write_file_atomically
from occupax._support.errors import InputError
from occupax.export.onnx_policy import build_onnx_model
from occupax.export.policy_table import write_policy_csv
from occupax.policies.policy import Policy
from occupax.pytrees import Array


def export_policy(
    policy: Policy, path: str | os.PathLike[str], terminal_states: Array | None = None
) -> None:
    path = Path(path).expanduser()
    if path.suffix.lower() == ".onnx":
        write_file_atomically(path, build_onnx_model(policy).SerializeToString())
    elif path.suffix.lower() == ".csv":
        write_policy_csv(policy, path, terminal_states)
    else:
        raise InputError(f"The export path {path} must end in .csv or .onnx.")
