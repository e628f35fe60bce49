"""State dicts that PyTorch loads without lowbit."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.checkpoint.run import Optimizers, Run
from lowbit.kernels.convert import FLOAT_DTYPES
from lowbit.optim.masters import exact_shard
from lowbit.optim.member import shard_like
from lowbit.optim.piece import OWN_KEYS
from lowbit.optim.storage import OPTION_NAMES
from lowbit.tensor import QuantizedTensor


def dequantize_state_dict(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A model's or an optimizer's state dict, or a dict of them, with every quantized tensor made plain.

    Tensors that were plain already are shared with `state_dict`, not copied.
    """
    return _plain(state_dict)


def _plain(value: Any, left_out: Collection[str] = ()) -> Any:
    if isinstance(shard := compat.local(value), QuantizedTensor):
        return shard_like(value, shard.dequantize())
    if isinstance(value, Mapping):
        result: Any = copy.copy(value) if isinstance(value, dict) else {}  # keeps a module's `_metadata`
        result.update({key: _plain(item) for key, item in value.items() if key not in left_out})
        for key in left_out:
            result.pop(key, None)
        if isinstance(value.get("state"), Mapping) and any(
            "format_version" in g for g in value.get("param_groups", ())
        ):
            result["state"] = {key: rest for key, state in result["state"].items() if (rest := _plain(state, OWN_KEYS))}
            result["param_groups"] = [_plain(group, OPTION_NAMES) for group in result["param_groups"]]
        return result
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def full_precision_state_dict(model: nn.Module, optimizer: Optimizers = None) -> dict[str, Any]:
    """A copy of the model's state dict on the CPU, in plain FP32, from the master weights where there are any.

    Tied weights share one tensor. For a sharded model, call it on every rank: each gets the whole result.
    """
    run = Run(model, optimizer)
    unique = {id(value): value for value in run.entries.values() if isinstance(value, Tensor)}
    copies = {key: _full_precision(tensor, run.state_of(tensor)) for key, tensor in unique.items()}
    return {name: copies.get(id(value), value) for name, value in run.entries.items()}


@torch.no_grad()
def _full_precision(tensor: Any, state: dict[str, Any]) -> Tensor:
    if tensor.dtype in FLOAT_DTYPES and tensor.layout == torch.strided:
        tensor = shard_like(tensor, exact_shard(tensor, state))
        return (tensor.full_tensor() if compat.is_dtensor(tensor) else tensor).cpu()
    return (tensor.full_tensor() if compat.is_dtensor(tensor) else tensor).detach().to("cpu", copy=True)
