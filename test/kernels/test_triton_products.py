"""The Triton kernels of 8-bit products: on a GPU, or with TRITON_INTERPRET=1."""

import pytest
import torch
from helpers import assert_same

pytest.importorskip("triton", minversion="3.6")

from lowbit.kernels.library import (
    both_layouts,  # noqa: E402
    eight_bit_product,  # noqa: E402
)
from lowbit.kernels.library.row_rounding import Rounded  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("format", ["int8", "fp8"])
@pytest.mark.parametrize(("shape", "dtype"), [((1, 1), torch.float32), ((70, 131), torch.float16), ((64, 128), None)])
@pytest.mark.parametrize("wanted", ["", "transposed", "columns", "rows transposed", "columns rows transposed"])
def test_one_pass_gives_the_bits_of_rounding_each_layout_alone(format, shape, dtype, wanted):
    matrix = (torch.randn(shape) * torch.logspace(-4, 2, shape[1])).to(dtype or torch.bfloat16)
    if shape[0] > 9:
        matrix[2], matrix[5, 7], matrix[9, 100] = 0, torch.inf, torch.nan
    factors = [torch.rand(size) if name in wanted else None for name, size in zip(("columns", "rows"), shape[::-1])]
    expected = both_layouts.one_by_one(matrix, *factors, "transposed" in wanted, format)
    given = (x if x is None else x.to(DEVICE) for x in (matrix, *factors))
    found = both_layouts.in_one_pass(*given, "transposed" in wanted, format)
    assert_same([x.float() for x in found], [x.float() for x in expected])


@pytest.mark.parametrize("sizes", [(1, 1, 1), (130, 200, 77), (1200, 64, 260)])
def test_the_product_scales_exact_sums(sizes):
    left, right = (
        Rounded(torch.randint(-127, 128, (rows, sizes[1]), dtype=torch.int8), torch.rand(rows)) for rows in sizes[::2]
    )
    expected = (left.codes.double() @ right.codes.double().t()).float() * left.scales[:, None] * right.scales
    on_device = (Rounded(*(part.to(DEVICE) for part in each)) for each in (left, right))
    assert_same(eight_bit_product.in_triton(*on_device, torch.float32), expected)
