"""Adds a small update to a quantized matrix, and chooses the codes that best keep its effect on the layer's outputs.

Rounding to nearest would erase most of it. Stochastic rounding keeps it on average, but adds noise. Coordinate descent
on the outputs' squared error (Behdin et al., 2023, "QuantEase") then removes most of that noise.
"""

import torch
from torch import Tensor

from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout
from lowbit.kernels.dispatch import run
from lowbit.kernels.job import Job
from lowbit.kernels.library.conversions import decode
from lowbit.kernels.packed import Packed
from lowbit.kernels.trace import PackedSlot, Slot, Trace
from lowbit.tensor import access
from lowbit.tensor.payload import Payload
from lowbit.tensor.weight import QuantizedWeight

_SWEEPS = 4
_COLUMNS = 128  # that are settled before the other columns' gradients are brought up to date
_LARGEST_BOOST = 2.0
_OUTGROWN = 1.1  # a block whose largest value grows by less keeps its scale


@torch.no_grad()
def add_calibrated(weight: QuantizedWeight, update: Tensor, gram: Tensor, seed: int) -> None:
    """`gram` is XᵀX of the layer's inputs. Afterwards the weight has no residual."""
    start = weight.dequantize(torch.float32)
    packed = _with_scales_for(weight, start + update)
    if packed.encoding.codec.bits <= 8:  # finer levels lose too little to matter
        codes, levels = _levels_of(packed.encoding)
        low, high = (_all_at(packed, int(code)).view(weight.shape) for code in (codes[0], codes[-1]))
        chosen = _descend(start, update, gram, levels.to(low.device), low, high - low, seed)
        _put_codes(packed, codes.to(low.device)[chosen])
    access.replace_blocks(weight, packed)


def _with_scales_for(weight: QuantizedWeight, values: Tensor) -> Packed:
    old = access.stored_blocks(weight)
    new = Payload(old.map(Tensor.clone), grid=access.storage_of(weight).grid)
    new.write(new.whole, values, stochastic=False)
    if not old.encoding.codec.keeps_scales and old.encoding.codec.bits <= 8:
        new.packed.scales.copy_(old.scales.where(new.packed.scales < old.scales * _OUTGROWN, new.packed.scales))
    return new.packed


def _levels_of(encoding: Encoding) -> tuple[Tensor, Tensor]:
    """The codes in the order of their levels, and those levels from 0 to 1."""
    count = 1 << encoding.codec.bits
    probe = Payload(Packed.zeros(encoding, Layout(1, count), "cpu"))
    probe.write(probe.whole, torch.ones(count), stochastic=False)
    _put_codes(probe.packed, torch.arange(count, dtype=torch.uint8))
    levels = decode(probe.packed, torch.float32)
    codes = torch.arange(count)[levels.isfinite()]
    codes = codes[codes % 128 != 127] if encoding.codec.name.startswith("e4m3") else codes  # those are NaN
    levels, order = levels[codes].sort(stable=True)
    return codes[order].to(torch.uint8), (levels - levels[0]) / (levels[-1] - levels[0])


def _put_codes(packed: Packed, codes: Tensor) -> None:
    run(_store_codes, Job(packed.layout, {"target": packed, "codes": codes.contiguous()}))


def _store_codes(trace: Trace, target: PackedSlot, codes: Slot) -> None:
    items = target.codec.to_items(target.held._replace(code=codes.value))
    target.store_items({name: own for name, own in items.items() if own[0].span == 1})


def _all_at(packed: Packed, code: int) -> Tensor:
    twin = packed.map(Tensor.clone)
    _put_codes(twin, torch.full(packed.layout, code, dtype=torch.uint8, device=packed.device))
    return decode(twin, torch.float32)


def _descend(
    start: Tensor, update: Tensor, gram: Tensor, levels: Tensor, low: Tensor, width: Tensor, seed: int
) -> Tensor:
    """The index of each element's level. It may be any of `low + levels * width`."""
    inverse, halfway = width.reciprocal().where(width != 0, 0), (levels[1:] + levels[:-1]) / 2
    position = ((start + update - low) * inverse).contiguous()
    below = (torch.bucketize(position, levels) - 1).clamp_(0, len(levels) - 2)
    noise = torch.rand(start.shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(start.device)
    chosen = below + (position > levels[below].lerp(levels[below + 1], noise))
    values, effect, boost = low + levels[chosen] * width, update @ gram, 1.0
    steps = gram.diagonal().reciprocal().where(gram.diagonal() > 0, 0)
    for _ in range(_SWEEPS):
        gradient = (values - start) @ gram - boost * effect
        for first in range(0, start.shape[1], _COLUMNS):
            block = slice(first, first + _COLUMNS)
            before, near = values[:, block].clone(), gradient[:, block].clone()
            for column in range(first, first + before.shape[1]):
                best = values[:, column] - near[:, column - first] * steps[column]
                chosen[:, column] = index = torch.bucketize((best - low[:, column]) * inverse[:, column], halfway)
                value = low[:, column] + levels[index] * width[:, column]
                near.addr_(value - values[:, column], gram[column, block])
                values[:, column] = value
            gradient.addmm_(values[:, block] - before, gram[block])
        # Least squares prefers fewer changes, and so shrinks the update. Aim further by as much.
        kept = float(((values - start) * effect).sum() / (update * effect).sum().clamp_min(torch.finfo().tiny))
        boost = min(boost / max(kept, 0.5), _LARGEST_BOOST)
    return chosen
