"""Keeps the copies of a scale equal, where the blocks of a tile, a row or a tensor share one."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from lowbit.formats.catalog import PUBLISHED_CODECS, RESIDUAL_CODECS
from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout, ceil_div
from lowbit.formats.noise import NEAREST, Rounding
from lowbit.formats.published import TENSOR_SCALE_SPAN, UNSET_TENSOR_SCALE, PublishedCodec
from lowbit.formats.scale_types import LAST_E4M3_CODE
from lowbit.formats.schemes import Grid
from lowbit.ir import where
from lowbit.kernels.dispatch import run
from lowbit.kernels.job import Job, Noise
from lowbit.kernels.library.conversions import convert
from lowbit.kernels.packed import Packed
from lowbit.kernels.trace import PackedSlot, Slot, Trace

_LARGEST_E4M3, _LARGEST_E2M1 = 448.0, 6.0


class Tiles:
    """Knows the tile of each run of `span` elements. What lies past the grid is padding, and a tile of its own."""

    def __init__(self, grid: Grid, layout: Layout, span: int, device: torch.device) -> None:
        (height, width), rows, columns = grid.tile, max(grid.rows, 1), max(grid.columns, 1)
        down, across = ceil_div(rows, height), ceil_div(columns, width)
        starts = torch.arange(layout.rows, device=device)[:, None] * layout.columns
        starts = (starts + torch.arange(0, layout.columns, span, device=device)).flatten()
        row = starts // columns
        self.count = grid.matrices * down * across
        self._ids = ((row // rows * down + row % rows // height) * across + starts % columns // width).clamp_max_(
            self.count
        )

    def largest(self, values: Tensor) -> Tensor:
        tiles = values.new_zeros(self.count + 1, dtype=torch.float32)
        return tiles.scatter_reduce_(0, self._ids, values.flatten().float(), "amax", include_self=False)

    def agree(self, values: Tensor) -> Tensor:
        """Infinite scales are taken for NaN, which must not be fitted again at every step."""
        values = values.float().nan_to_num(torch.inf)
        agree = self.largest(values) == -self.largest(-values)
        agree[-1] = True
        return agree

    def spread(self, tiles: Tensor, like: Tensor) -> Tensor:
        return tiles[self._ids].view(like.shape)


def _block_buffers(packed: Packed) -> list[Tensor]:
    return [buffer for name, buffer in packed.named_buffers.items() if name in ("scales", "zero_points")]


def _may_be_true(flag: Tensor) -> bool:
    """Asking an accelerator would wait for it."""
    return not flag.is_cpu or bool(flag)


def sync_scales(packed: Packed, grid: Grid, master: Callable[[], Tensor | None], noise: Noise | None) -> None:
    """Where a block has outgrown a scale that it shared, round its tile again under a scale that holds all its blocks.

    Nothing waits for the device: the kernel reads a flag there, and returns at once if all copies were equal.
    `master()` gives the exact values, unless `packed` has them.
    """
    tiles, buffers = Tiles(grid, packed.layout, packed.encoding.block_size, packed.device), _block_buffers(packed)
    agree = torch.stack([tiles.agree(buffer) for buffer in buffers]).all(0)
    if not _may_be_true(is_needed := ~agree.all()):
        return
    old = Packed(packed.encoding, packed.layout, *(x.clone() if _is_among(x, buffers) else x for x in packed.buffers))
    source = master()
    is_kept = tiles.spread(agree, packed.scales)
    for common, buffer in zip(_common_scales(packed, tiles), buffers):
        buffer.copy_(buffer.where(is_kept, tiles.spread(common.to(buffer.dtype), buffer)))
    operands = {"target": packed, "source": old if source is None else source}
    job = Job(packed.layout, operands, (~is_needed).float().view(1), noise or Noise())
    run(_round_again if noise is None else _round_again_stochastically, job)


def _is_among(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(tensor is each for each in others)


def _common_scales(packed: Packed, tiles: Tiles) -> list[Tensor]:
    """For each tile, its scale and any zero point."""
    codec: Any = packed.encoding.codec
    if not codec.has_zero_point:
        return [tiles.largest(packed.scales)]
    scales, zero_points = (buffer.float() for buffer in _block_buffers(packed))
    low, high = ((end - zero_points) * scales for end in codec.element.reach(codec.residual_bits))
    summary = _summary(packed, tiles)
    convert(summary, torch.stack([tiles.largest(high), -tiles.largest(-low)], dim=1))
    return [buffer.view(-1) for buffer in _block_buffers(summary)]


def _summary(packed: Packed, tiles: Tiles) -> Packed:
    """A block of two values for each tile. Given the tile's extremes, the codec chooses its scale."""
    codec: Any = packed.encoding.codec
    alone: Any = PUBLISHED_CODECS[codec.element.name, codec.scale_type.name, codec.has_zero_point, False]
    alone = RESIDUAL_CODECS[alone, codec.residual_bits] if codec.residual_bits else alone
    return Packed.zeros(Encoding(alone, 16), Layout(tiles.count + 1, 2), packed.device)


def _round_again(trace: Trace, target: PackedSlot, source: Slot, rounding: Rounding = NEAREST) -> None:
    trace.skip_if = trace.scalars.skip != 0.0
    code = cast(PublishedCodec, target.codec).code_under(target.scales, source.value, rounding)
    items = target.codec.to_items(
        target.held._replace(code=where(source.value == target.value, target.held.code, code))
    )
    target.store_items({name: own for name, own in items.items() if own[0].span == 1})


def _round_again_stochastically(trace: Trace, target: PackedSlot, source: Slot) -> None:
    trace.noise.mix_in(source.value)
    _round_again(trace, target, source, trace.stochastic())


def fit_shared_scales(packed: Packed, grid: Grid, values: Tensor) -> None:
    """Choose the scales under which `values` are about to be written. A tile that holds its values keeps its own."""
    codec: Any = packed.encoding.codec
    if codec.has_tensor_scale:
        _start_tensor_scales(packed, grid, values)
        return
    tiles = Tiles(grid, packed.layout, packed.encoding.block_size, packed.device)
    extremes = torch.stack(_extremes(packed, tiles, packed.encoding.block_size, values), dim=1)
    summary = _summary(packed, tiles)
    agree = torch.stack([tiles.agree(buffer) for buffer in _block_buffers(packed)]).all(0)
    for own, buffer in zip(_block_buffers(summary), _block_buffers(packed)):
        own.view(-1).copy_(tiles.largest(buffer).where(agree, 0))
    convert(summary, extremes)
    for own, buffer in zip(_block_buffers(summary), _block_buffers(packed)):
        buffer.copy_(tiles.spread(own.view(-1), buffer))


def _extremes(packed: Packed, tiles: Tiles, span: int, values: Tensor) -> tuple[Tensor, Tensor]:
    (rows, columns), matrix = packed.layout, packed.encoding.transposed
    values = (values.reshape(-1, *matrix).mT if matrix else values).reshape(rows, columns)
    low, high = (pad(values, (0, -columns % span)) if columns % span else values).view(rows, -1, span).aminmax(dim=2)
    return tiles.largest(high.to(packed.device)), -tiles.largest(-low.to(packed.device))


def _start_tensor_scales(packed: Packed, grid: Grid, values: Tensor) -> None:
    """A power of two, so that layers which a server joins can be given the same one without rounding."""
    stored = packed.named_buffers["tensor_scales"]
    if not stored.all():
        tiles = Tiles(grid, packed.layout, TENSOR_SCALE_SPAN, packed.device)
        high, low = _extremes(packed, tiles, TENSOR_SCALE_SPAN, values.contiguous())
        needed = high.maximum(-low).nan_to_num(0, 0) / (_LARGEST_E4M3 * _LARGEST_E2M1)
        fitted = _power_of_two_above(needed.clamp_min(2.0**-100)).where(needed > 0, UNSET_TENSOR_SCALE)
        stored.copy_(stored.where(stored != 0, tiles.spread(_as_multiplier(packed, fitted), stored)))


def grow_tensor_scales(packed: Packed, grid: Grid) -> None:
    """Where a block's scale has outgrown E4M3, double its tensor's and halve all the blocks'. The values stay."""
    stored, tiles = packed.named_buffers["tensor_scales"], Tiles(grid, packed.layout, TENSOR_SCALE_SPAN, packed.device)
    is_whole = tiles.agree(stored)[:-1].all() & (tiles.largest(stored)[:-1] > 0).all()
    if not _may_be_true(~is_whole | (packed.scales.amax() > LAST_E4M3_CODE)):
        return
    stored.masked_fill_(stored == 0, _as_multiplier(packed, UNSET_TENSOR_SCALE))
    multiplies = _as_multiplier(packed, 2.0) > 1
    common = tiles.spread(tiles.largest(stored) if multiplies else -tiles.largest(-stored), stored)
    codes, per_span = packed.scales.float(), TENSOR_SCALE_SPAN // packed.encoding.block_size
    scales = torch.where(codes < 8, codes / 512, (8 + codes % 8) * (codes // 8 - 10).exp2()).where(
        codes < 255, torch.nan
    )
    scales = pad(scales.squeeze(2), (0, -scales.shape[1] % per_span)).view(*stored.shape[:2], per_span)
    scales *= _as_multiplier(packed, stored / common)
    excess = tiles.largest(scales.nan_to_num(0).amax(2)) / _LARGEST_E4M3
    growth = tiles.spread(_power_of_two_above(excess.clamp_min(1)), stored)
    stored.copy_(common * _as_multiplier(packed, growth))
    scales = (scales / growth).flatten(1)[:, : codes.shape[1], None]
    packed.scales.copy_(scales.to(torch.float8_e4m3fn).view(torch.uint8).masked_fill(scales.isnan(), 255))


def _as_multiplier(packed: Packed, tensor_scale: Any) -> Any:
    """And back again."""
    codec: Any = packed.encoding.codec
    return tensor_scale if codec.scale_type.name == "e4m3" else 1 / tensor_scale


def _power_of_two_above(values: Tensor) -> Tensor:
    return ((values.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
