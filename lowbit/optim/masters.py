"""Master weights: the exact values that an optimizer updates, and that the model's weights are rounded from.

A master counts only while it still rounds to its weight. So whoever changes a weight wins, by whatever
route, and neither a version counter nor the order of loading matters.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.absmax import AbsmaxCodec
from lowbit.formats.expr import Expr, as_int, block_any, block_sum, equal, fma, shortcut, where
from lowbit.formats.layout import Layout
from lowbit.formats.noise import NEAREST
from lowbit.formats.split import join, split
from lowbit.kernels.dispatch import run
from lowbit.kernels.job import Job, Noise, Operand
from lowbit.kernels.program import PackedSlot, PlainSlot, Slot, Trace
from lowbit.optim.member import Member, shard_like, weight_operand
from lowbit.tensor import QuantizedTensor

KEY = "master_weight"

_LOW_BITS = {32: torch.int16, 24: torch.int8}


def master_dtype(member: Member) -> torch.dtype | None:
    """How the master is stored: as FP32, as the bits that a BF16 weight lacks, or not at all."""
    bits, weight = member.group["master_weight_bits"], compat.local(member.param)
    is_plain = bits is not None and not isinstance(weight, QuantizedTensor)
    if bits is None or (is_plain and weight.dtype == torch.float32):
        return None
    if is_plain and weight.dtype == torch.bfloat16:
        return _LOW_BITS[bits]
    if bits != 32:
        raise ValueError(f"master_weight_bits={bits} is for plain BF16 weights, and {member} is not one. Use 32.")
    return torch.float32


def for_state(param: Tensor, shard: Tensor) -> Tensor:
    """Low bits are stored as int8 with one more dimension, because NCCL and gloo cannot send int16."""
    if shard.dtype == torch.float32:
        return shard_like(param, shard)
    return shard_like(param, shard.unsqueeze(-1).view(torch.int8), (*param.shape, shard.itemsize))


def shard_of(master: Tensor | None) -> Any:
    """This rank's part of what `for_state` made, as kernels take it."""
    shard = compat.local(master)
    if shard is None or shard.dtype == torch.float32:
        return shard
    return shard.contiguous().view(torch.int16 if shard.shape[-1] == 2 else torch.int8).squeeze(-1)


def check_master(master: Any, param: Tensor) -> None:
    forms = [(torch.float32, param.shape), *((torch.int8, (*param.shape, size)) for size in (1, 2))]
    if not isinstance(master, Tensor) or (master.dtype, master.shape) not in forms:
        raise ValueError(f"{KEY!r} is {getattr(master, 'dtype', type(master))} {tuple(getattr(master, 'shape', ()))}")


def read_weight(weight: Slot, master: Slot | None) -> Expr:
    if master is None:
        return weight.value
    assert isinstance(master, PlainSlot)
    if not master.is_exact:
        return join(weight.value, master.value, 8 * master.dtype.itemsize)
    is_current = equal(weight.rounded(master.value), weight.value)
    if isinstance(weight, PlainSlot):
        return where(is_current, master.value, weight.value)
    is_untouched = ~block_any(~is_current, weight.block_size)
    return shortcut(is_untouched, master.value, where(is_untouched, master.value, _after_change(weight, master.value)))


def _after_change(weight: PackedSlot, master: Expr) -> Expr:
    """A block that was only clamped or masked keeps its other masters, or small updates would never add up.

    In a block that was replaced, a few would fit by chance. A vote among the non-zero weights tells which it is.
    """
    assert isinstance(weight.codec, AbsmaxCodec)
    is_zero = equal(weight.value, 0.0)
    # A new scale moves the levels a little. A master that just misses its level's edge is drawn inside it.
    nearer = fma(master - weight.value, 0.875, weight.value)
    fits, nearly_fits = (
        weight.codec.rounds_to_inner_level(each, weight.value, *weight.scales) for each in (master, nearer)
    )
    is_kept = block_sum(where(is_zero, 0, where(fits, 1, -1)), weight.block_size) > 0
    return where(is_kept & fits, master, where(is_kept & nearly_fits, nearer, weight.value))


def write_weight(trace: Trace, value: Expr, weight: Slot, master: Slot | None, stochastic: bool) -> None:
    if master is None:
        weight.update(value, trace.stochastic() if stochastic or isinstance(weight, PackedSlot) else NEAREST)
        return
    assert isinstance(master, PlainSlot)
    if master.is_exact:
        high = low = value
    else:
        high, low = split(value, 8 * master.dtype.itemsize, trace.stochastic() if stochastic else NEAREST)
    weight.store(high)
    master.store(low)


def _read(trace: Trace, exact: Slot, weight: Slot, master: Slot | None = None) -> None:
    exact.store(read_weight(weight, master))


def _write(trace: Trace, weight: Slot, exact: Slot, master: Slot | None = None, *, stochastic: bool) -> None:
    write_weight(trace, exact.value, weight, master, stochastic)


_WRITERS = {stochastic: functools.partial(_write, stochastic=stochastic) for stochastic in (False, True)}


def exact_values(layout: Layout, weight: Operand, master: Tensor | None) -> Tensor:
    """A flat FP32 copy of the master, or of the weight where there is none."""
    exact = torch.empty(layout.numel, dtype=torch.float32, device=weight.device)
    run(_read, [Job(layout, [exact, weight, *([] if master is None else [master])])])
    return exact


def set_exact_values(
    layout: Layout, weight: Operand, master: Tensor | None, exact: Tensor, noise: Noise | None
) -> None:
    operands = [weight, exact, *([] if master is None else [master])]
    run(_WRITERS[noise is not None], [Job(layout, operands, noise=noise or Noise())])


def exact_shard(param: Tensor, state: dict[str, Any]) -> Tensor:
    """This rank's part of a parameter in FP32, as exactly as it is known."""
    weight, master = compat.local(param), shard_of(state.get(KEY))
    if master is not None and master.dtype != torch.float32 and not _has_low_bits(weight):
        master = None  # the weight has changed its dtype since
    if master is None and isinstance(weight, QuantizedTensor) and weight._payload.initial is not None:
        master = weight._most_exact().float()
    return exact_values(Layout.of(weight.shape), weight_operand(param), master).view(weight.shape)


def is_known_exactly(param: Tensor, state: dict[str, Any]) -> bool:
    """Whether `exact_shard` knows more than the weight holds."""
    weight = compat.local(param)
    return KEY in state or (isinstance(weight, QuantizedTensor) and weight._payload.initial is not None)


def start_from(member: Member, state: dict[str, Any], values: Tensor) -> None:
    """Make `values` this rank's master, and derive the weight from it."""
    weight = compat.local(member.param)
    master = torch.empty(weight.shape, dtype=master_dtype(member), device=weight.device)
    exact = values.dequantize(torch.float32) if isinstance(values, QuantizedTensor) else values.float()
    set_exact_values(Layout.of(weight.shape), weight_operand(member.param), master, exact, noise=None)
    state[KEY] = for_state(member.param, master)
    if isinstance(weight, QuantizedTensor):
        weight._payload.initial = None


def _has_low_bits(weight: Tensor) -> bool:
    return weight.dtype == torch.bfloat16 and not isinstance(weight, QuantizedTensor)


def prepare_master(member: Member, state: dict[str, Any]) -> Tensor | None:
    """Create, convert or drop the master to suit the group, and return this rank's part of it."""
    dtype, weight, master = master_dtype(member), compat.local(member.param), shard_of(state.get(KEY))
    if dtype is None:
        master = None
        state.pop(KEY, None)
    elif master is None or master.dtype != dtype or master.device != weight.device:
        is_new = master is None or master.dtype != dtype
        if is_new and isinstance(weight, QuantizedTensor) and weight._payload.initial is None:
            _warn_of_rounded_start()
        master = converted(exact_shard(member.param, state), dtype, weight.device)
        state[KEY] = for_state(member.param, master)
    if isinstance(weight, QuantizedTensor):
        weight._payload.initial = None
    return master


def converted(master: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy of a master in another form. Low bits alone cannot become FP32."""
    if master.dtype == dtype:
        return master.to(device, copy=True, memory_format=torch.contiguous_format)
    result = torch.empty(master.shape, dtype=dtype, device=device)
    run(_keep_low_bits, [Job(Layout.of(master.shape), [result, master])])
    return result


def _keep_low_bits(trace: Trace, target: PlainSlot, source: PlainSlot) -> None:
    low_half = as_int(source.value) if source.is_exact else source.value << (16 - 8 * source.dtype.itemsize)
    target.store(low_half >> (16 - 8 * target.dtype.itemsize))


@functools.cache
def _warn_of_rounded_start() -> None:
    warnings.warn(
        "lowbit's master weights start from weights that were already rounded. "
        "Call quantize_(..., preserve_init=True) to start them from the original values.",
        stacklevel=1,
    )
