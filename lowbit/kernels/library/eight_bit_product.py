"""Multiplies two matrices of 8-bit codes with the fastest product that has passed a check."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from lowbit import compat
from lowbit.kernels.backends import backend_for
from lowbit.kernels.library.eight_bit_speed import warn_if_slower
from lowbit.kernels.library.row_rounding import CODE_DTYPES, Rounded
from lowbit.notices import warn_once

Product = Callable[[Rounded, Rounded, torch.dtype], Tensor]

_FORMATS = {dtype: format for format, dtype in CODE_DTYPES.items()}
_MULTIPLE = 16  # CUDA needs this of the inner size and of the result's columns
_FEWEST_ROWS = 32  # and its int8 product needs more than 16 rows
_LONGEST_SUM = 1 << 17  # of products of two int8 codes, that cannot overflow an int32


@torch.no_grad()
def multiply(left: Rounded, right: Rounded, dtype: torch.dtype) -> Tensor:
    """`left @ right.T`. Both have a scale for each of their rows."""
    format, device = _FORMATS[left.codes.dtype], left.codes.device
    product = _product_for(format, device)
    if product is not in_fp32 and compat.has_fast_product(format, device):  # otherwise it has warned already
        warn_if_slower(product, format, left.codes, right.codes, dtype)
    return product(left, right, dtype)


def in_triton(left: Rounded, right: Rounded, dtype: torch.dtype) -> Tensor:
    """For int8, where PyTorch's product would write its sums to memory before they are scaled."""
    from lowbit.kernels.library import eight_bit_triton

    if left.codes.shape[1] > _LONGEST_SUM:
        return in_8_bits(left, right, dtype)
    return eight_bit_triton.multiply(*_padded(left, 0), *_padded(right, 0), dtype)


def in_8_bits(left: Rounded, right: Rounded, dtype: torch.dtype) -> Tensor:
    rows, columns = len(left.codes), len(right.codes)
    left, right = _padded(left, max(_FEWEST_ROWS - rows, 0)), _padded(right, -columns % _MULTIPLE)
    result = (_in_int8 if left.codes.dtype == torch.int8 else _in_fp8)(left, right, dtype)
    # Never a view, which autograd would not let the caller change in place.
    return result if result.shape == (rows, columns) else result[:rows, :columns].clone()


def in_fp32(left: Rounded, right: Rounded, dtype: torch.dtype) -> Tensor:
    """The same numbers on any hardware."""
    with torch.autocast(left.codes.device.type, enabled=False):
        return _scaled(left.codes.float() @ right.codes.float().t(), left, right, dtype)


def _in_int8(left: Rounded, right: Rounded, dtype: torch.dtype) -> Tensor:
    pairs = zip(left.codes.split(_LONGEST_SUM, 1), right.codes.split(_LONGEST_SUM, 1))
    sums = [compat.INT8_PRODUCT(a.contiguous(), b.contiguous().t()) for a, b in pairs]
    return _scaled(sums[0] if len(sums) == 1 else torch.stack(sums).sum(0), left, right, dtype)


def _in_fp8(left: Rounded, right: Rounded, dtype: torch.dtype) -> Tensor:
    # With a scale for each row, BF16 is the one result that every PyTorch gives on CUDA.
    given = torch.float32 if left.codes.is_cpu else torch.bfloat16
    return compat.fp8_product(left.codes, right.codes.t(), left.scales[:, None], right.scales[None], given).to(dtype)


def _scaled(sums: Tensor, left: Rounded, right: Rounded, dtype: torch.dtype) -> Tensor:
    """In two passes, the first of which writes the narrow type. FP16 has too little range to hold a half-scaled sum."""
    values = torch.empty_like(sums, dtype=torch.float32 if dtype == torch.float16 else dtype)
    return torch.mul(sums, left.scales[:, None], out=values).mul_(right.scales).to(dtype)


def _padded(matrix: Rounded, rows: int) -> Rounded:
    codes, columns = matrix.codes, -matrix.codes.shape[1] % _MULTIPLE
    if rows or columns:
        codes = pad(codes.view(torch.uint8), (0, columns, 0, rows)).view(codes.dtype)
    return Rounded(codes.contiguous(), pad(matrix.scales, (0, rows)) if rows else matrix.scales)


@functools.cache
def _product_for(format: str, device: torch.device) -> Product:
    is_fast = compat.has_fast_product(format, device)
    if is_fast and format == "int8" and backend_for(device).name == "triton":
        if not (fault := fault_in(in_triton, format, device)):
            return in_triton
        warn_once(f"lowbit's int8 product fails on {device} ({fault}). PyTorch's takes its place, and is slower.")
    is_emulated = (format, device.type) == ("fp8", "cpu")  # by PyTorch, at a bearable speed
    fault = fault_in(in_8_bits, format, device) if is_fast or is_emulated else None
    if fault or not is_fast:
        warn_once(
            f"lowbit has no fast {format} product on {device}{f' ({fault})' if fault else ''}. It emulates "
            "one, which is slower than the ordinary product. Leave out matmul, or see docs/products.md."
        )
    return in_8_bits if (is_fast or is_emulated) and not fault else in_fp32


def fault_in(product: Product, format: str, device: torch.device) -> str | None:
    """What is wrong with a product, on shapes that need padding and on some that do not."""
    generator = torch.Generator().manual_seed(0)

    def matrix(rows: int, columns: int) -> Rounded:
        codes = torch.randint(-127, 128, (rows, columns), generator=generator, device="cpu").to(CODE_DTYPES[format])
        return Rounded(codes, torch.rand(rows, generator=generator, dtype=torch.float32, device="cpu") + 0.5)

    for rows, inner, columns in ((1, 1, 1), (19, 45, 7), (128, 256, 64)):
        operands = matrix(rows, inner), matrix(columns, inner)
        expected = in_fp32(*operands, torch.float32)
        try:
            left, right = (Rounded(*(part.to(device) for part in each)) for each in operands)
            found = product(left, right, torch.float32).cpu()
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:
            return f"it says: {str(error).partition(chr(10))[0][:200]}"
        # An FP8 product may round to BF16.
        if not (found - expected).abs().max() <= (1e-6 if format == "int8" else 1e-2) * expected.abs().max():
            return "it gives wrong results"
    return None
