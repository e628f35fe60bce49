"""The codec for non-negative values, such as second moments.

A float's bit pattern is close to its logarithm, so evenly spaced patterns bound the relative error.
Levels run from the block's smallest positive value to its largest: nothing positive becomes zero.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from lowbit.formats.codec import Codec, Encoded, largest_finite
from lowbit.formats.noise import Rounding, one_to_two
from lowbit.ir import (
    INFINITY_BITS,
    SIGN_BIT,
    Expr,
    Promise,
    as_float,
    as_int,
    block_max,
    block_min,
    fma,
    magnitude_bits,
    maximum,
    minimum,
    reciprocal,
    shortcut,
    to_float,
    truncate,
    where,
)

_OCTAVE = float(1 << 23)
_MARGIN = 2.0**-18  # of a level, which is more than the arithmetic in floats loses
_RARE_SPAN = 32  # in octaves
_FEW_LEVELS = 16  # more coarse levels than this are never far apart


class _Spacing(NamedTuple):
    """The level k steps above the lowest lies `min(k * coarse, k * fine + lead)` bit patterns above it."""

    fine: Expr
    coarse: Expr
    lead: Expr


@dataclass(eq=False, repr=False)
class LogCodec(Codec):
    """Code 0 is zero, 1 to `top` are the levels, and `top + 1` is infinity. The scales are both ends.

    In a block that spans more than `fine_octaves`, the lowest `coarse_levels` stretch to take up the
    excess. A few vanishing values then cost the others no precision, and are still followed.
    """

    name: str
    bits: int
    top: int
    fine_octaves: int
    coarse_levels: int

    scale_count = 2
    holds_negatives = False

    def encode(self, value: Expr, block_size: int, rounding: Rounding) -> Encoded:
        smallest = block_min(as_int(value), block_size)
        positive = smallest > 0
        bits = shortcut(positive, as_int(value), magnitude_bits(value))
        high, all_finite = largest_finite(bits, block_size)
        # Subtracting from the sign bit reverses the order of positive patterns, and leaves zero last.
        smallest_nonzero = SIGN_BIT - block_max(SIGN_BIT - bits, block_size)
        low = minimum(shortcut(positive, smallest, smallest_nonzero), high)
        spacing = self._spacing(low, high)

        level = truncate(self._position(bits, low, spacing, rounding))
        # The maximum must stay, or the decoded values would get other levels when they are encoded again.
        has_wide_gaps = (high - low > 2 * self.top) | (high == low)
        level = shortcut(has_wide_gaps, maximum(bits + (self.top - high), level), where(bits == high, self.top, level))

        ordinary = positive & all_finite
        code = shortcut(ordinary, level, where(bits == 0, 0, where(bits < INFINITY_BITS, level, self.top + 1)))
        return Encoded(code, (as_float(low), as_float(high)), ordinary)

    def read(self, stored_code: Expr, scales: tuple[Expr, ...]) -> Encoded:
        return Encoded(stored_code, scales, (stored_code > 0) & (stored_code < self.top + 1))

    def decode(self, encoded: Encoded) -> Expr:
        code = encoded.code
        low, high = (as_int(scale) for scale in encoded.scales)
        spacing = self._spacing(low, high)
        # A little under a half, so that code 1 gives exactly `low` however the subtraction rounds.
        height = fma(to_float(code), spacing.coarse, 0.499 - spacing.coarse)
        either = minimum(height, fma(to_float(code), spacing.fine, spacing.lead + (0.499 - spacing.fine)))
        level = as_float(minimum(low + truncate(self._if_even(spacing, height, either)), high))
        return shortcut(encoded.ordinary, level, where(code == 0, 0.0, where(code > self.top, math.inf, level)))

    def _position(self, bits: Expr, low: Expr, spacing: _Spacing, rounding: Rounding) -> Expr:
        """The code, before it is rounded down."""
        offset = 1.5 if rounding.dither is None else one_to_two(rounding.dither)
        per_fine, per_coarse = (reciprocal(gap, Promise.IN_RANGE) for gap in (spacing.fine, spacing.coarse))
        if not rounding.is_under_root or rounding.dither is None or self.coarse_levels > _FEW_LEVELS:
            height = to_float(bits - low)
            coarse = fma(height, per_coarse, offset)
            return self._if_even(spacing, coarse, maximum(coarse, fma(height - spacing.lead, per_fine, offset)))
        # Beside an outlier, levels are many octaves apart. An average that is rounded without bias in its logarithm
        # then ends up too large under 1/√v. Without bias in its fourth root, steps keep their length. A parabola is
        # close enough to that root. Its ends stay inside 1 and 2, so that the minimum keeps its level.
        bend = minimum((spacing.coarse - spacing.fine) * (math.log(2) / 8 / _OCTAVE), 1.0)
        start = fma(spacing.lead, per_coarse, fma(bend, 2.0, 3 * _MARGIN))
        bent = fma(offset, fma(offset, bend, fma(bend, -3.0, 1 - 2 * _MARGIN)), start)
        height = to_float(bits - (low + truncate(spacing.lead)))  # measuring from the lead saves a subtraction
        return maximum(fma(height, per_coarse, bent), fma(height, per_fine, offset))

    def _spacing(self, low: Expr, high: Expr) -> _Spacing:
        # Rounded up, so that the top level reaches `high` whatever the arithmetic in floats loses.
        span = to_float(maximum(high - low, 1)) * (1 + 2.0**-20)
        fine_span = minimum(span, self.fine_octaves * _OCTAVE)
        fine, lead = fine_span * (1 / (self.top - 1)), span - fine_span
        return _Spacing(fine, fine + lead * (1 / self.coarse_levels), lead)

    def _if_even(self, spacing: _Spacing, even: Expr, general: Expr) -> Expr:
        # A shortcut pays only if its guard nearly always holds.
        return shortcut(spacing.lead == 0.0, even, general) if self.fine_octaves >= _RARE_SPAN else general
