"""The arithmetic in which codecs and update rules are written.

Operators on an `Expr` record a graph, which each back end in `lowbit.kernels` translates. There are
only exactly rounded FP32 operations and wrapping 32-bit integer ones, so all back ends give the same bits.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["float", "int", "bool"]

UNIFORM = 1 << 62  # the span of a value that is the same for a whole tensor
SIGN_BIT = -(1 << 31)
INFINITY_BITS = 0x7F800000
NEUTRAL = {"max": SIGN_BIT, "min": ~SIGN_BIT, "sum": 0}  # what each reduction ignores
_ROUNDER = 1.5 * 2**23  # floats of this size have no fraction


def _operator(op: str, *, reflected: bool = False, kind: Kind | None = None) -> Callable[[Expr, Value], Expr]:
    def method(self: Expr, other: Value) -> Expr:
        left, right = _same_kind(other, self) if reflected else _same_kind(self, other)
        return _node(op, kind or self.kind, left, right)

    return method


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """One value for each run of `span` consecutive elements."""

    op: str
    kind: Kind
    span: int
    args: tuple[Expr, ...] = ()
    detail: Any = None

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("less", kind="bool"), _operator("less", reflected=True, kind="bool")

    def __neg__(self) -> Expr:
        return as_float(as_int(self) ^ SIGN_BIT) if self.kind == "float" else 0 - self

    def __invert__(self) -> Expr:
        return self ^ -1 if self.kind == "int" else self ^ True

    def __abs__(self) -> Expr:
        return as_float(magnitude_bits(self))

    def __bool__(self) -> bool:
        raise TypeError("An Expr has no value until its kernel runs. Use where() in place of `if`.")


Value = Expr | float


def constant(value: float, kind: Kind) -> Expr:
    if kind == "float":
        return as_float(constant(bits_of(value), "int"))
    return Expr("constant", kind, UNIFORM, detail=(int(value) - SIGN_BIT) % (1 << 32) + SIGN_BIT)


def bits_of(value: float) -> int:
    return int(struct.unpack("<i", struct.pack("<f", value))[0])


def _node(op: str, kind: Kind, *args: Expr) -> Expr:
    return Expr(op, kind, min(arg.span for arg in args), args)


def _same_kind(*values: Value) -> list[Expr]:
    kinds: set[Kind] = {value.kind for value in values if isinstance(value, Expr)}
    if any(isinstance(value, float) for value in values):
        kinds.add("float")
    if len(kinds) > 1:
        raise TypeError(f"Cannot mix {sorted(kinds)} values. Convert with to_float() or truncate().")
    kind = kinds.pop() if kinds else "int"
    return [value if isinstance(value, Expr) else constant(value, kind) for value in values]


def equal(left: Value, right: Value) -> Expr:
    return _node("equal", "bool", *_same_kind(left, right))


def where(condition: Expr, if_true: Value, if_false: Value) -> Expr:
    choices = _same_kind(if_true, if_false)
    return _node("where", choices[0].kind, condition, *choices)


def shortcut(guard: Expr, simple: Expr, general: Expr) -> Expr:
    """`general`, with a promise that the cheaper `simple` has the same bits wherever `guard` holds.

    A back end may compute the simple forms first, and start again with the general ones if a guard fails.
    """
    return _node("shortcut", general.kind, guard, simple, general)


def lookup(table: Sequence[float], index: Expr) -> Expr:
    """`table[index]`, for a table whose length is a power of two. Eight entries fit one vector register."""
    if len(table) > 8:
        half = len(table) // 2
        return where(index < half, lookup(table[:half], index & (half - 1)), lookup(table[half:], index & (half - 1)))
    return Expr("lookup", "float", index.span, (index,), tuple(table))


def fma(x: Value, y: Value, z: Value) -> Expr:
    """`x * y + z`, rounded once."""
    return _node("fma", "float", *_same_kind(x, y, z))


def sqrt(x: Expr) -> Expr:
    return _node("sqrt", "float", x)


def round_to_int(x: Expr) -> Expr:
    """The nearest integer, for magnitudes below 2**22."""
    return as_int(x + _ROUNDER) - bits_of(_ROUNDER)


def as_int(x: Expr) -> Expr:
    """A float's bit pattern."""
    return x.args[0] if x.op == "as_float" else _node("as_int", "int", x)


def as_float(x: Expr) -> Expr:
    """The float that has this bit pattern."""
    return _node("as_float", "float", x)


def to_float(x: Expr) -> Expr:
    return _node("to_float", "float", x)


def truncate(x: Expr) -> Expr:
    """Round toward zero. Undefined outside the int32 range, so `where` must discard such results."""
    return _node("truncate", "int", x)


def block_max(x: Expr, block_size: int) -> Expr:
    """The largest integer in each block."""
    return Expr("reduce", "int", block_size, (x,), "max")


def block_min(x: Expr, block_size: int) -> Expr:
    return Expr("reduce", "int", block_size, (x,), "min")


def block_sum(x: Expr, block_size: int) -> Expr:
    return Expr("reduce", "int", block_size, (x,), "sum")


def block_any(condition: Expr, block_size: int) -> Expr:
    return block_max(where(condition, 1, 0), block_size) > 0


def minimum(x: Expr, limit: Value) -> Expr:
    """A NaN in `x` stays NaN."""
    return where(x > limit, limit, x)


def maximum(x: Expr, limit: Value) -> Expr:
    """A NaN in `x` stays NaN."""
    return where(x < limit, limit, x)


def clamp(x: Expr, low: Value, high: Value) -> Expr:
    return minimum(maximum(x, low), high)


def magnitude_bits(x: Expr) -> Expr:
    return as_int(x) & ~SIGN_BIT


def is_finite(x: Expr) -> Expr:
    return magnitude_bits(x) < INFINITY_BITS


def with_sign_of(magnitude: Expr, x: Expr) -> Expr:
    return as_float(as_int(magnitude) | (as_int(x) & SIGN_BIT))


def shift_in_zeros(x: Expr, count: int) -> Expr:
    """Shift right without copying the sign."""
    return (x >> count) & ((1 << (32 - count)) - 1)


def sign_extend(x: Expr, bits: int) -> Expr:
    return (x << (32 - bits)) >> (32 - bits)


def in_order(roots: Iterable[Expr], stop_at: Callable[[Expr], bool] = lambda _: False) -> list[Expr]:
    """Every node that `roots` need, each after its arguments. The arguments of `stop_at` nodes are left out."""
    ordered: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in ordered:
            for arg in () if stop_at(node) else node.args:
                visit(arg)
            ordered[node] = None

    for root in roots:
        visit(root)
    return list(ordered)
