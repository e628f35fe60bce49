"""The steps of an 8-bit product as operators of their own, so that `torch.compile` can put them in its graphs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import CODECS
from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout
from lowbit.formats.schemes import scheme_of
from lowbit.kernels.custom_ops import call_number, define
from lowbit.kernels.library.both_layouts import round_both
from lowbit.kernels.library.eight_bit_product import multiply
from lowbit.kernels.library.row_rounding import CODE_DTYPES, Rounded, round_rows
from lowbit.kernels.packed import Packed
from lowbit.tensor.quantized import QuantizedTensor

_ELEMENTS = {"int8": "int8", "fp8": "e4m3"}


def _empty(like: Tensor, columns: int, format: str) -> Rounded:
    rows = like.shape[0]
    return Rounded(like.new_empty(rows, columns, dtype=CODE_DTYPES[format]), like.new_empty(rows, dtype=torch.float32))


def _empty_layouts(matrix: Tensor, _: Any, by_row: Tensor | None, transposes: bool, format: str) -> tuple[Tensor, ...]:
    (rows, columns), (codes, scales) = matrix.shape, _empty(matrix, matrix.shape[1], format)
    scales = scales if by_row is None else scales.new_empty(rows + columns)
    return codes, scales, codes.new_empty((columns, rows) if transposes else (0,))


def _round_packed(buffers: Sequence[Tensor], columns: int, format: str, codec: str, size: int, call: int) -> Rounded:
    return round_rows(Packed(Encoding(CODECS[codec], size), Layout(len(buffers[0]), columns), *buffers), format)


define(
    "round_rows(Tensor matrix, str format) -> (Tensor, Tensor)",
    round_rows,
    lambda matrix, format: _empty(matrix, matrix.shape[1], format),
)
define(
    "round_packed(Tensor[] buffers, int columns, str format, str codec, int block_size, int call) -> (Tensor, Tensor)",
    _round_packed,
    lambda buffers, columns, format, *_: _empty(buffers[0], columns, format),
)
define(
    "round_both(Tensor matrix, Tensor? by_column, Tensor? by_row, bool transposes, str format)"
    " -> (Tensor, Tensor, Tensor)",
    round_both,
    _empty_layouts,
)
define(
    "multiply(Tensor left, Tensor left_scales, Tensor right, Tensor right_scales, ScalarType dtype) -> Tensor",
    lambda a, a_scales, b, b_scales, dtype: multiply(Rounded(a, a_scales), Rounded(b, b_scales), dtype),
    lambda a, a_scales, b, b_scales, dtype: a.new_empty(a.shape[0], b.shape[0], dtype=dtype),
)


def round_quantized(op: compat.Op, weight: QuantizedTensor, format: str) -> Any:
    """Codes with one scale for each row, or for the tensor, go to the product as they are."""
    packed = weight._packed
    if packed is None or packed.layout != tuple(weight.shape) or packed.encoding.transposed:
        return op(weight.dequantize(torch.float32), format)
    packed, (codec, block_size, _) = weight._served_blocks(), packed.encoding
    element, _, (_, width), has_zero_point = scheme_of(weight._storage)
    has_row_scales = getattr(codec, "is_shared", False) and not 0 < width < packed.layout.columns
    if has_row_scales and element == _ELEMENTS[format] and not has_zero_point and packed.scales.is_floating_point():
        return packed.codes.view(CODE_DTYPES[format]), packed.scales[:, 0, 0].to(torch.float32, copy=True)
    call = call_number() if compat.is_traced(packed.codes) else 0
    return torch.ops.lowbit.round_packed(packed.buffers, packed.layout.columns, format, codec.name, block_size, call)


HANDLERS: dict[compat.Op, Callable[..., Any]] = {torch.ops.lowbit.round_rows.default: round_quantized}
