"""The computation graph of a scalar function of one vector, and analyses of its structure."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import numpy as np
from jax.extend import core

from occupax.exact.autodiff.host_calls import NUMPY_UFUNCS
from occupax.exact.autodiff.operations import Node, find_dependencies, flatten_jaxpr
from occupax.pytrees import Array

_ELEMENTWISE = {*NUMPY_UFUNCS, "clamp", "convert_element_type", "copy", "erf", "integer_pow"}
_ELEMENTWISE |= {"is_finite", "logistic", "reshape", "rsqrt", "select_n", "squeeze"}
_ADDITIVE = {"add", "add_any", "sub", "neg", "concatenate", "pad", "reduce_sum", "cumsum"}
_REINDEXING = {"broadcast_in_dim", "copy", "reshape", "rev", "slice", "squeeze", "transpose"}
# These are linear only if the other arguments are constant.
_LINEAR_IN_FIRST_ARGUMENT = {"div", "gather", "dynamic_slice"}


class ComputationGraph:
    """Nodes are referred to by their index in topological order.

    Attributes:
        affine_nodes: The nodes that are affine functions of the input, including the constants.
    """

    input = 0

    def __init__(
        self, function: Callable[[Array], Array], size: int, input_sum: float | None
    ) -> None:
        """Trace `function`. If `input_sum` is given, it replaces any sum of the whole input."""
        jaxpr = jax.make_jaxpr(function)(np.zeros(size))
        nodes, (self._output,) = flatten_jaxpr(jaxpr, ("jit",))
        self._nodes = nodes
        self.affine_nodes = set[int]()
        sum_preserving = {self.input}
        for index, node in enumerate(nodes):
            if (
                node.primitive_name in ("reshape", "reduce_sum")
                and node.inputs[0] in sum_preserving
            ):
                sum_preserving.add(index)
                if input_sum is not None and not node.shape:
                    node = Node((), False, constant=np.float64(input_sum))
                    nodes[index] = node
            is_variable = [nodes[operand].is_variable for operand in node.inputs]
            if node.equation and not any(is_variable):
                nodes[index] = replace(node, is_variable=False)
            if not (node.equation and any(is_variable)) or (
                self.affine_nodes.issuperset(node.inputs) and _is_linear(node.equation, is_variable)
            ):
                self.affine_nodes.add(index)

    def evaluate(self, root: int, root_value: Array, outputs: Sequence[int]) -> list[Array]:
        """Return the flattened `outputs`, given the value of node `root`, or -1 for no node."""
        values = {root: root_value.reshape(self._nodes[root].shape)} if root >= 0 else {}
        for index in find_dependencies(self._nodes, outputs, root):
            node = self._nodes[index]
            if node.equation is None or index == root:
                values.setdefault(index, node.constant)
                continue
            primitive = node.equation.primitive
            arguments = [values[operand] for operand in node.inputs]
            results = primitive.bind(*arguments, **primitive.get_bind_params(node.equation.params))
            values[index] = results[node.output_index] if primitive.multiple_results else results
        return [jax.numpy.ravel(values[index]) for index in outputs]

    def find_summands(self) -> list[tuple[float, int]]:
        """Return (weight, node) pairs whose weighted sum is the function."""
        stack = [(1.0, self._output)]
        summands = []
        while stack:
            weight, index = stack.pop()
            node = self._nodes[index]
            operands = [self._nodes[operand] for operand in node.inputs]
            is_scalar = operands and not any(operand.shape for operand in operands)
            if index in self.affine_nodes or not is_scalar or node.equation is None:
                summands.append((weight, index))
            elif node.primitive_name in ("add", "sub", "neg"):
                signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[node.primitive_name]
                stack += zip([weight * sign for sign in signs], node.inputs, strict=True)
            elif _is_linear(node.equation, [operand.is_variable for operand in operands]):
                (variable,) = (i for i in node.inputs if self._nodes[i].is_variable)
                stack.append((weight * self._compute_coefficient(node), variable))
            else:
                summands.append((weight, index))
        return summands

    def _compute_coefficient(self, node: Node) -> float:
        """Return the factor by which a linear scalar node multiplies its variable operand."""
        if node.primitive_name not in ("mul", "div"):
            return 1.0
        (constant_node,) = (i for i in node.inputs if not self._nodes[i].is_variable)
        value = self._nodes[constant_node].constant
        value = float(self.evaluate(-1, None, [constant_node])[0][0] if value is None else value)
        return value if node.primitive_name == "mul" else 1 / value

    def find_affine_dominators(self, outputs: Sequence[int]) -> list[int]:
        """Return the affine nodes on every path from the input to `outputs`, the smallest first.

        Of two with the same size, the earlier comes first, since it is more likely to be positive.
        """
        nodes = self._nodes
        dominators = [
            index
            for index in find_dependencies(nodes, outputs)
            if nodes[index].is_variable and index in self.affine_nodes
            if index == self.input or self.input not in find_dependencies(nodes, outputs, index)
        ]
        return sorted(dominators, key=lambda index: (np.prod(nodes[index].shape), index))

    def find_elementwise_factors(self, index: int, root: int) -> list[int]:
        """Return elementwise functions of `root` whose product sums to node `index`, if any."""
        node = self._nodes[index]
        size = np.prod(self._nodes[root].shape)
        is_dot = (
            node.primitive_name == "dot_general" and len(self._nodes[node.inputs[0]].shape) == 1
        )
        if node.shape or not (node.primitive_name == "reduce_sum" or is_dot):
            return []
        for dependency in set(find_dependencies(self._nodes, node.inputs, root)) - {root}:
            inner = self._nodes[dependency]
            if inner.is_variable and not (
                np.prod(inner.shape) == size and _is_elementwise(inner.equation)
            ):
                return []
        return list(node.inputs)


def _is_linear(equation: core.JaxprEqn, is_variable: Sequence[bool]) -> bool:
    name = equation.primitive.name
    if name == "convert_element_type":
        return bool(equation.params["new_dtype"] == np.float64)
    if name in ("mul", "dot_general"):
        return sum(is_variable) == 1
    if name in ("select_n", "scatter-add"):
        return not is_variable[name == "scatter-add"]
    if name in _LINEAR_IN_FIRST_ARGUMENT:
        return not any(is_variable[1:])
    return name in _ADDITIVE or name in _REINDEXING


def _is_elementwise(equation: core.JaxprEqn | None) -> bool:
    """Return whether each output entry depends only on that entry of the inputs, or on scalars."""
    name = equation.primitive.name if equation else ""
    if equation is None or (name == "reshape" and equation.params["dimensions"] is not None):
        return False
    if name in ("jit", "custom_jvp_call"):
        jaxprs = core.jaxprs_in_params(equation.params)
        return all(_is_elementwise(inner) for jaxpr in jaxprs for inner in jaxpr.eqns)
    if name == "broadcast_in_dim":
        return not getattr(equation.invars[0].aval, "shape", ())
    return name in _ELEMENTWISE
