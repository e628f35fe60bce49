"""Nested Python values as JSON, so that reading them can run no code. Tensors are stored elsewhere, by name."""

import json
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

MAX_DEPTH = 200  # of containers in containers. Python's JSON parser gives up at a little over 300 dicts

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "counter": Counter, "ordered": OrderedDict}

NameTensor = Callable[[Tensor, str], str]


def encode(value: Any, path: str, name_tensor: NameTensor, depth: int = 0) -> Any:
    """Anything but None, a number or a string becomes `{kind: contents}`. What would not load back equal raises."""
    if depth > MAX_DEPTH:
        raise ValueError(f"Cannot save {path[:60]}...: it contains itself, or is over {MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, np.str_) or (isinstance(value, np.generic) and _is_real(value.dtype)):
        value = value.item()
    if value is None or type(value) in (bool, float) or (type(value) in (int, str) and _survives_json(value)):
        return value
    if isinstance(value, Tensor):
        return {"tensor": name_tensor(value, path)}
    if type(value) in (np.ndarray, np.memmap) and _is_real(value.dtype):
        # Nested lists do not show the sizes that follow a zero.
        return {"array": [value.dtype.name, value.tolist(), *([] if value.size else [list(value.shape)])]}
    if isinstance(value, Mapping):
        items = []
        for key, item in value.items():
            encoded_key = encode(key, f"a key of {path}", _refuse_tensor, depth + 1)
            if isinstance(encoded_key, dict) and "tuple" not in encoded_key and "size" not in encoded_key:
                _refuse(key, f"a key of {path}")
            items.append([encoded_key, encode(item, f"{path}/{key}", name_tensor, depth + 1)])
        return {next((kind for kind, cls in _MAPPINGS.items() if type(value) is cls), "dict"): items}
    for kind, cls in _SEQUENCES.items():
        if type(value) is cls:
            name_item = _refuse_tensor if cls is set else name_tensor
            return {kind: [encode(item, f"{path}/{index}", name_item, depth + 1) for index, item in enumerate(value)]}
    return _refuse(value, path)


def decode(node: Any, tensor_named: Callable[[str], Any], depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested over {MAX_DEPTH} deep")
    if isinstance(node, list):
        raise ValueError("a container does not say its kind")
    if not isinstance(node, dict):
        return node
    ((kind, contents),) = node.items()
    if kind == "tensor":
        return tensor_named(contents)
    if kind == "array":
        dtype, values, *shape = contents
        if not isinstance(dtype, str) or not _is_real(np.dtype(dtype)):
            raise ValueError(f"an array has the dtype {dtype!r}")
        return np.array(values, dtype).reshape(*shape) if shape else np.array(values, dtype)
    if kind in _MAPPINGS:
        mapping = _MAPPINGS[kind]()
        for key, item in contents:
            mapping[decode(key, tensor_named, depth + 1)] = decode(item, tensor_named, depth + 1)
        return mapping
    return _SEQUENCES[kind]([decode(item, tensor_named, depth + 1) for item in contents])


def _is_real(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def _survives_json(value: int | str) -> bool:
    """Python refuses to print integers of over 4,300 digits, and JSON joins two lone surrogates into one character."""
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except ValueError:
        return False


def _refuse_tensor(tensor: Tensor, path: str) -> NoReturn:
    raise TypeError(f"Cannot save {path}: a tensor in a key or a set is told apart by identity. Use names or lists.")


def _refuse(value: Any, path: str) -> NoReturn:
    kind = f"{type(value).__name__} of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
    raise TypeError(
        f"Cannot save {path}, which is a {kind} that would not load back equal. A checkpoint holds tensors, plain "
        "real arrays, numbers, strings, None, lists, tuples, sets and dicts. For an object, pass its state_dict()."
    )
