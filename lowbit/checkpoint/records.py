"""A tensor as plain buffers and a JSON description. Checkpoints and safetensors files share this form."""

from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.tensor import QuantizedGradient, QuantizedTensor, access, serial


def check_savable(tensor: Tensor, name: str) -> None:
    """Raise unless the tensor's bytes, dtype and shape say all that there is to say about it."""
    shard = compat.local(tensor)
    faults = {
        "on the meta device": shard.is_meta,
        "sparse or nested": shard.layout != torch.strided or shard.is_nested,
        "one of PyTorch's own quantized tensors": shard.is_quantized,
        "a partial sum": any(each.is_partial() for each in compat.placements(tensor) or ()),
        f"a {type(shard).__name__}": not isinstance(shard, QuantizedTensor) and compat.has_own_dispatch(shard),
    }
    for fault, holds in faults.items():
        if holds:
            raise ValueError(f"Cannot save {name}, which is {fault}. Make it a plain, dense tensor first.")
    if not access.has_memory(shard):
        raise ValueError(f"Cannot save {name}, whose memory has been freed. Save it while it holds its values.")


def take_apart(tensor: Tensor) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """The buffers, on the CPU, and for a quantized tensor what else `put_together` needs."""
    tensor = tensor.detach()
    if not isinstance(tensor, QuantizedTensor) or isinstance(tensor, QuantizedGradient):
        return {"values": _to_contiguous_cpu(tensor)}, None
    buffers, description = serial.describe(tensor)
    return {name: _to_contiguous_cpu(buffer) for name, buffer in buffers.items()}, description


def put_together(buffers: dict[str, Tensor], description: dict[str, Any] | None) -> Tensor:
    return buffers["values"] if description is None else serial.from_description(description, buffers)


def _to_contiguous_cpu(tensor: Tensor) -> Tensor:
    """A CPU tensor whose memory holds its values in order, with no lazy negation or conjugation."""
    if tensor.is_cpu and compat.is_plain_memory(tensor):
        return tensor
    return compat.copy_across(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"), tensor)
