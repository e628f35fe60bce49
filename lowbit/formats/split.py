"""An FP32 number as the nearest BF16 one, and the signed difference of their bit patterns."""

from lowbit.formats.floats import QUIET_NAN_BITS, drop_bits
from lowbit.formats.noise import Rounding
from lowbit.ir import Expr, as_float, as_int, is_finite, where


def split(value: Expr, low_bits: int, rounding: Rounding) -> tuple[Expr, Expr]:
    """The bits to store of both. With 16 `low_bits` nothing is lost. With fewer, `rounding` decides the last one."""
    dropped = 16 - low_bits
    bits = drop_bits(as_int(value), dropped, rounding) << dropped if dropped else as_int(value)
    # Each vendor's NaN has other low bits, and the stored bytes must not depend on the device.
    bits = where(value == value, bits, QUIET_NAN_BITS & -0x10000)
    # Ties go away from zero, because the difference can be -2**15 but not +2**15. It has the number's own low bits.
    return (bits + 0x8000) >> 16, bits >> dropped


def join(high: Expr, low: Expr, low_bits: int) -> Expr:
    """If `high` was replaced since the split, the result still rounds to it."""
    joined = as_float(as_int(high) + (low << (16 - low_bits)))
    return where(is_finite(high) & (joined == joined), joined, high)  # the pattern below a zero's is a NaN
