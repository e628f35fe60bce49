"""The codec for gradients. They live only from a backward pass to the step, so no file ever holds it."""

import math

from lowbit.formats.absmax import SquareRootCodec
from lowbit.formats.codec import Encoded
from lowbit.formats.noise import Rounding
from lowbit.ir import INFINITY_BITS, Expr, magnitude_bits, shortcut, sign_extend, where


class GradientCodec(SquareRootCodec):
    """Rounds without bias down to zero, and keeps infinities apart from NaN.

    A scale may be any float. So multiplying the scales multiplies the values, as clipping and unscaling need.
    """

    version = 2
    top = 126
    infinity_code = 127  # with either sign
    nan_code = -128
    flushes_small_values = False

    def encode(self, value: Expr, block_size: int, rounding: Rounding) -> Encoded:
        code, (scale,), all_finite = super().encode(value, block_size, rounding)
        infinity = where(value < 0.0, -self.infinity_code, self.infinity_code)
        code = shortcut(all_finite, code, where(magnitude_bits(value) == INFINITY_BITS, infinity, code))
        # Zero times infinity is NaN, so an infinity among zeros needs a scale too.
        scale = shortcut(all_finite, scale, where(~all_finite & (scale == 0.0), 1.0, scale))
        return Encoded(code, (scale,), all_finite)

    def read(self, stored_code: Expr, scales: tuple[Expr, ...]) -> Encoded:
        code = sign_extend(stored_code, self.bits)
        return Encoded(code, scales, self.is_level(code))

    def decode(self, encoded: Encoded) -> Expr:
        value = self.level_of(encoded.code) * encoded.scales[0]
        special = where(self.is_nan(encoded.code), math.nan, value * math.inf)
        return shortcut(encoded.ordinary, value, where(self.is_level(encoded.code), value, special))

    def is_level(self, code: Expr) -> Expr:
        return (code > -self.infinity_code) & (code < self.infinity_code)
