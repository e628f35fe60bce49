"""Copies, moves between devices, and new tensors modelled on a quantized one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.kernels.convert import FLOAT_DTYPES, convert
from lowbit.tensor.ops.fallback import plain, widened
from lowbit.tensor.quantized import QuantizedTensor

aten = torch.ops.aten

_APPEARANCES = (*FLOAT_DTYPES, torch.float64)


def to_copy(op: compat.Op, tensor: QuantizedTensor, **options: Any) -> Tensor:
    """Needed by `.to()`. A new dtype changes only the appearance, and a new device moves the bytes."""
    dtype, device = options.get("dtype") or tensor.dtype, options.get("device") or tensor.device
    if dtype not in _APPEARANCES or not _can_share_layout(tensor, options.get("memory_format")):
        return op(plain(tensor), **options)
    return _copy(tensor, dtype, lambda part: part.to(device, copy=True, memory_format=torch.contiguous_format))


def clone(op: compat.Op, tensor: QuantizedTensor, memory_format: torch.memory_format | None = None) -> Tensor:
    if memory_format in (None, torch.preserve_format) or tensor.is_contiguous(memory_format=memory_format):
        return to_copy(aten._to_copy.default, tensor)
    return op(plain(tensor), memory_format=memory_format)


def _can_share_layout(tensor: QuantizedTensor, memory_format: torch.memory_format | None) -> bool:
    """Other copies are plain tensors, because cutting new blocks would round the values again."""
    is_dense = tensor._extent == tensor.numel()
    return tensor.is_contiguous() or (is_dense and memory_format in (None, torch.preserve_format))


def _copy(tensor: QuantizedTensor, dtype: torch.dtype, copy: Callable[[Tensor], Tensor]) -> QuantizedTensor:
    payload, region = tensor._payload, tensor._region
    offset = int(tensor.storage_offset()) - payload.packed.layout.start_of(region) if tensor.numel() else 0
    return type(tensor)(payload.copy_of(region, copy), tensor.shape, dtype, tensor.stride(), offset)


def copy_into(op: compat.Op, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Needed by loading, in every pairing of plain and quantized tensors. One format copies exactly."""
    blocks = source._packed if isinstance(source, QuantizedTensor) and source.shape == target.shape else None
    if not isinstance(target, QuantizedTensor):
        if blocks and target.dtype in (source.dtype, torch.float32) and target.dtype in FLOAT_DTYPES:
            convert(target, blocks)
        else:
            target.copy_(widened(source))
        return target

    if isinstance(source, QuantizedTensor) and source._encoding == target._encoding:
        target._payload.continue_noise_of(source._payload)
        if blocks and target._packed:
            target._packed.copy_(blocks)
            return target
    if (
        blocks
        and target._packed
        and (target._encoding.codec.holds_negatives or not blocks.encoding.codec.holds_negatives)
    ):
        convert(target._packed, blocks)
    else:
        target._write(widened(source) if isinstance(source, QuantizedTensor) else source, stochastic=False)
    return target


def new_like(op: compat.Op, tensor: QuantizedTensor, *size: Any, **options: Any) -> Tensor:
    """Needed by `to_empty`, by sharding and by asynchronous checkpoints, which all `copy_` into the result."""
    dtype, device = options.get("dtype") or tensor.dtype, options.get("device") or tensor.device
    shape = size[0] if size else tensor.shape
    if dtype not in _APPEARANCES:
        return torch.zeros(shape, dtype=dtype, device=device)
    return tensor._zeros(tensor._encoding, shape, dtype, device, tensor._payload.noise_key)


HANDLERS: dict[compat.Op, Callable[..., Any]] = {
    aten._to_copy.default: to_copy,
    aten.clone.default: clone,
    aten.copy_.default: copy_into,
    aten.empty_like.default: new_like,
    aten.zeros_like.default: new_like,
    aten.new_empty.default: new_like,
    aten.new_zeros.default: new_like,
}
