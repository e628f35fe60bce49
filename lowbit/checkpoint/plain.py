"""State dicts that PyTorch loads without lowbit."""

import copy
from collections.abc import Mapping
from typing import Any

from lowbit.optim.storage import STORAGE_OPTIONS
from lowbit.tensor import QuantizedTensor


def dequantize_state_dict(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A model's or an optimizer's state dict, or a dict of them, with every quantized tensor made plain.

    Tensors that were plain already are shared with `state_dict`, not copied.
    """
    return _plain(state_dict)


def _plain(value: Any) -> Any:
    if isinstance(value, QuantizedTensor):
        return value.dequantize()
    if isinstance(value, Mapping):
        is_group = "params" in value and "format_version" in value
        result: Any = copy.copy(value) if isinstance(value, dict) else {}  # keeps a module's `_metadata`
        result.clear()
        result.update({key: _plain(item) for key, item in value.items() if not (is_group and key in STORAGE_OPTIONS)})
        return result
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value
