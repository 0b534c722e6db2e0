"""Convert values to the types that JSON can represent."""

import math
from typing import Any


def to_json_value(value: Any) -> Any:
    """Convert NumPy types to built-in ones, and non-finite floats, which JSON lacks, to None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
