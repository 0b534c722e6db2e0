"""Build an ONNX graph one operation at a time."""

from typing import Any

import numpy as np

from occupax._support.optional_imports import import_extra

# Old enough for most runtimes.
_OPSET = 17
_IR_VERSION = 8


class GraphBuilder:
    """A `str` operand names a value. Any other becomes a float32, int64 or bool constant."""

    def __init__(self) -> None:
        self._onnx = import_extra("onnx", "onnx")
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: dict[str, Any] = {}
        self._outputs: list[Any] = []

    def _to_tensor_dtype(self, dtype: Any) -> Any:
        return self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def _make_value_info(self, name: str, dtype: Any, shape: list[str | int]) -> Any:
        return self._onnx.helper.make_tensor_value_info(name, self._to_tensor_dtype(dtype), shape)

    def add_input(self, name: str, dtype: Any, *shape: str | int) -> str:
        self._inputs[name] = self._make_value_info(name, dtype, [*shape])
        return name

    def add_output(self, name: str, value: str, dtype: Any, *shape: str | int) -> None:
        self._nodes.append(self._onnx.helper.make_node("Identity", [value], [name]))
        self._outputs.append(self._make_value_info(name, dtype, [*shape]))

    def _resolve_operand(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand)
        name = f"constant_{len(self._constants)}"
        array = array.astype({"f": np.float32, "b": bool}.get(array.dtype.kind, np.int64))
        self._constants.append(self._onnx.numpy_helper.from_array(array, name))
        return name

    def __call__(self, operation: str, *operands: Any, **attributes: Any) -> str:
        name = f"{operation}_{len(self._nodes)}"
        inputs = [*map(self._resolve_operand, operands)]
        self._nodes.append(self._onnx.helper.make_node(operation, inputs, [name], **attributes))
        return name

    def cast_to(self, value: str, dtype: Any) -> str:
        return self("Cast", value, to=self._to_tensor_dtype(dtype))

    def select_columns(self, value: str, indices: Any) -> str:
        return self("Gather", value, np.asarray(indices, int), axis=1)

    def to_column(self, value: Any) -> str:
        return self("Unsqueeze", value, [1])

    def clip_values(self, value: str, low: Any, high: Any) -> str:
        return self("Min", self("Max", value, low), high)

    def add_check(self, value: str, dtype: Any, is_valid: str, error_name: str) -> str:
        """`value`, but inference fails at the node `error_name` unless all of `is_valid` is true.

        ONNX has no assertion, but it defines an out-of-bounds `Gather` as an error.
        """
        invalid_count = self("ReduceSum", self.cast_to(self("Not", is_valid), np.int64), keepdims=0)
        index = self("Min", invalid_count, 1)
        zero = self("Gather", [0], index, axis=0)
        self._nodes[-1].name = error_name
        return self("Add", value, self.cast_to(zero, dtype))

    def is_between(self, value: str, low: Any, high: Any) -> str:
        return self("And", self("GreaterOrEqual", value, low), self("LessOrEqual", value, high))

    def build_model(self, metadata: dict[str, str]) -> Any:
        helper = self._onnx.helper
        inputs = list(self._inputs.values())
        model = helper.make_model(
            helper.make_graph(self._nodes, "policy", inputs, self._outputs, self._constants),
            producer_name="occupax",
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
        )
        helper.set_model_props(model, metadata)
        return model
