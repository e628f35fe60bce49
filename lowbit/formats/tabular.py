"""4-bit weight codecs, whose sixteen codes are all numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from lowbit.formats.absmax import AbsmaxCodec
from lowbit.formats.codec import Encoded
from lowbit.formats.floats import Minifloat, apply_sign_bit, with_sign_bit
from lowbit.formats.noise import Rounding, fraction_of
from lowbit.ir import Expr, fma, lookup, where, with_sign_of

# Quantiles of the normal distribution, from QLoRA (Dettmers et al., 2023), appendix E.
NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


@dataclass(eq=False, repr=False)
class FullCodec(AbsmaxCodec):
    """With no code to spare for it, a non-finite value turns its block's scale into NaN. It is never hidden."""

    @property
    def nan_code(self) -> int:
        return 0

    def encode(self, value: Expr, block_size: int, rounding: Rounding) -> Encoded:
        code, (scale,), all_finite = super().encode(value, block_size, rounding)
        return Encoded(code, (where(all_finite, scale, math.nan),), all_finite)

    def read(self, stored_code: Expr, scales: tuple[Expr, ...]) -> Encoded:
        return Encoded(stored_code, scales, scales[0] > 0.0)

    def decode(self, encoded: Encoded) -> Expr:
        return self.level_of(encoded.code) * encoded.scales[0]


class E2M1Codec(FullCodec):
    """The FP4 of the OCP microscaling formats: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with a sign."""

    magnitudes = Minifloat(mantissa_bits=1, smallest_normal=1.0)
    largest_level = 6.0

    def code_of(self, magnitude: Expr, sign: Expr, rounding: Rounding) -> Expr:
        return with_sign_bit(self.magnitudes.encode(magnitude, rounding), sign, self.bits)

    def level_of(self, code: Expr) -> Expr:
        return apply_sign_bit(self.magnitudes.decode(code & 7), code, self.bits)


class NF4Codec(FullCodec):
    largest_level = 1.0

    def code_of(self, magnitude: Expr, sign: Expr, rounding: Rounding) -> Expr:
        value = with_sign_of(magnitude, sign)
        if rounding.dither is None:
            return count_below(value, [(low + high) / 2 for low, high in pairwise(NF4_LEVELS)])
        below = count_below(value, NF4_LEVELS[1:])
        gaps = [*(high - low for low, high in pairwise(NF4_LEVELS)), math.inf]
        threshold = fma(fraction_of(rounding.dither), lookup(gaps, below), self.level_of(below))
        return below + where(value > threshold, 1, 0)

    def level_of(self, code: Expr) -> Expr:
        return lookup(NF4_LEVELS, code)


def count_below(value: Expr, bounds: Sequence[float]) -> Expr:
    """How many of fifteen sorted bounds `value` exceeds, by binary search."""
    found = where(value > bounds[7], 1, 0)
    for stride in (8, 4, 2):
        found = found + found + where(value > lookup(bounds[stride // 2 - 1 :: stride], found), 1, 0)
    return found
