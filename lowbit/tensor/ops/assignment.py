"""`copy_`, in every pairing of plain and quantized tensors. It assigns the source's exact values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.kernels.convert import FLOAT_DTYPES, convert
from lowbit.tensor import writes
from lowbit.tensor.quantized import QuantizedTensor, widened
from lowbit.tensor.weight import QuantizedWeight


def copy_into(op: compat.Op, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, QuantizedTensor):
        assert isinstance(source, QuantizedTensor)
        _copy_out(target, source)
    elif isinstance(source, QuantizedTensor):
        with compat.allowing_views(source.device):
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


HANDLERS: dict[compat.Op, Callable[..., Any]] = {torch.ops.aten.copy_.default: copy_into}
