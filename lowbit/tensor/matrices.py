"""Quantized weights as published files have them: codes, and one scale for each tile. No value is rounded here."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lowbit.formats.catalog import residual_bits_for, weight_encoding
from lowbit.formats.layout import Layout, ceil_div
from lowbit.formats.schemes import Grid, Scheme, Storage, scheme_of, storage_for
from lowbit.kernels.library.shared_scales import Tiles
from lowbit.kernels.packed import Packed
from lowbit.tensor.payload import Payload
from lowbit.tensor.weight import QuantizedWeight


class Matrices(NamedTuple):
    """A stack of matrices. The tensors are in row-major order, in any shape."""

    scheme: Scheme
    size: tuple[int, int, int]  # how many there are, with their rows and columns
    codes: Tensor  # uint8. The first of two 4-bit codes is the low half, and integers are in two's complement
    scales: Tensor  # in the dtype of the codec's buffer
    zero_points: Tensor | None = None
    tensor_scales: Tensor | None = None  # NVFP4 has one for each matrix

    @property
    def tiles(self) -> tuple[int, int]:
        """How many each matrix has, down and across."""
        height, width = Grid(*self.size, *self.scheme.tile).tile
        return ceil_div(self.size[1], height), ceil_div(self.size[2], width)

    def transposed(self) -> "Matrices":
        """For codes of 8 bits and no zero points."""
        (count, rows, columns), scheme = self.size, self.scheme._replace(tile=self.scheme.tile[::-1])
        codes, scales = self.codes.reshape(self.size).mT, self.scales.reshape(count, *self.tiles).mT
        return Matrices(scheme, (count, columns, rows), codes.contiguous(), scales.contiguous())


def storage_of(matrices: Matrices, shape: Sequence[int]) -> Storage:
    """Raises ValueError if the sizes do not fit each other, or lowbit cannot hold them."""
    storage, (count, _, columns) = storage_for(matrices.scheme, shape, matrices.size), matrices.size
    codec, block_size, _ = storage.encoding
    expected = {
        "codes": ceil_div(math.prod(shape) * codec.bits, 8),
        "scales": count * math.prod(matrices.tiles),
        "zero_points": count * math.prod(matrices.tiles) * matrices.scheme.has_zero_point,
        "tensor_scales": count * ("tensor_scales" in codec.buffer_names),
    }
    for name, numel in expected.items():
        if (found := 0 if getattr(matrices, name) is None else getattr(matrices, name).numel()) != numel:
            raise ValueError(f"it has {found} {name.replace('_', ' ')}, where {tuple(shape)} needs {numel}")
    if expected["tensor_scales"] > 1 and storage.grid and storage.grid.matrices != count:
        raise ValueError(f"its matrices of {columns} columns are too small to have a scale each")
    is_nf4 = matrices.scheme.element == "nf4" and not storage.grid  # `quantize_` gives the same form
    return Storage(weight_encoding("nf4", block_size)) if is_nf4 else storage


def as_weight(matrices: Matrices, shape: Sequence[int], dtype: torch.dtype) -> QuantizedWeight:
    (encoding, grid), layout = storage_of(matrices, shape), Layout.of(tuple(shape))
    packed = Packed.zeros(encoding, layout, matrices.codes.device)
    for (name, *_, span), buffer in zip(encoding.codec.buffers, packed.buffers):
        items = getattr(matrices, name).reshape(-1)
        if grid and name != "codes" and (span or "tensor_scales" not in packed.named_buffers):
            items = Tiles(grid, layout, span or encoding.block_size, packed.device).spread(items, buffer)
        buffer.copy_(items.view(buffer.shape))
    return QuantizedWeight(Payload(packed, residual_bits=residual_bits_for(encoding.codec), grid=grid), shape, dtype)


def as_matrices(weight: QuantizedWeight, scheme: Scheme, size: tuple[int, int, int], start: int = 0) -> Matrices | None:
    """The served values from element `start` on, if `scheme` can hold them as they are."""
    weight._payload.share_scales()
    packed, own = weight._payload.packed, scheme_of(weight._storage)
    bits, is_prefix = packed.encoding.codec.bits, weight.is_contiguous() and not weight.storage_offset()
    has_gaps = packed.layout.rows > 1 and packed.layout.columns * bits % 8
    if own._replace(tile=scheme.tile) != scheme or not is_prefix or has_gaps or start * bits % 8:
        return None
    found = {"codes": packed.codes.view(-1)[start * bits // 8 :][: ceil_div(math.prod(size) * bits, 8)]}
    for (name, *_, span), buffer in list(zip(packed.encoding.codec.buffers, packed.buffers))[1:]:
        grid = Grid(*size, *((0, 0) if span else scheme.tile))
        if (items := _by_tile(buffer, packed.layout, span or packed.encoding.block_size, grid, start)) is None:
            return None
        found[name] = items
    return Matrices(scheme, size, **found)


def _by_tile(buffer: Tensor, layout: Layout, span: int, grid: Grid, start: int) -> Tensor | None:
    """Each tile's item, unless its blocks have different ones."""
    (height, width), device = grid.tile, buffer.device
    edges = [] if layout.columns == grid.columns else [grid.columns, layout.columns * (layout.rows > 1)]
    unit = math.gcd(span, grid.tile_columns, *edges)  # no block or tile starts inside a run of this many elements
    rows, columns = torch.arange(grid.rows, device=device), torch.arange(0, grid.columns, unit, device=device)
    places = start + torch.arange(grid.matrices * grid.rows, device=device)[:, None] * grid.columns + columns
    items = buffer[places // layout.columns, places % layout.columns // span, 0].view(grid.matrices, grid.rows, -1)
    tiles = items[:, ::height, :: ceil_div(width, unit)]
    again = tiles[:, rows // height][:, :, columns // width]
    return tiles.clone(memory_format=torch.contiguous_format) if ((again == items) | (items != items)).all() else None


def joined(weights: Sequence[QuantizedWeight], dim: int) -> QuantizedWeight | None:
    """`torch.cat` along any dimension but the last, if the result can keep all the codes and scales."""
    first, scheme = weights[0], scheme_of(weights[0]._storage)
    if dim >= first.dim() - 1 or any(each.shape != first.shape for each in weights):
        return None
    grid, columns = first._payload.grid, first.shape[-1]
    rows = grid.rows if grid and grid.columns == columns else first.shape[-2]
    parts = [as_matrices(each, scheme, (each.numel() // (rows * columns), rows, columns)) for each in weights]
    if None in parts:
        return None
    outer, shape = math.prod(first.shape[:dim]), [*first.shape[:dim], -1, *first.shape[dim + 1 :]]
    shape[dim] = first.shape[dim] * len(weights)
    fields = [None if x[0] is None else torch.cat([y.reshape(outer, -1) for y in x], 1) for x in list(zip(*parts))[2:]]
    whole = Matrices(scheme, (math.prod(shape) // (rows * columns), rows, columns), *fields)  # type: ignore[arg-type]
    return as_weight(whole, shape, first.dtype)


def with_codes_transposed(weight: QuantizedWeight) -> QuantizedWeight | None:
    """`weight.mT.contiguous()` for a stack in square tiles of FP8, which keeps all the codes and scales."""
    scheme, (count, rows, columns) = scheme_of(weight._storage), weight.shape
    is_square = scheme.element == "e4m3" and scheme.tile[0] == scheme.tile[1]
    matrices = as_matrices(weight, scheme, (count, rows, columns)) if is_square else None
    return matrices and as_weight(matrices.transposed(), (count, columns, rows), weight.dtype)
