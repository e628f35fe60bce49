"""How precisely a weight holds the values that it is given.

A weight that has had a gradient holds them in its residual, or in its master if it has one. Any other weight, such as
an average, takes a master if it needs one. Loading rounds to nearest, and takes none.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lowbit import compat
from lowbit.formats.layout import Region
from lowbit.formats.published import LEAST_USE
from lowbit.kernels.library.conversions import convert_under_held_scales, decode
from lowbit.kernels.library.residuals import with_residual
from lowbit.tensor.payload import Payload
from lowbit.tensor.pickling import CLASSES

_LAST_BITS = 1e-6  # a scale that is fitted again, or a sum of two FP32 products, may be off by this share


class _Rounded(NamedTuple):
    payload: Payload
    misses: int  # how many of the values it does not hold


@functools.cache
def watch_optimizers() -> None:
    """From now on, hear of each step. Nothing else shows that a shard has a gradient, which is its DTensor's."""

    @compat.outside_compile
    def before_any_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        compat.broadcast_in_zero_as(optimizer, CLASSES["weight"], parts_of_replica)
        for group in (each for each in optimizer.param_groups if not each.get("master_weight_bits")):
            with compat.without_subclass_functions():
                for param in group["params"]:
                    before_step(param)

    register_optimizer_step_pre_hook(before_any_step)


def parts_of_replica(weight: Any) -> list[Tensor]:
    """What to broadcast, in turn: scales that cannot be found again from the values, and then those, in FP32."""
    packed = weight._payload.packed
    exact = type(weight)(weight._payload, weight.shape, torch.float32, weight.stride(), weight.storage_offset())
    return [*(each.view(torch.uint8) for each in packed.buffers if packed.encoding.codec.keeps_scales), exact]


def before_step(param: Tensor) -> None:
    """For an optimizer without masters. It cuts down one that no other optimizer uses."""
    if (payload := getattr(compat.local(param), "_payload", None)) and param.grad is not None:
        payload.has_had_gradient = True
        if payload.master is not None and not payload.shares_master:
            payload.cut_to_residual(stochastic=True)


def before_update(payload: Payload) -> None:
    """Call it before the exact values are read for an update, since a new residual is part of them."""
    if payload.has_had_gradient and not compat.is_traced(payload.packed.codes):
        payload.start_residual()


def update(payload: Payload, region: Region, values: Tensor, stochastic: bool, is_copy: bool = False) -> None:
    """For arithmetic in place, and with `is_copy` for `copy_`, which must not round what it can hold."""
    is_meta = values.is_meta or payload.packed.codes.is_meta
    if payload.grid and not is_meta and (is_copy or not payload.has_had_gradient):
        # Blocks cannot shrink a scale that they share, and small values would use too few of its levels.
        held = decode(payload.packed.region(region), torch.float32)
        if held.numel() and all(values.norm(p).item() < LEAST_USE * held.norm(p).item() for p in (2, torch.inf)):
            payload.forget_scales(region)
    if payload.master is not None or is_meta:
        payload.write(region, values, stochastic=False)
    elif payload.has_had_gradient or payload.is_captured:
        tried = _roundings(payload, region, values, [payload.residual_bits]) if is_copy else []
        if tried and not tried[-1].misses:
            payload.copy_from(region, tried[-1].payload, tried[-1].payload.whole)
        else:
            payload.write(region, values, stochastic)
    elif not (last := _roundings(payload, region, values, [0, payload.residual_bits])[-1]).misses:
        payload.copy_from(region, last.payload, last.payload.whole)
    else:
        payload.start_master(torch.float32, values.device)
        payload.write(region, values, stochastic=False)


def load(payload: Payload, region: Region, values: Tensor) -> None:
    """Round to nearest. The plain values of a quantized weight, exact or served, bring its codes and residual back."""
    if values.is_meta or payload.packed.codes.is_meta:
        return
    widths = [0, payload.residual_bits * (values.dtype == torch.float32)]
    tried = _roundings(payload, region, values, widths)
    best = min(tried, key=lambda each: each.misses)
    # A scale that has grown since cannot be found again from plain values, so its block misses.
    rounded = best.payload if 2 * best.misses <= values.count_nonzero() else tried[1].payload
    if best.misses and payload.has_exact_value:
        payload.packed.region(region).copy_(rounded.packed)
    else:
        payload.copy_from(region, rounded, rounded.whole)
    if best.misses and (payload.has_exact_value or rounded is tried[0].payload):
        payload.write(region, values, stochastic=False)


def _roundings(payload: Payload, region: Region, values: Tensor, residual_bits: list[int]) -> list[_Rounded]:
    """With each width of residual, under the current scales and then under new ones. It ends at one that is exact."""
    values, tried = values.to(payload.packed.device), []
    for bits in dict.fromkeys(residual_bits):
        for keeps_scales in (True, False):
            trial = payload.served_copy(region, Tensor.clone)
            trial.with_residual = with_residual(trial.packed, bits) if bits else None
            if keeps_scales:
                convert_under_held_scales(trial.exact, values)
            else:
                trial.forget_scales(trial.whole)
                trial.write(trial.whole, values, stochastic=False)
            held = decode(trial.exact, values.dtype).view(values.shape)
            is_held = held.isclose(values, rtol=_LAST_BITS, atol=0, equal_nan=True)
            tried.append(_Rounded(trial, values.numel() - int(is_held.count_nonzero())))
            if not tried[-1].misses:
                return tried
    return tried
