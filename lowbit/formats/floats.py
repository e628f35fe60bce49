"""Narrow floating-point numbers, in integer arithmetic so that no hardware support is needed."""

from typing import NamedTuple

from lowbit.formats.noise import LEEWAY, Rounding
from lowbit.ir import (
    INFINITY_BITS,
    SIGN_BIT,
    Expr,
    as_float,
    as_int,
    bits_of,
    magnitude_bits,
    maximum,
    minimum,
    shift_in_zeros,
    where,
)


class Minifloat(NamedTuple):
    """The magnitudes of a float type, subnormals included."""

    mantissa_bits: int
    smallest_normal: float

    def encode(self, magnitude: Expr, rounding: Rounding) -> Expr:
        # Doubling the normal range and shifting the subnormal one lines both up with FP32's bit patterns.
        lifted = magnitude + maximum(magnitude, self.smallest_normal)
        return drop_bits(as_int(lifted) - bits_of(self.smallest_normal), 23 - self.mantissa_bits, rounding)

    def decode(self, code: Expr) -> Expr:
        lifted = as_float((code << (23 - self.mantissa_bits)) + bits_of(self.smallest_normal))
        return minimum(lifted - self.smallest_normal, lifted * 0.5)


_HALF = Minifloat(mantissa_bits=10, smallest_normal=2.0**-14)
_HALF_INFINITY = 0x7C00
QUIET_NAN_BITS = 0x7FFFFFFF


def drop_bits(x: Expr, count: int, rounding: Rounding) -> Expr:
    """Shift right, and round. Ties go to even."""
    return (x + _rounding_offset(x, count, rounding)) >> count


def _rounding_offset(x: Expr, count: int, rounding: Rounding) -> Expr:
    if rounding.dither is not None:
        return shift_in_zeros(rounding.dither, 32 - count)
    if rounding.toward_zero is not None:
        return where(rounding.toward_zero, int(LEEWAY * (1 << count)), 1 << (count - 1))
    return ((x >> count) & 1) + ((1 << (count - 1)) - 1)


def with_sign_bit(code: Expr, value: Expr, bits: int) -> Expr:
    return code | ((as_int(value) >> (32 - bits)) & (1 << (bits - 1)))


def apply_sign_bit(magnitude: Expr, code: Expr, bits: int) -> Expr:
    return as_float(as_int(magnitude) | ((code << (32 - bits)) & SIGN_BIT))


def encode_bfloat16(value: Expr, rounding: Rounding) -> Expr:
    bits = as_int(value)
    return where(value == value, bits + _rounding_offset(bits, 16, rounding), QUIET_NAN_BITS) >> 16


def decode_bfloat16(code: Expr) -> Expr:
    return as_float(code << 16)


def encode_float16(value: Expr, rounding: Rounding) -> Expr:
    code = minimum(_HALF.encode(abs(value), rounding), _HALF_INFINITY)
    return with_sign_bit(where(magnitude_bits(value) > INFINITY_BITS, QUIET_NAN_BITS >> 16, code), value, 16)


def decode_float16(code: Expr) -> Expr:
    unsigned = code & 0x7FFF
    non_finite = as_float((unsigned << 13) | INFINITY_BITS)
    return apply_sign_bit(where(unsigned < _HALF_INFINITY, _HALF.decode(unsigned), non_finite), code, 16)
