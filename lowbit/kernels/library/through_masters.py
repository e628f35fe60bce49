"""How a kernel reads a weight through its master, and writes both.

A master is discarded once it no longer rounds to its weight. So a change to the weight holds, by whatever
route it came, and neither a version counter nor the order of loading matters.
"""

import functools

import torch
from torch import Tensor

from lowbit.formats.layout import Layout
from lowbit.formats.noise import NEAREST
from lowbit.formats.split import join, split
from lowbit.ir import Expr, as_int, block_any, shortcut, where
from lowbit.kernels.dispatch import run
from lowbit.kernels.job import Job, Noise, Operand
from lowbit.kernels.trace import PackedSlot, PlainSlot, Slot, Trace


def read_weight(weight: Slot, master: Slot | None) -> Expr:
    if master is None:
        return weight.value
    assert isinstance(master, PlainSlot)
    if not master.is_exact:
        return join(weight.value, master.value, 8 * master.dtype.itemsize)
    is_current = weight.rounded(master.value) == weight.value
    if isinstance(weight, PlainSlot):
        return where(is_current, master.value, weight.value)
    is_untouched = ~block_any(~is_current, weight.block_size)
    return shortcut(is_untouched, master.value, where(is_untouched, master.value, weight.value))


def write_weight(trace: Trace, value: Expr, weight: Slot, master: Slot | None, stochastic: bool) -> None:
    rounding = trace.noise.next_rounding(weight.value)  # it tells apart two models that get the same gradients
    if master is None:
        weight.update(value, rounding if stochastic or isinstance(weight, PackedSlot) else NEAREST)
        return
    assert isinstance(master, PlainSlot)
    if master.is_exact:
        weight.store(value)
        master.store(value)
        return
    assert isinstance(weight, PlainSlot)
    high, low = split(value, 8 * master.dtype.itemsize, rounding if stochastic else NEAREST)
    weight.store_bits(high)
    master.store_bits(low)


def exact_values(layout: Layout, weight: Operand, master: Tensor | None, device: torch.device | None = None) -> Tensor:
    """A flat FP32 copy of the master, or of the weight where there is none."""
    exact = torch.empty(layout.numel, dtype=torch.float32, device=device or weight.device)
    run(_read, Job(layout, _present(exact=exact, weight=weight, master=master)))
    return exact


def set_exact_values(
    layout: Layout,
    weight: Operand,
    master: Tensor | None,
    exact: Tensor,
    noise: Noise | None = None,
    grad: Operand | None = None,
) -> None:
    """Round stochastically if there is `noise`, with `grad` mixed into it."""
    operands = _present(weight=weight, exact=exact, master=master, grad=grad)
    run(_WRITERS[noise is not None], Job(layout, operands, noise=noise or Noise()))


def converted(master: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy of a master in another form. Low bits alone cannot become FP32."""
    if master.dtype == dtype:
        return master.to(device, copy=True, memory_format=torch.contiguous_format)
    result = torch.empty(master.shape, dtype=dtype, device=device)
    run(_keep_low_bits, Job(Layout.of(master.shape), {"target": result, "source": master}))
    return result


def _present(**operands: Operand | None) -> dict[str, Operand]:
    return {name: operand for name, operand in operands.items() if operand is not None}


def _read(trace: Trace, exact: Slot, weight: Slot, master: Slot | None = None) -> None:
    exact.store(read_weight(weight, master))


def _write(
    trace: Trace,
    weight: Slot,
    exact: Slot,
    master: Slot | None = None,
    grad: Slot | None = None,
    *,
    stochastic: bool,
) -> None:
    trace.noise.mix_in((grad or exact).value)
    write_weight(trace, exact.value, weight, master, stochastic)


_WRITERS = {stochastic: functools.partial(_write, stochastic=stochastic) for stochastic in (False, True)}


def _keep_low_bits(trace: Trace, target: PlainSlot, source: PlainSlot) -> None:
    low_half = as_int(source.value) if source.is_exact else source.value << (16 - 8 * source.dtype.itemsize)
    target.store(low_half >> (16 - 8 * target.dtype.itemsize))
