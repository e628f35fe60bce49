"""Copies, moves between devices, and new tensors modelled on a quantized one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.kernels.convert import FLOAT_DTYPES, convert
from lowbit.kernels.packed import Packed
from lowbit.tensor.ops.fallback import widened
from lowbit.tensor.ops.views import detach
from lowbit.tensor.payload import Payload
from lowbit.tensor.quantized import QuantizedTensor, plain
from lowbit.tensor.weight import QuantizedWeight

aten = torch.ops.aten

_APPEARANCES = (*FLOAT_DTYPES, torch.float64)


def to_copy(op: compat.Op, tensor: QuantizedTensor, **options: Any) -> Tensor:
    """Needed by `.to()`. A new dtype changes only the appearance, and a new device moves the bytes."""
    dtype, device = options.get("dtype") or tensor.dtype, options.get("device") or tensor.device
    if dtype not in _APPEARANCES or not _can_share_layout(tensor, options.get("memory_format")):
        return op(plain(tensor), **options)
    non_blocking = bool(options.get("non_blocking"))

    def move(part: Tensor) -> Tensor:
        return part.to(device, non_blocking=non_blocking, copy=True, memory_format=torch.contiguous_format)

    if tensor.numel() < tensor._payload.packed.layout.numel and compat.is_within(compat.Need.PADDING):
        payload = Payload(tensor._payload.packed.map(move))
        return type(tensor)(payload, tensor.shape, dtype, tensor.stride(), int(tensor.storage_offset()))
    result = _copy(tensor, dtype, move)
    if not isinstance(tensor, torch.nn.Parameter):  # `Module.to` replaces a parameter, and keeps no second copy
        result._payload.note_copy_of(tensor._payload)
    return result


def clone(op: compat.Op, tensor: QuantizedTensor, memory_format: torch.memory_format | None = None) -> Tensor:
    if memory_format in (None, torch.preserve_format) or tensor.is_contiguous(memory_format=memory_format):
        return to_copy(aten._to_copy.default, detach(aten.detach.default, tensor))
    return op(plain(tensor), memory_format=memory_format)


def _can_share_layout(tensor: QuantizedTensor, memory_format: torch.memory_format | None) -> bool:
    """Other copies are plain tensors, because cutting new blocks would round the values again."""
    return tensor.is_contiguous() or (tensor._window.is_dense and memory_format in (None, torch.preserve_format))


def _copy(tensor: QuantizedTensor, dtype: torch.dtype, copy: Callable[[Tensor], Tensor]) -> QuantizedTensor:
    payload = tensor._payload.copy_of(tensor._window.region, copy)
    return type(tensor)(payload, tensor.shape, dtype, tensor.stride(), tensor._window.offset)


def copy_into(op: compat.Op, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Needed by loading, in every pairing of plain and quantized tensors. One format copies exactly."""
    blocks = source._packed if isinstance(source, QuantizedTensor) and source.shape == target.shape else None
    if not isinstance(target, QuantizedTensor):
        if blocks and target.dtype in (source.dtype, torch.float32) and target.dtype in FLOAT_DTYPES:
            convert(target, blocks)
        else:
            target.copy_(widened(source))
        return target

    if isinstance(source, QuantizedTensor):
        _copy_quantized(target, source, blocks, non_blocking)
    else:
        is_update = isinstance(target, QuantizedWeight) and _is_update(target, source)
        if is_update:
            target._before_update()
            target._warn_if_average()
        target._write(source, stochastic=is_update)
    return target


def _copy_quantized(
    target: QuantizedTensor, source: QuantizedTensor, blocks: Packed | None, non_blocking: bool
) -> None:
    if source._payload.is_trainable and not target.requires_grad and not target._payload.is_trainable:
        target._payload.is_shadow = True
    if source._encoding == target._encoding:
        target._payload.continue_noise_of(source._payload)
    if source._payload.initial is None and target.numel() == target._payload.packed.layout.numel:
        target._payload.initial = None  # rounded weights replace the initial ones
    needs_check = source._encoding.codec.holds_negatives and not target._encoding.codec.holds_negatives
    if not (blocks and target._packed) or needs_check or target._payload.initial is not None:
        target._write(source._most_exact(), stochastic=False)
    elif source._encoding == target._encoding:
        target._packed.copy_(blocks, non_blocking)
    else:
        convert(target._packed, blocks)


def _is_update(target: QuantizedWeight, source: Tensor) -> bool:
    """Optimizers copy updated weights, which need unbiased rounding. Values that are levels already need none."""
    if source.is_meta or source.dtype not in FLOAT_DTYPES or compat.is_within(compat.Need.NEAREST):
        return False
    return not torch.equal(QuantizedWeight._from_values(source.detach(), target._encoding, key=0).dequantize(), source)


def new_like(op: compat.Op, tensor: QuantizedTensor, *size: Any, **options: Any) -> Tensor:
    """Needed by `to_empty`, by sharding and by asynchronous checkpoints, which all fill the result later."""
    dtype, device = options.get("dtype") or tensor.dtype, options.get("device") or tensor.device
    shape = size[0] if size else tensor.shape
    if dtype not in _APPEARANCES or (isinstance(tensor, QuantizedWeight) and not _replaces_weight(op, options)):
        return torch.zeros(shape, dtype=dtype, device=device)
    new = tensor._zeros(tensor._encoding, shape, dtype, device, tensor._payload.noise_key)
    if tensor._payload.initial is not None:
        new._payload.keep_initial_values(tensor._payload.initial.dtype)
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
    return _copy(tensor, tensor.dtype, lambda part: op(part, *args))


def record_stream(op: compat.Op, tensor: QuantizedTensor, stream: Any) -> None:
    """Needed by prefetching on a second stream, whose work must end before the allocator reuses the bytes."""
    for buffer in tensor._payload.packed.buffers:
        op(buffer, stream)


HANDLERS: dict[compat.Op, Callable[..., Any]] = {
    aten._to_copy.default: to_copy,
    aten.clone.default: clone,
    aten.copy_.default: copy_into,
    aten.empty_like.default: new_like,
    aten.zeros_like.default: new_like,
    aten.new_empty.default: new_like,
    aten.new_zeros.default: new_like,
    aten.is_pinned.default: pin,
    aten._pin_memory.default: pin,
    aten.record_stream.default: record_stream,
}
