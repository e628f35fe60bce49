"""`copy_`, in every pairing of plain and quantized tensors. A weight's exact value goes with it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.kernels.convert import FLOAT_DTYPES, convert
from lowbit.kernels.residuals import fit_residual, reconcile_master
from lowbit.tensor.ops.fallback import note_copies, widened
from lowbit.tensor.quantized import QuantizedTensor
from lowbit.tensor.weight import QuantizedWeight

# A source that is further than this from a weight, relative to the weight's size, was not computed from it.
_LARGEST_UPDATE = 0.25


def copy_into(op: compat.Op, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, QuantizedTensor):
        assert isinstance(source, QuantizedTensor)
        _copy_out(target, source)
    elif isinstance(source, QuantizedTensor):
        with compat.allowing_views(source.device):
            _copy_quantized(target, source, non_blocking)
    elif not isinstance(target, QuantizedWeight):
        target._write(source, stochastic=False)
    elif source.is_meta or source.dtype not in FLOAT_DTYPES or compat.is_within(compat.Need.NEAREST):
        target._assign(source)
    else:
        _write_back(target, source.detach().to(target.device).expand(target.shape))
    return target


def _copy_out(target: Tensor, source: QuantizedTensor) -> None:
    payload, is_direct = source._payload, target.dtype in (source.dtype, torch.float32) and target.dtype in FLOAT_DTYPES
    if is_direct and source._packed and source.shape == target.shape and not payload.is_full_width:
        convert(target, payload.exact.region(source._window.region))
    else:
        target.copy_(widened(source))


def _copy_quantized(target: QuantizedTensor, source: QuantizedTensor, non_blocking: bool) -> None:
    own, other = target._payload, source._payload
    note_copies([target, source])
    if other.is_average and own.is_copy:
        own.widen()
    is_same_format = source._encoding == target._encoding
    if is_same_format:
        own.continue_noise_of(other)
    is_aligned = source._packed and target._packed and source.shape == target.shape
    needs_check = source._encoding.codec.holds_negatives and not target._encoding.codec.holds_negatives
    if is_aligned and is_same_format:
        _copy_same_format(target, source, non_blocking)
        own.may_have_parted = own.grid is not None  # more parts may follow, so this is put right at the next read
    elif other.is_average and isinstance(target, QuantizedWeight):
        _copy_average(target, source)
    elif is_aligned and not (
        needs_check or own.knows_more or other.knows_more or own.packed.encoding.codec.keeps_scales
    ):
        convert(own.packed.region(target._window.region), other.packed.region(source._window.region))
    else:
        if is_same_format and other.is_full_width and not own.is_full_width and not target.is_meta:
            own.unrounded, own.with_residual = own.exact_in(own.whole).cpu(), None  # for a master that is still to come
        if other.knows_more and own.unrounded is None:
            own.start_residual()
        target._write(source._most_exact(), stochastic=False)


def _copy_same_format(target: QuantizedTensor, source: QuantizedTensor, non_blocking: bool) -> None:
    """The codes and scales are copied, and then as much of the exact value as the target can hold."""
    own, other, region, theirs = target._payload, source._payload, target._window.region, source._window.region
    values = other.exact_in(theirs) if other.is_full_width else None
    own.packed.region(region).copy_(other.packed.region(theirs), non_blocking)
    if not target.numel():
        return
    if part := own.master_in(region):
        if values is None:
            reconcile_master(other.exact.region(theirs._replace(layout=part.region.layout)), part.values)
        else:
            compat.copy_across(part.values, values[: len(part.values)])
        return

    is_whole = region == own.whole
    if is_whole:
        own.unrounded = values if values is None or values.is_cpu else values.to(own.packed.device)
    elif own.unrounded is not None:
        compat.copy_across(own.unrounded_in(region), other.exact_in(theirs))
    if other.knows_more and own.unrounded is None:
        own.start_residual()
    if own.with_residual is None:
        return
    blocks = own.with_residual.region(region)
    if is_whole and not other.knows_more:
        own.drop_residual()
    elif other.exact.encoding == blocks.encoding:
        compat.copy_across(blocks.buffers[-1], other.exact.region(theirs).buffers[-1], non_blocking)
    else:
        fit_residual(blocks, other.exact.region(theirs) if values is None else values)


def _copy_average(target: QuantizedWeight, source: QuantizedTensor) -> None:
    """Slow weights are copied back again and again, so rounding must have no bias.

    An average that is swapped in for an evaluation is copied out again. So it is kept whole until the next update.
    """
    own, values = target._payload, source._most_exact()
    keeps_values = target._packed is own.packed and not own.has_master and not own.is_average
    if keeps_values:
        own.unrounded = None
        own.start_residual()
    target._write(values, stochastic=True)
    if keeps_values:
        own.keep_unrounded(torch.float32)
        compat.copy_across(own.unrounded_in(own.whole).view(target.shape), values)


def _write_back(weight: QuantizedWeight, source: Tensor) -> None:
    """`source` may have been computed from the weight, as in `p.copy_(p * mask)`. Then only its change is applied."""
    weight._note_gradient()
    values, shown = source.float(), weight.dequantize(torch.float32)
    is_kept = values != 0
    change = float((values - shown.to(source.dtype)).abs_().mul_(is_kept).sum())
    payload = weight._payload
    if not change <= _LARGEST_UPDATE * float(shown.abs().mul_(is_kept).sum()):
        weight._assign(source)
    elif not payload.knows_more and (not change or _is_rounding_error(weight, source, shown)):
        weight._write(shown.mul_(is_kept), stochastic=False)
    elif change and not payload.is_average and (_is_other_weight(weight, source) or _is_origin(weight, source)):
        weight._assign(source)
    else:
        if weight._before_update(accumulates=change > 0, blends=change > 0):
            payload.start_residual()
        _apply_change(weight, source, shown)


def _is_rounding_error(weight: QuantizedWeight, source: Tensor, shown: Tensor) -> bool:
    """Whether a frozen weight only gets itself back, as from an average that is computed in 16 bits."""
    tolerance = 2 * torch.finfo(source.dtype).eps
    is_frozen = source.dtype != torch.float32 and not weight._payload.is_trainable and not weight._payload.is_average
    return is_frozen and torch.allclose(source.float(), shown, rtol=tolerance, atol=0)


def _is_other_weight(weight: QuantizedWeight, source: Tensor) -> bool:
    """Whether the values are levels. With the weight's own codes they are only the weight, scaled."""
    if weight._packed is None or not weight._are_levels(source):
        return False
    return not (weight._payload.knows_more and weight._rounded(source).codes.equal(weight._packed.codes))


def _is_origin(weight: QuantizedWeight, source: Tensor) -> bool:
    """Whether an untrained weight was rounded from these values, as when it is initialised again with one seed."""
    payload = weight._payload
    if weight._packed is None or payload.is_trained or payload.has_had_gradient or payload.is_copy:
        return False
    return all(map(torch.equal, weight._rounded(source).buffers, weight._packed.buffers))


def _apply_change(weight: QuantizedWeight, source: Tensor, shown: Tensor) -> None:
    values, exact = source.float(), widened(weight).float()
    # The caller has read the shown or the exact values, perhaps in 16 bits. The nearest of these is the one.
    dtypes = dict.fromkeys([source.dtype, *[weight.dtype] * (source.dtype == torch.float32)])
    candidates = (each.to(dtype) for each in (shown, exact) for dtype in dtypes)
    read = min(candidates, key=lambda each: float((values - each).abs_().sum()))
    updated = (values - read).add_(exact)
    is_zero = values == 0
    stray = is_zero & (read != 0)
    while True:  # once its block's largest value is masked, a residual can be large enough to show
        weight._write(updated.masked_fill_(stray, 0.0), stochastic=True)
        stray = is_zero & (weight.dequantize(torch.float32).abs() > 0)
        if not stray.any():
            return


HANDLERS: dict[compat.Op, Callable[..., Any]] = {torch.ops.aten.copy_.default: copy_into}
