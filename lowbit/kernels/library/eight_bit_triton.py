"""Triton kernels for 8-bit products. They work on tiles of a matrix, which the expression language cannot describe."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowbit.kernels.triton import jit

_ROUNDED_TILE = 64


@triton.jit
def _views(
    matrix: tl.tensor, by_column: tl.tensor, by_row: tl.tensor, rows: tl.tensor, columns: tl.tensor, size: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This instance's rows and columns, and its tile times each kind of factor."""
    row = tl.program_id(0).to(tl.int64) * size + tl.arange(0, size)
    column = tl.program_id(1).to(tl.int64) * size + tl.arange(0, size)
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    across = tl.load(matrix + row[:, None] * columns + column[None, :], inside, 0).to(tl.float32)
    down = across
    if by_column is not None:
        across = across * tl.load(by_column + column, column < columns, 0)[None, :]
    if by_row is not None:
        down = down * tl.load(by_row + row, row < rows, 0)[:, None]
    return row, column, across, down


@triton.jit
def _find_largest(
    matrix: tl.tensor,
    by_column: tl.tensor,
    by_row: tl.tensor,
    largest: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    size: tl.constexpr,
) -> None:
    """`largest` gets the bits of each row's largest magnitude, and then of each column's. As integers, NaN wins."""
    row, column, across, down = _views(matrix, by_column, by_row, rows, columns, size)
    tl.atomic_max(largest + row, tl.max(across.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1), row < rows, "relaxed")
    if by_row is not None:
        bits = tl.max(down.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0)
        tl.atomic_max(largest + rows + column, bits, column < columns, "relaxed")


@triton.jit
def _scales(
    largest: tl.tensor,
    scales: tl.tensor,
    place: tl.tensor,
    is_inside: tl.tensor,
    instance: tl.tensor,
    top: tl.constexpr,
) -> tl.tensor:
    """Returns the inverses of the scales. The first instance to need them stores them."""
    magnitude = tl.load(largest + place, is_inside, 0).to(tl.float32, bitcast=True)
    scale = tl.div_rn(magnitude, tl.full(place.shape, top, tl.float32))
    tl.store(scales + place, scale, is_inside & (instance + 0 * place == 0))
    return tl.where(scale < 1.1754943508222875e-38, 0.0, tl.div_rn(tl.full(place.shape, 1.0, tl.float32), scale))


@triton.jit
def _codes(scaled: tl.tensor, top: tl.constexpr) -> tl.tensor:
    """The arithmetic of `operands.round_to_scales`."""
    scaled = tl.where(tl.abs(scaled) <= 3.4028234663852886e38, scaled, 0.0)
    if top == 127:
        codes = (tl.minimum(tl.maximum(scaled, -top), top) + 12582912.0).to(tl.int32, bitcast=True)
    else:
        magnitude = tl.minimum(tl.abs(scaled), top)
        bits = (magnitude + tl.maximum(magnitude, 0.015625)).to(tl.int32, bitcast=True) - 0x3C800000
        codes = (bits + (bits >> 20 & 1) + 0x7FFFF) >> 20 | (scaled.to(tl.int32, bitcast=True) >> 24 & 0x80)
    return codes.to(tl.int8)


@triton.jit
def _round(
    matrix: tl.tensor,
    by_column: tl.tensor,
    by_row: tl.tensor,
    largest: tl.tensor,
    scales: tl.tensor,
    codes: tl.tensor,
    transposed: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    size: tl.constexpr,
    top: tl.constexpr,
) -> None:
    row, column, across, down = _views(matrix, by_column, by_row, rows, columns, size)
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    rounded = _codes(across * _scales(largest, scales, row, row < rows, tl.program_id(1), top)[:, None], top)
    tl.store(codes + row[:, None] * columns + column[None, :], rounded, inside)
    if by_row is not None:
        inverse = _scales(largest + rows, scales + rows, column, column < columns, tl.program_id(0), top)
        rounded = _codes(down * inverse[None, :], top)
    if transposed is not None:
        tl.store(transposed + column[None, :] * rows + row[:, None], rounded, inside)


@triton.jit
def _multiply(
    left: tl.tensor,
    left_scales: tl.tensor,
    right: tl.tensor,
    right_scales: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inner: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    # Instances go down a band of eight tiles before they go across, so that those at work share operands in the cache.
    per_band = 8 * tl.cdiv(columns, width)
    first, number = tl.program_id(0) // per_band * 8, tl.program_id(0) % per_band
    band = tl.minimum(tl.cdiv(rows, height) - first, 8)
    row = (first + number % band).to(tl.int64) * height + tl.arange(0, height)
    column, step = (number // band).to(tl.int64) * width + tl.arange(0, width), tl.arange(0, depth)
    left += tl.minimum(row, rows - 1)[:, None] * inner + step[None, :]
    right += tl.minimum(column, columns - 1)[None, :] * inner + step[:, None]
    sums = tl.zeros((height, width), tl.int32)
    for start in range(0, inner, depth):
        is_inside = step < inner - start
        across, down = tl.load(left + start, is_inside[None, :], 0), tl.load(right + start, is_inside[:, None], 0)
        sums = tl.dot(across, down, sums, out_dtype=tl.int32)
    values = sums.to(tl.float32) * tl.load(left_scales + row, row < rows)[:, None]
    values *= tl.load(right_scales + column, column < columns)[None, :]
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    tl.store(result + row[:, None] * columns + column[None, :], values.to(result.dtype.element_ty), inside)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    with jit.current(arguments[0].device):
        kernel[grid](*arguments, enable_fp_fusion=False, **options)


def round_both(
    matrix: Tensor, by_column: Tensor | None, by_row: Tensor | None, transposes: bool, top: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the codes as int8, the scales of the rows and then of any columns, and the transposed codes."""
    rows, columns = matrix.shape
    largest = matrix.new_zeros(rows + columns * (by_row is not None), dtype=torch.int32)
    scales, codes = torch.empty_like(largest, dtype=torch.float32), torch.empty_like(matrix, dtype=torch.int8)
    transposed = codes.new_empty(columns, rows) if transposes else None
    grid = triton.cdiv(rows, _ROUNDED_TILE), triton.cdiv(columns, _ROUNDED_TILE)
    given = matrix, by_column, by_row, largest
    launch(_find_largest, grid, *given, rows, columns, _ROUNDED_TILE)
    launch(_round, grid, *given, scales, codes, transposed, rows, columns, _ROUNDED_TILE, top)
    return codes, scales, transposed


def multiply(left: Tensor, left_scales: Tensor, right: Tensor, right_scales: Tensor, dtype: torch.dtype) -> Tensor:
    """`left @ right.T` for contiguous int8 codes. The scales are applied before the sums leave the registers."""
    (rows, inner), columns = left.shape, len(right)
    result = left.new_empty(rows, columns, dtype=dtype)
    is_hopper = left.is_cuda and torch.cuda.get_device_capability(left.device) == (9, 0)  # it has the shared memory
    height, width, depth = (128, 256, 128) if is_hopper else (128, 128, 64)
    grid = (triton.cdiv(rows, height) * triton.cdiv(columns, width),)
    tensors = left, left_scales, right, right_scales, result
    launch(_multiply, grid, *tensors, rows, columns, inner, height, width, depth, num_warps=8, num_stages=3)
    return result
