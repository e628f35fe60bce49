"""Functions of expressions, beyond Python's operators."""

import math
from collections.abc import Sequence

from lowbit.ir.expr import SIGN_BIT, Expr, Value, as_float, as_int, bits_of, node, same_kind
from lowbit.ir.operations import Op, Promise

INFINITY_BITS = 0x7F800000
ROUNDER = 1.5 * 2**23  # floats of this size have no fraction


def where(condition: Expr, if_true: Value, if_false: Value) -> Expr:
    choices = same_kind(if_true, if_false)
    return node(Op.WHERE, choices[0].kind, condition, *choices)


def shortcut(guard: Expr, simple: Expr, general: Expr) -> Expr:
    """`general`, with a promise that the cheaper `simple` has the same bits wherever `guard` holds.

    A back end may compute the simple forms first, and start again with the general ones if a guard fails.
    """
    return node(Op.SHORTCUT, general.kind, guard, simple, general)


def lookup(table: Sequence[float], index: Expr) -> Expr:
    """`table[index]`, for a table whose length is a power of two. Eight entries fit one vector register."""
    if len(table) > 8:
        half = len(table) // 2
        return where(index < half, lookup(table[:half], index & (half - 1)), lookup(table[half:], index & (half - 1)))
    return Expr(Op.LOOKUP, "float", index.span, (index,), tuple(table))


def fma(x: Value, y: Value, z: Value) -> Expr:
    """`x * y + z`, rounded once."""
    return node(Op.FMA, "float", *same_kind(x, y, z))


def sqrt(x: Expr, promise: Promise | None = None) -> Expr:
    return Expr(Op.SQRT, "float", x.span, (x,), promise)


def reciprocal(x: Expr, promise: Promise | None = None) -> Expr:
    return Expr(Op.DIV, "float", x.span, tuple(same_kind(1.0, x)), promise)


def divide_by_integer(x: Expr, divisor: float) -> Expr:
    """`x / divisor` wherever that is a normal number, without a division (Markstein, 1990)."""
    estimate = x * (1 / divisor)
    return fma(fma(estimate, -divisor, x), 1 / divisor, estimate)


def sign(x: Expr) -> Expr:
    """1 or -1. Zero and NaN stay as they are."""
    return where(x > 0.0, 1.0, where(x < 0.0, -1.0, x))


def round_to_int(x: Expr) -> Expr:
    """The nearest integer, for magnitudes below 2**22."""
    return as_int(x + ROUNDER) - bits_of(ROUNDER)


def round_product_to_int(x: Expr, y: Expr) -> Expr:
    """The nearest integer to the exact product."""
    return as_int(fma(x, y, ROUNDER)) - bits_of(ROUNDER)


def to_float(x: Expr) -> Expr:
    return node(Op.TO_FLOAT, "float", x)


def truncate(x: Expr) -> Expr:
    """Round toward zero. Undefined outside the int32 range, so `where` must discard such results."""
    return node(Op.TRUNCATE, "int", x)


def block_max(x: Expr, block_size: int) -> Expr:
    """The largest integer in each block."""
    return Expr(Op.REDUCE, "int", block_size, (x,), "max")


def block_min(x: Expr, block_size: int) -> Expr:
    return Expr(Op.REDUCE, "int", block_size, (x,), "min")


def block_any(condition: Expr, block_size: int) -> Expr:
    return block_max(where(condition, 1, 0), block_size) > 0


def minimum(x: Expr, limit: Value) -> Expr:
    """A NaN in `x` stays NaN. What a NaN in `limit` gives depends on the device."""
    return node(Op.MIN, x.kind, *same_kind(x, limit))


def maximum(x: Expr, limit: Value) -> Expr:
    """A NaN in `x` stays NaN. What a NaN in `limit` gives depends on the device."""
    return node(Op.MAX, x.kind, *same_kind(x, limit))


def clamp(x: Expr, low: Value, high: Value) -> Expr:
    return minimum(maximum(x, low), high)


def limit_magnitude(x: Expr, limit: Value) -> Expr:
    """`clamp(x, -limit, limit)` for a limit above zero, which is one instruction on recent GPUs."""
    return node(Op.LIMIT, "float", *same_kind(x, limit))


def magnitude_bits(x: Expr) -> Expr:
    return as_int(x) & ~SIGN_BIT


def is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


def with_sign_of(magnitude: Expr, x: Expr) -> Expr:
    return as_float(as_int(magnitude) | (as_int(x) & SIGN_BIT))


def shift_in_zeros(x: Expr, count: int) -> Expr:
    """Shift right without copying the sign."""
    return (x >> count) & ((1 << (32 - count)) - 1)


def sign_extend(x: Expr, bits: int) -> Expr:
    return (x << (32 - bits)) >> (32 - bits)


def plus(product: Expr, addend: Value) -> Expr:
    """`product + addend`, as one `fma` wherever `product` is one."""
    if product.op in (Op.SHORTCUT, Op.WHERE):
        return node(product.op, "float", product.args[0], *(plus(each, addend) for each in product.args[1:]))
    return fma(*product.args, addend) if product.op is Op.MUL else product + addend  # type: ignore[call-arg]


def times(value: Expr, factor: Expr) -> Expr:
    """`value * factor`. Where `value` is a level times a scale, the factor goes into the scale, once for each block."""
    if value.op in (Op.SHORTCUT, Op.WHERE):
        return node(value.op, "float", value.args[0], *(times(each, factor) for each in value.args[1:]))
    is_scaled = value.op is Op.MUL and value.args[1].span > 1
    return value.args[0] * (value.args[1] * factor) if is_scaled else value * factor
