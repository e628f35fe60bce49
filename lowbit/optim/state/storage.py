"""Makes and copies single tensors of optimizer state. An encoding of `None` stands for plain FP32."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.codec import Encoding
from lowbit.tensor import QuantizedState, QuantizedTensor, access


def full(encoding: Encoding | None, shape: Sequence[int], device: torch.device, value: float = 0.0) -> Tensor:
    if encoding is None:
        return torch.full(shape, value, dtype=torch.float32, device=device)
    state = access.zeros(QuantizedState, encoding, shape, device)
    if value:
        access.load(state, torch.tensor(value, dtype=torch.float32, device=device))
    return state


def is_dense_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.layout == torch.strided


def is_held_as(shard: Tensor | None, encoding: Encoding | None, device: torch.device) -> bool:
    if isinstance(shard, QuantizedTensor):
        blocks = access.blocks_of(shard)
        return blocks is not None and blocks.encoding == encoding and blocks.device == device
    return shard is not None and encoding is None and shard.dtype == torch.float32 and shard.device == device


def copy_as(value: Tensor, encoding: Encoding | None, device: torch.device) -> Tensor:
    shard = compat.local(value).detach()
    if is_held_as(shard, encoding, shard.device) or (encoding is None and not isinstance(shard, QuantizedTensor)):
        shard = shard.to(device, torch.float32, copy=True, memory_format=torch.contiguous_format)
    else:
        shard = full(encoding, shard.shape, device).copy_(shard)
    return compat.shard_like(value, shard)


def copy_of(value: Any, device: torch.device) -> Any:
    """A copy whose tensors keep their dtypes."""
    if isinstance(value, Tensor):
        return compat.shard_like(value, compat.local(value).detach().to(device, copy=True))
    if type(value) in (list, tuple):
        return type(value)(copy_of(item, device) for item in value)
    return copy.deepcopy(value)
