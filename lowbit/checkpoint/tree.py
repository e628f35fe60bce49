"""Nested Python values as JSON, so that reading them can run no code. Tensors are stored elsewhere, by name."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "counter": Counter, "ordered": OrderedDict}


def encode(value: Any, path: str, name_tensor: Callable[[Tensor, str], str]) -> Any:
    """Anything but None, a number or a string becomes `{kind: contents}`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        return {"tensor": name_tensor(value, path)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": [value.dtype.name, value.tolist()]}
    if isinstance(value, Mapping):
        kind = next((kind for kind, cls in _MAPPINGS.items() if type(value) is cls), "dict")
        return {
            kind: [[encode(each, f"{path}/{key}", name_tensor) for each in (key, item)] for key, item in value.items()]
        }
    for kind, cls in _SEQUENCES.items():
        if type(value) is cls:
            return {kind: [encode(item, f"{path}/{index}", name_tensor) for index, item in enumerate(value)]}
    raise TypeError(
        f"Cannot save {path}, which is a {type(value).__name__}. A checkpoint holds tensors, arrays, numbers, "
        "strings, None, lists, tuples, sets and dicts. For an object, pass its state_dict()."
    )


def decode(node: Any, tensor_named: Callable[[str], Any]) -> Any:
    if not isinstance(node, dict):
        return node
    ((kind, contents),) = node.items()
    if kind == "tensor":
        return tensor_named(contents)
    if kind == "array":
        return np.array(contents[1], dtype=contents[0])
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({decode(key, tensor_named): decode(item, tensor_named) for key, item in contents})
    return _SEQUENCES[kind](decode(item, tensor_named) for item in contents)
