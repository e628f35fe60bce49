"""An FP32 number as the nearest BF16 one, and the signed difference of their bit patterns."""

from lowbit.formats.floats import drop_bits
from lowbit.formats.noise import Rounding
from lowbit.ir import Expr, as_float, as_int, is_finite, magnitude_bits, where


def split(value: Expr, low_bits: int, rounding: Rounding) -> tuple[Expr, Expr]:
    """With 16 `low_bits` nothing is lost. With fewer, `rounding` decides the last one."""
    dropped = 16 - low_bits
    bits = drop_bits(as_int(value), dropped, rounding) << dropped if dropped else as_int(value)
    # Ties go away from zero, because the difference can be -2**15 but not +2**15.
    high = (bits + 0x8000) & -0x10000
    # Each vendor's NaN has other low bits, and the stored bytes must not depend on the device.
    return where(is_finite(value), as_float(high), value), where(is_finite(value), (bits - high) >> dropped, 0)


def join(high: Expr, low: Expr, low_bits: int) -> Expr:
    """If `high` was replaced since the split, the result still rounds to it."""
    difference = low << (16 - low_bits)
    is_number = is_finite(high) & (magnitude_bits(high) + difference > 0)
    return where(is_number, as_float(as_int(high) + difference), high)
