"""Weights that a layer has as (inputs, outputs), and that a file quantizes along the inputs.

Such a weight has its layer's shape, and its payload stores each matrix transposed: see `Encoding.transposed`.
"""

from dataclasses import replace
from typing import Any

from lowbit import compat
from lowbit.tensor.payload import Payload
from lowbit.tensor.quantized import QuantizedTensor


def transposition_of(tensor: Any) -> tuple[int, int] | None:
    """The shape of its matrices, if it stores them transposed."""
    shard = compat.local(tensor)
    return shard._encoding.transposed if isinstance(shard, QuantizedTensor) else None


def swapped(tensor: Any) -> Any:
    """`tensor.mT.contiguous()`. A quantized tensor keeps its codes, and shares them with the result."""
    shard, shape = compat.local(tensor).detach(), (*tensor.shape[:-2], tensor.shape[-1], tensor.shape[-2])
    if not isinstance(shard, QuantizedTensor) or not shard.is_contiguous() or shard.storage_offset():
        return compat.shard_like(tensor, shard.mT.contiguous(), shape)
    (*stack, rows, columns), old = shard.shape, shard._payload
    payload = _relabelled(old, None if shard._encoding.transposed else (columns, rows))
    if old.master is not None:
        payload.set_master(old.exact_in(old.whole).view(-1, rows, columns).mT.flatten())
    return compat.shard_like(tensor, type(shard)(payload, (*stack, columns, rows), shard.dtype), shape)


def in_stored_order(tensor: Any) -> Any:
    """The same served values as a strided view of the stored matrices, which decodes without transposing."""
    if not transposition_of(tensor) or compat.is_traced(tensor.codes):
        return tensor
    (rows, columns), payload = tensor._encoding.transposed, tensor._payload
    size, offset = rows * columns, int(tensor.storage_offset())
    inner = sorted((stride, length) for stride, length in zip(tensor.stride(), tensor.shape) if stride % size)
    if offset % size or inner != [(1, columns), (columns, rows)]:
        return tensor
    if payload.scales_need_sync:
        payload.share_scales()
    strides = [{1: rows, columns: 1}.get(stride, stride) for stride in tensor.stride()]
    return type(tensor)(Payload(payload.packed.relabelled(None)), tensor.shape, tensor.dtype, strides, offset)


def _relabelled(old: Payload, transposed: tuple[int, int] | None) -> Payload:
    exact = old.with_residual and old.with_residual.relabelled(transposed)
    return replace(old, packed=old.packed.relabelled(transposed), with_residual=exact, plain_strides=None)
