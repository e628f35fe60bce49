"""State dicts that PyTorch loads without lowbit."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.checkpoint.run_parts import Optimizers, Run
from lowbit.kernels.library.conversions import FLOAT_DTYPES
from lowbit.optim.options import OWN_OPTIONS
from lowbit.optim.state.masters import exact_shard
from lowbit.optim.state.spec import OWN_KEYS
from lowbit.tensor import QuantizedTensor


def dequantize_state_dict(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return a state dict that PyTorch loads without lowbit. Master weights and lowbit's options are left out.

    Args:
        state_dict: A model's or an optimizer's, or a dict of them. Its plain tensors are shared, not copied.

    Example:
        >>> saved = lowbit.optim.AdamW8bit(model.parameters()).state_dict()
        >>> torch.optim.AdamW(model.parameters()).load_state_dict(lowbit.dequantize_state_dict(saved))
    """
    return _plain(state_dict)


def _plain(value: Any, left_out: Collection[str] = ()) -> Any:
    if isinstance(shard := compat.local(value), QuantizedTensor):
        return compat.shard_like(value, shard.dequantize())
    if isinstance(value, Mapping):
        result: Any = copy.copy(value) if isinstance(value, dict) else {}  # keeps a module's `_metadata`
        result.update({key: _plain(item) for key, item in value.items() if key not in left_out})
        for key in left_out:
            result.pop(key, None)
        if isinstance(value.get("state"), Mapping) and any(
            "format_version" in g for g in value.get("param_groups", ())
        ):
            result["state"] = {key: rest for key, state in result["state"].items() if (rest := _plain(state, OWN_KEYS))}
            result["param_groups"] = [_plain(group, OWN_OPTIONS) for group in result["param_groups"]]
        return result
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def full_precision_state_dict(model: nn.Module, optimizer: Optimizers = None) -> dict[str, Any]:
    """Return a copy of the model's state dict on the CPU, with exact values in FP32. Tied weights share one tensor.

    Args:
        model: The module. If it is sharded, call this on every rank: each gets the whole result.
        optimizer: One optimizer or a list, whose master weights are used where there are any.

    Example:
        >>> lowbit.full_precision_state_dict(lowbit.quantize_(model, "int8"))["0.weight"].dtype
        torch.float32
    """
    run = Run(model, optimizer)
    unique = {id(value): value for value in run.entries.values() if isinstance(value, Tensor)}
    copies = {key: full_precision(tensor, run.state_of(tensor)) for key, tensor in unique.items()}
    return {name: copies.get(id(value), value) for name, value in run.entries.items()}


@torch.no_grad()
def full_precision(tensor: Any, state: dict[str, Any]) -> Tensor:
    """A whole copy of the exact values on the CPU, from the master in the optimizer's `state` if there is one."""
    if tensor.dtype in FLOAT_DTYPES and tensor.layout == torch.strided:
        return compat.gathered(compat.shard_like(tensor, exact_shard(tensor, state))).cpu()
    return compat.gathered(tensor).detach().to("cpu", copy=True)
