"""The tensors that `save_pretrained` writes for a model that was loaded with a `LowbitConfig`."""

from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.notices import warn_once
from lowbit.tensor import QuantizedWeight, access, serial
from lowbit.tensor.deferred import DeferredValues


def packed_state_dict(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    params = dict(model.named_parameters(remove_duplicate=False))
    packed: dict[int, Tensor] = {}  # ties are recognised by their shared memory

    def stored(name: str, value: Any) -> Any:
        weight = _whole_weight(model, name, value, params.get(name))
        if not isinstance(weight, QuantizedWeight):
            return value
        key = id(params.get(name, value))
        if key not in packed:
            packed[key] = serial.serialize(weight)
        return packed[key]

    return {name: stored(name, value) for name, value in state.items()}


def _whole_weight(model: Any, name: str, value: Any, param: Any) -> Any:
    from transformers.integrations.accelerate import load_offloaded_parameter

    if compat.is_dtensor(value):
        raise TypeError(f"{name!r} is sharded. Use lowbit.save_checkpoint, or pass a gathered state_dict.")
    value = value.weight if isinstance(value, DeferredValues) else value
    if isinstance(value, QuantizedWeight):
        return load_offloaded_parameter(model, name) if value.is_meta else value
    if compat.is_dtensor(param) and isinstance(shard := compat.local(param), QuantizedWeight):
        return _from_gathered(shard, value)
    return value


def _from_gathered(shard: QuantizedWeight, values: Tensor) -> Tensor:
    """Gathering decodes a weight to its apparent dtype. Other FP32 values, such as masters, are written as they are."""
    weight = access.in_format_of(shard, values)
    if values.dtype == torch.float32:
        return weight if access.most_exact(weight).allclose(values, rtol=1e-6, atol=0) else values
    warn_once(
        f"lowbit gets a sharded model's weights in {values.dtype} here, so saving rounds them once more. "
        "lowbit.save_checkpoint and export_pretrained gather them exactly."
    )
    return weight
