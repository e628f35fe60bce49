"""Copies in either direction, moves between devices, and new tensors modelled on a quantized one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.kernels.library.conversions import FLOAT_DTYPES, convert
from lowbit.tensor import writes
from lowbit.tensor.ops.layers import rearrange
from lowbit.tensor.ops.views import detach
from lowbit.tensor.payload import Payload
from lowbit.tensor.quantized import QuantizedTensor, plain, widened
from lowbit.tensor.weight import QuantizedWeight

aten = torch.ops.aten

_APPEARANCES = (*FLOAT_DTYPES, torch.float64)


def to_copy(op: compat.Op, tensor: QuantizedTensor, **options: Any) -> Tensor:
    """Needed by `.to()`. A new dtype changes only the appearance, and a new device moves the bytes."""
    dtype, device = options.get("dtype") or tensor.dtype, options.get("device") or tensor.device
    if dtype not in _APPEARANCES:
        return op(plain(tensor), **options)
    if not _can_share_layout(tensor, options.get("memory_format")):
        dense = rearrange(aten.clone.default, tensor, memory_format=options.get("memory_format"))
        return op(dense, **options | {"memory_format": torch.preserve_format})
    non_blocking = bool(options.get("non_blocking"))

    def move(part: Tensor) -> Tensor:
        return part.to(device, non_blocking=non_blocking, copy=True, memory_format=torch.contiguous_format)

    tensor._note_use()
    payload, region = tensor._payload, tensor._window.region
    if payload.is_padded and non_blocking:  # FSDP2 uploads an offloaded shard, and all ranks must send one size
        twin = payload.exact_copy(payload.whole, move)
        return type(tensor)(twin, tensor.shape, dtype, tensor.stride(), int(tensor.storage_offset()))
    # Autograd keeps autocast's copy of each weight until backward, and only the layer's operator reads it.
    is_for_layer = tensor.requires_grad and dtype.itemsize == 2 and device == tensor.device and compat.is_in_autocast()
    return _over((payload.served_copy if is_for_layer else payload.exact_copy)(region, move), tensor, dtype)


def clone(op: compat.Op, tensor: QuantizedTensor, memory_format: torch.memory_format | None = None) -> Tensor:
    if memory_format in (None, torch.preserve_format) or tensor.is_contiguous(memory_format=memory_format):
        return to_copy(aten._to_copy.default, detach(aten.detach.default, tensor))
    return rearrange(op, tensor, memory_format=memory_format)


def _can_share_layout(tensor: QuantizedTensor, memory_format: torch.memory_format | None) -> bool:
    """Other copies hold FP32, because cutting new blocks would round the values again."""
    return tensor.is_contiguous() or (tensor._window.is_dense and memory_format in (None, torch.preserve_format))


def _over(payload: Payload, tensor: QuantizedTensor, dtype: torch.dtype) -> QuantizedTensor:
    """The tensor's view of a payload that is a copy of its region."""
    return type(tensor)(payload, tensor.shape, dtype, tensor.stride(), tensor._window.offset)


def new_like(op: compat.Op, tensor: QuantizedTensor, *size: Any, **options: Any) -> Tensor:
    """Needed by `to_empty`, by sharding and by asynchronous checkpoints, which all fill the result later."""
    dtype, device = options.get("dtype") or tensor.dtype, options.get("device") or tensor.device
    shape = size[0] if size else tensor.shape
    if dtype not in _APPEARANCES or (isinstance(tensor, QuantizedWeight) and not _replaces_weight(op, options)):
        return torch.zeros(shape, dtype=dtype, device=device)
    new = zeros_in_format_of(tensor, shape, dtype, device)
    new._payload.is_padded = op is aten.new_zeros.default and isinstance(tensor, QuantizedWeight)
    return new


def zeros_in_format_of(tensor: QuantizedTensor, shape: Any, dtype: torch.dtype, device: Any) -> QuantizedTensor:
    new, master = tensor._zeros_like_self(shape, dtype, device), tensor._payload.master
    if master is not None:
        new._payload.start_master(master.dtype, master.device)
    return new


def _replaces_weight(op: compat.Op, options: dict[str, Any]) -> bool:
    """Otherwise it is meant for gradients, state or activations, which must not inherit a weight's format."""
    if op is aten.empty_like.default:
        return options.get("device") is not None
    return compat.is_within(compat.Need.SAME_FORMAT)


def pin(op: compat.Op, tensor: QuantizedTensor, *args: Any) -> Any:
    """Needed by CPU offloading and by checkpoint writers."""
    if op is aten.is_pinned.default:
        return op(tensor.codes, *args)
    return with_buffers(tensor, lambda part: op(part, *args))


def with_buffers(tensor: QuantizedTensor, copy: Callable[[Tensor], Tensor]) -> QuantizedTensor:
    return _over(tensor._payload.exact_copy(tensor._window.region, copy), tensor, tensor.dtype)


def record_stream(op: compat.Op, tensor: QuantizedTensor, stream: Any) -> None:
    """Needed by prefetching on a second stream, whose work must end before the allocator reuses the bytes."""
    for buffer in tensor._payload.exact.buffers:
        op(buffer, stream)


def copy_into(op: compat.Op, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """`copy_`, in every pairing of plain and quantized tensors. It assigns the source's exact values."""
    if not isinstance(target, QuantizedTensor):
        assert isinstance(source, QuantizedTensor)
        _copy_out(target, source)
    elif isinstance(source, QuantizedTensor):
        with compat.allowing_views(target.device if source.is_cpu else source.device):
            _copy_quantized(target, source, non_blocking)
    else:
        _copy_in(target, source)
    return target


def _copy_out(target: Tensor, source: QuantizedTensor) -> None:
    payload, is_direct = source._payload, target.dtype in (source.dtype, torch.float32) and target.dtype in FLOAT_DTYPES
    is_direct &= payload.master is None and not source._encoding.transposed
    if is_direct and source._packed and source.shape == target.shape:
        convert(target, payload.exact.region(source._window.region))
    else:
        target.copy_(widened(source))


def _copy_quantized(target: QuantizedTensor, source: QuantizedTensor, non_blocking: bool) -> None:
    own, other = target._payload, source._payload
    is_aligned = bool(source._packed and target._packed) and source.shape == target.shape
    if source._encoding == target._encoding:
        own.continue_noise_of(other)
        if is_aligned:
            own.copy_from(target._window.region, other, source._window.region, non_blocking)
            return
        # The edge of a shard or a slice cuts through blocks. The new ones hold as many bits as the source's.
        if other.master is not None and own.master is None:
            own.start_master(torch.float32, other.master.device)
        elif other.with_residual:
            own.start_residual()
        target._write(source._exact(), stochastic=False)
        return
    can_stream = is_aligned and source._encoding.transposed == target._encoding.transposed
    needs_check = source._encoding.codec.holds_negatives and not target._encoding.codec.holds_negatives
    if can_stream and not (needs_check or other.has_exact_value or isinstance(target, QuantizedWeight)):
        convert(own.packed.region(target._window.region), other.packed.region(source._window.region))
    else:
        _copy_in(target, source._exact())


def _copy_in(target: QuantizedTensor, source: Tensor) -> None:
    if not isinstance(target, QuantizedWeight) or source.is_meta or target.is_meta:
        target._write(source, stochastic=False)
        return
    target._note_use()
    source = source.detach() if source.dtype in FLOAT_DTYPES else source.detach().float()
    # An element that already reads as its new value is left alone, so a mask in 16 bits loses nothing.
    exact = target._exact(source.device).float()
    is_same = exact.to(source.dtype) == source
    if not is_same.all():
        values = target._in_region(torch.where(is_same, exact, source.float()))
        writes.before_update(target._payload)
        writes.update(target._payload, target._window.region, values, stochastic=True, is_copy=True)


HANDLERS: dict[compat.Op, Callable[..., Any]] = {
    aten.copy_.default: copy_into,
    aten._to_copy.default: to_copy,
    aten.clone.default: clone,
    aten.empty_like.default: new_like,
    aten.zeros_like.default: new_like,
    aten.new_empty.default: new_like,
    aten.new_zeros.default: new_like,
    aten.is_pinned.default: pin,
    aten._pin_memory.default: pin,
    aten.record_stream.default: record_stream,
}
