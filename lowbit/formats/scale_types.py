"""The number types in which published formats store their scales."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from lowbit.formats import floats
from lowbit.formats.noise import NEAREST
from lowbit.ir import Expr, as_float, as_int, maximum, minimum, where


class ScaleType(NamedTuple):
    name: str
    dtype: torch.dtype  # of its buffer
    nan_code: int
    last_code: int  # the largest finite number's
    encode: Callable[[Expr], Expr]  # to the nearest code, or the one below
    decode_finite: Callable[[Expr], Expr]

    def decode(self, code: Expr) -> Expr:
        return where(code > self.last_code, math.nan, self.decode_finite(code))

    def code_for(self, wanted: Expr, least: Expr) -> Expr:
        """Near to `wanted`, and not below `least`."""
        below = minimum(self.encode(least), self.last_code)
        above = below + where(self.decode_finite(below) < least, 1, 0)
        return minimum(maximum(self.encode(wanted), above), self.last_code)


# E4M3 with one more exponent bit in place of the sign. Codes above 126 last only until the tensor's scale has grown.
_E5M3 = floats.Minifloat(mantissa_bits=3, smallest_normal=2.0**-6)
LAST_E4M3_CODE = 126

SCALE_TYPES = {
    each.name: each
    for each in (
        ScaleType("fp32", torch.float32, 0x7FC00000, 0x7F7FFFFF, as_int, as_float),
        ScaleType(
            "bf16", torch.bfloat16, 0x7FC0, 0x7F7F, lambda x: floats.encode_bfloat16(x, NEAREST), floats.decode_bfloat16
        ),
        ScaleType(
            "fp16", torch.float16, 0x7E00, 0x7BFF, lambda x: floats.encode_float16(x, NEAREST), floats.decode_float16
        ),
        ScaleType(
            "e8m0", torch.uint8, 255, 254, lambda x: as_int(x) >> 23, lambda c: as_float(maximum(c << 23, 1 << 22))
        ),
        # NVFP4's. A scale for the tensor multiplies the first, and divides the second.
        ScaleType("e4m3", torch.uint8, 255, 254, lambda x: _E5M3.encode(x, NEAREST), _E5M3.decode),
        ScaleType("e4m3-over", torch.uint8, 255, 254, lambda x: _E5M3.encode(x, NEAREST), _E5M3.decode),
    )
}
FLOAT_SCALES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
TWO_LEVEL_SCALES = ("e4m3", "e4m3-over")
