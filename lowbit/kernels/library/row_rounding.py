"""Rounds a matrix to 8 bits with one scale for each row, which is the form that 8-bit products take.

A kernel sees a block at a time, and a row may be longer. So one pass finds each block's scale, and another rounds with
the largest of its row.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from lowbit.formats.absmax import SMALLEST_NORMAL, AbsmaxCodec
from lowbit.formats.catalog import weight_encoding
from lowbit.formats.layout import Layout
from lowbit.formats.noise import NEAREST
from lowbit.ir import as_float, as_int, block_max, is_finite, magnitude_bits, minimum, where
from lowbit.kernels.dispatch import run
from lowbit.kernels.job import Job
from lowbit.kernels.packed import Packed, outline
from lowbit.kernels.trace import PackedSlot, Slot, Trace

CODE_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_BLOCK_SIZE = 128


class Rounded(NamedTuple):
    """The matrix `codes * scales[:, None]`. A row with a NaN or an infinity has such a scale, and so is not hidden."""

    codes: Tensor
    scales: Tensor


@torch.no_grad()
def round_rows(source: Tensor | Packed, format: str) -> Rounded:
    """`source` is a matrix. A packed one is never decoded in memory."""
    if isinstance(source, Tensor):
        source = source.contiguous()
    layout = Layout(*source.shape) if isinstance(source, Tensor) else source.layout
    encoding = weight_encoding(format, _BLOCK_SIZE)
    buffers = (torch.empty(shape, dtype=dtype, device=source.device) for _, dtype, shape in outline(encoding, layout))
    target = Packed(encoding, layout, *buffers)
    job = Job(layout, {"target": target, "source": source})
    run(find_scales, job)
    scales = target.scales.amax(1, keepdim=True)
    target.scales.copy_(scales)
    run(round_to_scales, job)
    return Rounded(target.codes.view(CODE_DTYPES[format]), scales.view(-1))


def find_scales(trace: Trace, target: PackedSlot, source: Slot) -> None:
    largest = as_float(block_max(magnitude_bits(source.value), target.block_size))
    target.store_items({"scales": [as_int(largest / cast(AbsmaxCodec, target.codec).largest_level)]})


def round_to_scales(trace: Trace, target: PackedSlot, source: Slot) -> None:
    codec, (scale,) = cast(AbsmaxCodec, target.codec), target.scales
    scaled = source.value * where(scale < SMALLEST_NORMAL, 0.0, 1.0 / scale)
    scaled = where(is_finite(scaled), scaled, 0.0)  # each vendor's NaN would give another code
    target.store_items({"codes": [codec.code_of(minimum(abs(scaled), codec.largest_level), scaled, NEAREST)]})
