"""The aten operators that a kernel can run, with aten's own arguments. A bool is 0.0 or 1.0."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from lowbit.ir import Expr, constant, fma, is_finite, sign, sqrt, where

_LARGEST = 3.4028234663852886e38


def _add(x: Expr, y: Expr, alpha: Expr | None = None) -> Expr:
    return x + y if alpha is None else fma(y, alpha, x)


def _addcmul(x: Expr, y: Expr, z: Expr, value: Expr | None = None) -> Expr:
    return fma(y if value is None else value * y, z, x)


def _addcdiv(x: Expr, y: Expr, z: Expr, value: Expr | None = None) -> Expr:
    return x + (y if value is None else value * y) / z


def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    """From the nearer end, so that a weight of 0 or 1 gives that end exactly."""
    is_near_start = abs(weight) < 0.5
    return fma(where(is_near_start, weight, weight - 1.0), end - start, where(is_near_start, start, end))


def _maximum(x: Expr, y: Expr) -> Expr:
    return where((x < y) | (y != y), y, x)


def _minimum(x: Expr, y: Expr) -> Expr:
    return where((y < x) | (y != y), y, x)


def _clamp(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    x = x if min is None else _maximum(x, min)
    return x if max is None else _minimum(x, max)


def _nan_to_num(x: Expr, nan: Expr | None = None, posinf: Expr | None = None, neginf: Expr | None = None) -> Expr:
    defaults = zip((nan, posinf, neginf), (0.0, _LARGEST, -_LARGEST))
    for_nan, high, low = (default if given is None else given for given, default in defaults)
    return where(is_finite(x), x, where(x != x, for_nan, where(x > 0.0, high, low)))


def _compare(compare: Callable[[Expr, Expr], Expr], x: Expr, y: Expr) -> Expr:
    return where(compare(x, y), 1.0, 0.0)


POWERS: dict[float, Callable[[Expr], Expr]] = {
    0.5: sqrt,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -0.5: lambda x: 1.0 / sqrt(x),
    -1: lambda x: 1.0 / x,
    -2: lambda x: 1.0 / (x * x),
}
COMPARISONS = {name: partial(_compare, getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
# Their keywords say only where the result goes, which whoever records them has checked.
FACTORIES: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(["clone", "_to_copy"], lambda x: x),
    **dict.fromkeys(["zeros_like", "empty_like"], lambda _: constant(0.0, "float")),
    "ones_like": lambda _: constant(1.0, "float"),
    "full_like": lambda _, value: value,
}
FORMULAS: dict[str, Callable[..., Any]] = {
    "add": _add,
    "sub": lambda x, y, alpha=None: x - y if alpha is None else fma(y, -alpha, x),
    "rsub": lambda x, y, alpha=None: y - x if alpha is None else fma(x, -alpha, y),
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "sqrt": sqrt,
    "rsqrt": POWERS[-0.5],
    "reciprocal": POWERS[-1],
    "pow": lambda x, exponent: POWERS[exponent](x),
    **dict.fromkeys(["sign", "sgn"], lambda x: where(x == x, sign(x), 0.0)),
    "addcmul": _addcmul,
    "addcdiv": _addcdiv,
    "lerp": _lerp,
    **dict.fromkeys(["maximum", "clamp_min"], _maximum),
    **dict.fromkeys(["minimum", "clamp_max"], _minimum),
    "clamp": _clamp,
    "relu": lambda x: where(x < 0.0, 0.0, x),
    "nan_to_num": _nan_to_num,
    "where": lambda condition, x, y: where(condition != 0.0, x, y),
    "masked_fill": lambda x, mask, value: where(mask != 0.0, value, x),
    "copy": lambda _, source, non_blocking=False: source,
    "fill": lambda _, value: value,
    "zero": lambda _: constant(0.0, "float"),
    **COMPARISONS,
    **FACTORIES,
}
