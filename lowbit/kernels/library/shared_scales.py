"""Keeps the copies of a scale equal, where the blocks of a tile, a row or a tensor share one."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lowbit.formats.catalog import PUBLISHED_CODECS, RESIDUAL_CODECS
from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout, ceil_div
from lowbit.formats.published import TENSOR_SCALE_SPAN, UNSET_TENSOR_SCALE
from lowbit.formats.scale_types import LAST_E4M3_CODE
from lowbit.formats.schemes import Grid
from lowbit.kernels.library.conversions import convert
from lowbit.kernels.packed import Packed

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


def need_sync(packed: Packed, grid: Grid) -> bool:
    """Whether some block has outgrown the scale that it shared. This waits for the device."""
    tiles = Tiles(grid, packed.layout, packed.encoding.block_size, packed.device)
    return not all(tiles.agree(buffer).all() for buffer in _block_buffers(packed))


def fit_shared_scales(packed: Packed, grid: Grid, values: Tensor) -> None:
    """Choose the scales under which `values` are about to be written. A tile that holds its values keeps its own."""
    codec: Any = packed.encoding.codec
    if codec.has_tensor_scale:
        _start_tensor_scales(packed, grid, values)
        return
    tiles = Tiles(grid, packed.layout, packed.encoding.block_size, packed.device)
    # The codec decides, on one block for each tile that holds only that tile's extremes.
    alone: Any = PUBLISHED_CODECS[codec.element.name, codec.scale_type.name, codec.has_zero_point, False]
    alone = RESIDUAL_CODECS[alone, codec.residual_bits] if codec.residual_bits else alone
    extremes = torch.stack(_extremes(packed, tiles, packed.encoding.block_size, values), dim=1)
    summary = Packed.zeros(Encoding(alone, 16), Layout(len(extremes), 2), packed.device)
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
    if is_whole & (packed.scales.amax() <= LAST_E4M3_CODE):
        return
    stored.copy_(stored.where(stored != 0, _as_multiplier(packed, stored.new_tensor(UNSET_TENSOR_SCALE))))
    multiplies = _as_multiplier(packed, stored.new_tensor(2.0)) > 1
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


def _as_multiplier(packed: Packed, tensor_scale: Tensor) -> Tensor:
    """And back again."""
    codec: Any = packed.encoding.codec
    return tensor_scale if codec.scale_type.name == "e4m3" else 1 / tensor_scale


def _power_of_two_above(values: Tensor) -> Tensor:
    return ((values.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
