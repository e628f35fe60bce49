"""The language in which codecs and update rules are written once, for all back ends."""

from lowbit.ir.expr import SIGN_BIT, UNIFORM, Expr, Value, as_float, as_int, bits_of, constant, in_order, same_kind
from lowbit.ir.functions import (
    INFINITY_BITS,
    ROUNDER,
    block_any,
    block_max,
    block_min,
    block_sum,
    clamp,
    fma,
    is_finite,
    lookup,
    magnitude_bits,
    maximum,
    minimum,
    plus,
    reciprocal,
    round_to_int,
    shift_in_zeros,
    shortcut,
    sign,
    sign_extend,
    sqrt,
    times,
    to_float,
    truncate,
    where,
    with_sign_of,
)
from lowbit.ir.operations import NEUTRAL, Op, Promise
