"""Rounds a matrix for two products at once: one that sums along its rows, and one that sums down its columns."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lowbit.kernels.backends import backend_for
from lowbit.kernels.library.row_rounding import CODE_DTYPES, round_rows
from lowbit.kernels.trial import on_trial

_LARGEST_LEVELS = {"int8": 127.0, "fp8": 448.0}


class BothLayouts(NamedTuple):
    codes: Tensor
    scales: Tensor  # of the rows, and then of the columns if those have their own
    transposed: Tensor  # empty unless it was asked for


Rounder = Callable[[Tensor, Tensor | None, Tensor | None, bool, str], BothLayouts]


@torch.no_grad()
def round_both(
    matrix: Tensor, by_column: Tensor | None, by_row: Tensor | None, transposes: bool, format: str
) -> BothLayouts:
    """Rounds the rows of `matrix * by_column`.

    `transposed` has the same codes, or with `by_row` the rounded rows of `(matrix * by_row[:, None]).T`.
    """
    has_triton = backend_for(matrix.device).name == "triton"
    rounder = _checked_rounder(matrix.device, matrix.dtype, format) if has_triton else one_by_one
    return rounder(matrix.contiguous(), by_column, by_row, transposes, format)


def one_by_one(
    matrix: Tensor, by_column: Tensor | None, by_row: Tensor | None, transposes: bool, format: str
) -> BothLayouts:
    codes, scales = round_rows(matrix if by_column is None else matrix * by_column, format)
    if by_row is None:
        return BothLayouts(codes, scales, transposed(codes) if transposes else codes.new_empty(0))
    columns = round_rows(matrix.t() * by_row, format)
    return BothLayouts(codes, torch.cat([scales, columns.scales]), columns.codes)


def in_one_pass(
    matrix: Tensor, by_column: Tensor | None, by_row: Tensor | None, transposes: bool, format: str
) -> BothLayouts:
    """After one that finds the scales."""
    from lowbit.kernels.library import eight_bit_triton

    codes, scales, other = eight_bit_triton.round_both(matrix, by_column, by_row, transposes, _LARGEST_LEVELS[format])
    dtype = CODE_DTYPES[format]
    return BothLayouts(codes.view(dtype), scales, (codes.new_empty(0) if other is None else other).view(dtype))


def transposed(codes: Tensor) -> Tensor:
    return codes.view(torch.int8).t().clone(memory_format=torch.contiguous_format).view(codes.dtype)


@functools.cache
def _checked_rounder(device: torch.device, dtype: torch.dtype, format: str) -> Rounder:
    generator = torch.Generator().manual_seed(0)
    matrix, factors = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)
        for shape in ((80, 144), (144,))
    )
    matrix[3], matrix[5, 7] = 0, torch.inf

    def is_right(rounder: Rounder) -> bool:
        for by_column, by_row in ((None, None), (factors, factors[:80])):
            found, wanted = (x(matrix.to(dtype), by_column, by_row, True, format) for x in (rounder, one_by_one))
            if not all(x.view(torch.int8).equal(y.view(torch.int8)) for x, y in zip(found, wanted)):
                return False
        return True

    return on_trial("matmul", device, lambda: in_one_pass, is_right) or one_by_one
