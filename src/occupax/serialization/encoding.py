"""A stored tree as a JSON layout and named arrays, and back."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from occupax._support.errors import InputError
from occupax.core.env_spaces import Labels
from occupax.pytrees import Array, PyTree
from occupax.serialization.records import ARRAY_TYPES, PLAIN_TYPES, Code, Record, serialize


def encode_tree(node: PyTree, path: str, arrays: dict[str, Array]) -> Any:
    """The layout of the stored tree `node`. Its arrays are added to `arrays`, named by path."""
    if isinstance(node, ARRAY_TYPES):
        return _encode_array(node, path, arrays)
    match node:
        case float() if not math.isfinite(node):
            return {"float": str(node)}
        case Labels(names=range() as names):
            return {"labels": node.axis_name, "range": [names.start, names.stop, names.step]}
        case Labels():
            return {"labels": node.axis_name, "names": [_encode_label(name) for name in node.names]}
        case Record(tag, fields, user_class):
            class_names = {"tag": tag, "class": user_class}
            return {key: name for key, name in class_names.items() if name} | {
                "fields": {key: encode_tree(fields[key], f"{path}/{key}", arrays) for key in fields}
            }
        case Code(name, None):
            return {"code": name}
        case Code(name, leaves):
            return {"code": name, "leaves": encode_tree(leaves, path, arrays)["list"]}
        case dict():
            pairs = [
                [
                    encode_tree(serialize(key), path, arrays),
                    encode_tree(value, f"{path}/{key}", arrays),
                ]
                for key, value in node.items()
            ]
            return {"dict": pairs}
        case list() | tuple():
            items = [
                encode_tree(item, f"{path}/{index}", arrays) for index, item in enumerate(node)
            ]
            return {type(node).__name__: items}
    return node


def _encode_array(array: Array, path: str, arrays: dict[str, Array]) -> Any:
    while path in arrays:
        path += "+"
    layout = {"array": path}
    if isinstance(array, jax.Array):
        layout["as"] = "jax"
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            layout["key"] = str(jax.random.key_impl(array))
            array = jax.random.key_data(array)
    elif isinstance(array, np.generic):
        layout["as"] = "scalar"
    if array.dtype.kind not in "biuf":
        raise InputError(f"{path} cannot be saved: its dtype {array.dtype} is not real-valued.")
    arrays[path] = np.asarray(array, order="C")
    return layout


def _encode_label(name: Any) -> Any:
    """A label of a type that JSON lacks becomes its text, by which `Labels` finds it too."""
    if isinstance(name, tuple):
        return [_encode_label(item) for item in name]
    name = name.item() if isinstance(name, np.generic) else name
    if isinstance(name, float):
        return encode_tree(name, "", {})
    return name if isinstance(name, PLAIN_TYPES) else str(name)


def decode_tree(layout: Any, arrays: dict[str, Array]) -> PyTree:
    """The stored tree of a layout. JAX arrays take the precision that is enabled now."""
    match layout:
        case {"array": str(name), "key": str(implementation)}:
            return jax.random.wrap_key_data(arrays[name], impl=implementation)
        case {"array": str(name), "as": "jax"}:
            return jax.device_put(arrays[name])
        case {"array": str(name), "as": "scalar"}:
            return arrays[name][()]
        case {"array": str(name)}:
            return arrays[name]
        case {"float": str(text)}:
            return float(text)
        case {"labels": str(axis_name), "range": [start, stop, step]}:
            return Labels(range(start, stop, step), axis_name)
        case {"labels": str(axis_name), "names": list(names)}:
            return Labels([_decode_label(name) for name in names], axis_name)
        case {"list": list(items)}:
            return [decode_tree(item, arrays) for item in items]
        case {"tuple": list(items)}:
            return tuple(decode_tree(item, arrays) for item in items)
        case {"dict": list(pairs)}:
            return {decode_tree(key, arrays): decode_tree(value, arrays) for key, value in pairs}
        case {"fields": dict(fields)}:
            values = {key: decode_tree(value, arrays) for key, value in fields.items()}
            return Record(layout.get("tag"), values, layout.get("class"))
        case {"code": str(name), "leaves": list(leaves)}:
            return Code(name, [decode_tree(leaf, arrays) for leaf in leaves])
        case {"code": str(name)}:
            return Code(name)
        case str() | int() | float() | None:
            return layout
    raise ValueError("its layout has an entry of unknown type")


def _decode_label(layout: Any) -> Any:
    return (
        tuple(map(_decode_label, layout)) if isinstance(layout, list) else decode_tree(layout, {})
    )
