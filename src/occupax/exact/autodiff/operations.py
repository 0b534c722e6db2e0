"""A jaxpr as a flat, topologically sorted list of nodes, each of which is one value."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend import core


@dataclass(frozen=True)
class Node:
    """A constant, an input, or output `output_index` of `equation` on the nodes `inputs`."""

    shape: tuple[int, ...]
    is_variable: bool
    equation: core.JaxprEqn | None = None
    inputs: tuple[int, ...] = ()
    output_index: int = 0
    constant: Any = None

    @property
    def primitive_name(self) -> str:
        return self.equation.primitive.name if self.equation else ""


def flatten_jaxpr(
    jaxpr: core.Jaxpr, inlined_primitives: Collection[str]
) -> tuple[list[Node], list[int]]:
    """Return the nodes, with the inputs first, and the indices of the outputs."""
    nodes = [Node(getattr(aval, "shape", ()), True) for aval in jaxpr.in_avals]

    def add_node(node: Node) -> int:
        nodes.append(node)
        return len(nodes) - 1

    def add_constant(value: Any) -> int:
        return add_node(Node(np.shape(value), False, constant=value))

    def add_jaxpr(jaxpr: core.Jaxpr, arguments: Sequence[int]) -> list[int]:
        def resolve_atom(atom: Any) -> int:
            if not isinstance(atom, core.Literal):
                return node_indices[atom]
            return add_constant(np.asarray(atom.val, getattr(atom.aval, "dtype", None)))

        bound_nodes = [*arguments, *map(add_constant, jaxpr.consts)]
        node_indices = dict(zip([*jaxpr.invars, *jaxpr.constvars], bound_nodes, strict=True))
        for equation in jaxpr.eqns:
            inputs = tuple(map(resolve_atom, equation.invars))
            if equation.primitive.name in inlined_primitives:
                callee = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
                outputs = add_jaxpr(callee, inputs)
            else:
                is_variable = any(nodes[index].is_variable for index in inputs)
                outputs = [
                    add_node(
                        Node(getattr(atom.aval, "shape", ()), is_variable, equation, inputs, i)
                    )
                    for i, atom in enumerate(equation.outvars)
                ]
            node_indices.update(zip(equation.outvars, outputs, strict=True))
        return list(map(resolve_atom, jaxpr.outvars))

    return nodes, add_jaxpr(jaxpr, range(len(nodes)))


def find_dependencies(nodes: list[Node], outputs: Sequence[int], root: int = -1) -> list[int]:
    """Return `outputs` and the nodes that they depend on, sorted. The search stops at `root`."""
    dependencies = set(outputs)
    for index in range(max(outputs, default=0), 0, -1):
        if index in dependencies and index != root:
            dependencies.update(nodes[index].inputs)
    return sorted(dependencies)
