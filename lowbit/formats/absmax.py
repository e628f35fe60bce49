"""Codecs for signed values: fixed levels times a scale, which fits the largest level to the largest magnitude."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import torch

from lowbit.formats.codec import Buffer, Codec, Encoded, Items, largest_finite
from lowbit.formats.floats import Minifloat, apply_sign_bit, with_sign_bit
from lowbit.formats.noise import NEAREST, Rounding, fraction_of
from lowbit.ir import (
    ROUNDER,
    Expr,
    Promise,
    as_float,
    constant,
    divide_by_integer,
    fma,
    is_finite,
    magnitude_bits,
    maximum,
    minimum,
    plus,
    reciprocal,
    round_product_to_int,
    round_to_int,
    shortcut,
    sign_extend,
    sqrt,
    to_float,
    truncate,
    where,
    with_sign_of,
)

SMALLEST_NORMAL = 2.0**-126
_ALMOST_LARGEST = 3.402823e38  # leaves room for decoding to round up
_ALMOST_ONE = 1 - 2.0**-21


@dataclass(eq=False, repr=False)
class AbsmaxCodec(Codec):
    name: str
    bits: int

    scale_count = 1
    smallest_level = 1.0  # above zero
    proportional_to_scales = True

    @property
    @abstractmethod
    def nan_code(self) -> int:
        """The code of every non-finite value."""

    @property
    @abstractmethod
    def largest_level(self) -> float: ...

    @abstractmethod
    def code_of(self, magnitude: Expr, sign: Expr, rounding: Rounding) -> Expr:
        """Round a magnitude that is at most the largest level. Without a dither, it may be a last bit more."""

    @abstractmethod
    def level_of(self, code: Expr) -> Expr: ...

    def is_nan(self, code: Expr) -> Expr:
        return code == self.nan_code

    def is_level(self, code: Expr) -> Expr:
        """As a bound on an integer, which is the cheapest guard."""
        return code > self.nan_code

    def encode(self, value: Expr, block_size: int, rounding: Rounding) -> Encoded:
        largest_bits, all_finite = largest_finite(magnitude_bits(value), block_size)
        # After a true division, the decoded maximum gives the same scale again: scales cannot creep.
        scale = divide_by_integer(minimum(as_float(largest_bits), _ALMOST_LARGEST), self.largest_level)
        # A subnormal has no finite reciprocal, so such a block becomes zeros.
        vanishes = scale < SMALLEST_NORMAL
        inverse = reciprocal(scale, Promise.IN_RANGE if self.largest_level > 4 else None)
        code = self._code_under(where(vanishes, 0.0, inverse), value, rounding)
        code = shortcut(all_finite, code, where(is_finite(value), code, self.nan_code))
        return Encoded(code, (where(vanishes, 0.0, scale),), all_finite)

    def encode_under(self, held: Encoded, value: Expr) -> Encoded:
        (scale,) = held.scales
        scaled = where((scale > 0.0) & is_finite(value), value * (1.0 / scale), 0.0)
        return held._replace(code=self.code_of(minimum(abs(scaled), self.largest_level), scaled, NEAREST))

    def _code_under(self, inverse_scale: Expr, value: Expr, rounding: Rounding) -> Expr:
        magnitude = abs(value) * inverse_scale
        if rounding.dither is not None:  # a maximum that is a last bit off the top must not round away from it
            magnitude = where(magnitude > self.largest_level * _ALMOST_ONE, self.largest_level, magnitude)
        return self.code_of(magnitude, value, rounding)

    def read(self, stored_code: Expr, scales: tuple[Expr, ...]) -> Encoded:
        return Encoded(stored_code, scales, self.is_level(stored_code))

    def decode(self, encoded: Encoded) -> Expr:
        value = self.level_of(encoded.code) * encoded.scales[0]
        return shortcut(encoded.ordinary, value, where(self.is_nan(encoded.code), math.nan, value))


class IntegerCodec(AbsmaxCodec):
    """Two's complement codes, whose most negative one is NaN."""

    @property
    def top(self) -> int:
        return (1 << (self.bits - 1)) - 1

    @property
    def nan_code(self) -> int:
        return -self.top - 1

    def read(self, stored_code: Expr, scales: tuple[Expr, ...]) -> Encoded:
        return super().read(sign_extend(stored_code, self.bits), scales)


class LinearCodec(IntegerCodec):
    """Evenly spaced levels."""

    @property
    def largest_level(self) -> float:
        return float(self.top)

    def code_of(self, magnitude: Expr, sign: Expr, rounding: Rounding) -> Expr:
        return self._rounded(with_sign_of(magnitude, sign), rounding)

    def _code_under(self, inverse_scale: Expr, value: Expr, rounding: Rounding) -> Expr:
        return self._rounded(value * inverse_scale, rounding)

    def _rounded(self, position: Expr, rounding: Rounding) -> Expr:
        if rounding.dither is None:
            return round_to_int(position)
        dithered = fma(to_float(rounding.dither), 2.0**-32, position)  # by up to half a level either way
        return round_to_int(where(abs(position) < self.largest_level * _ALMOST_ONE, dithered, position))

    def level_of(self, code: Expr) -> Expr:
        return to_float(code)


class Int12Codec(LinearCodec):
    """A code's high byte is in `codes`, and its four low bits in `low_codes`. So every load is of whole bytes."""

    version = 2

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        _, scales = super().buffers
        return Buffer("codes", torch.uint8, 8), scales, Buffer("low_codes", torch.uint8, 4)

    def to_items(self, encoded: Encoded) -> Items:
        return {**super().to_items(encoded), "codes": [encoded.code >> 4], "low_codes": [encoded.code]}

    def from_items(self, items: Items) -> Encoded:
        code = (sign_extend(items["codes"][0], 8) << 4) + items["low_codes"][0]
        return Encoded(code, (as_float(items["scales"][0]),), self.is_level(code))


class SquareRootCodec(IntegerCodec):
    """Levels at the squares of the integers: fine near zero, where most of a momentum lies."""

    flushes_small_values = True

    @property
    def largest_level(self) -> float:
        return float(self.top**2)

    def code_of(self, magnitude: Expr, sign: Expr, rounding: Rounding) -> Expr:
        if rounding.toward_zero is not None:
            # Roots of sixteenths are at least 2**-12 from each other. The factor moves the boundaries in between two,
            # so a rough root finds the same level. A value up to 1/32 below a level counts as on it.
            root = sqrt(plus(magnitude, ROUNDER / 16) - ROUNDER / 16, Promise.ROUGH)
            factor = with_sign_of(constant(1 + 2.0**-20, "float"), sign)
            return round_product_to_int(where(rounding.toward_zero, root - (0.5 - 2.0**-20), root), factor)
        if rounding.dither is None:
            return round_to_int(with_sign_of(sqrt(magnitude), sign))
        below = to_float(truncate(sqrt(magnitude)))
        threshold = fma(fma(below, 2.0, 1.0), fraction_of(rounding.dither), below * below)
        if rounding.at_most_doubles and self.bits == 4:
            threshold = maximum(threshold, (below + 1.0) * (below + 1.0) * 0.5)
        magnitude = flush_below_half_level(magnitude, 1.0) if self.flushes_small_values else magnitude
        root = where(magnitude > threshold, below + 1.0, below)
        return round_to_int(with_sign_of(root, sign))

    def level_of(self, code: Expr) -> Expr:
        root = to_float(code)
        return root * abs(root)


@dataclass(eq=False, repr=False)
class E4M3Codec(AbsmaxCodec):
    """Codes are `torch.float8_e4m3fn` numbers."""

    flushes_small_values: bool

    magnitudes = Minifloat(mantissa_bits=3, smallest_normal=2.0**-6)
    smallest_level = 2.0**-9
    largest_level = 448.0
    nan_code = 0x7F

    def is_nan(self, code: Expr) -> Expr:
        return (code & 0x7F) == self.nan_code

    def is_level(self, code: Expr) -> Expr:
        return (code & 0x7F) < self.nan_code

    def code_of(self, magnitude: Expr, sign: Expr, rounding: Rounding) -> Expr:
        if rounding.dither is not None and self.flushes_small_values:
            magnitude = flush_below_half_level(magnitude, self.smallest_level)
        return with_sign_bit(self.magnitudes.encode(magnitude, rounding), sign, self.bits)

    def level_of(self, code: Expr) -> Expr:
        return apply_sign_bit(self.magnitudes.decode(code & 0x7F), code, self.bits)


def flush_below_half_level(magnitude: Expr, first_level: float) -> Expr:
    """Zero what is nearer to zero than to the first level.

    Stochastic rounding could lift it by any factor, and an optimizer divides momentum by its true size.
    """
    return where(magnitude < first_level / 2, 0.0, magnitude)
