"""Expressions. Python's operators on an `Expr` compute nothing: they record a graph for a back end to translate."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from lowbit.ir.operations import Kind, Op

UNIFORM = 1 << 62  # the span of a value that is the same for a whole tensor
SIGN_BIT = -(1 << 31)


def _operator(op: Op, *, reflected: bool = False, kind: Kind | None = None) -> Callable[[Expr, Value], Expr]:
    def method(self: Expr, other: Value) -> Expr:
        left, right = same_kind(other, self) if reflected else same_kind(self, other)
        return node(op, kind or self.kind, left, right)

    return method


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """One FP32, int32 or bool value for each run of `span` consecutive elements.

    `==` records a comparison, as it does on tensors. So find a node in a set or a dict, which go by identity, and
    never in a list.
    """

    op: Op
    kind: Kind
    span: int
    args: tuple[Expr, ...] = ()
    detail: Any = None  # each member of `Op` says what it holds

    __add__ = __radd__ = _operator(Op.ADD)
    __mul__ = __rmul__ = _operator(Op.MUL)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, reflected=True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, reflected=True)
    __and__, __or__, __xor__ = _operator(Op.AND), _operator(Op.OR), _operator(Op.XOR)
    __lshift__, __rshift__ = _operator(Op.SHL), _operator(Op.SHR)
    __lt__, __gt__ = _operator(Op.LESS, kind="bool"), _operator(Op.LESS, reflected=True, kind="bool")
    __le__, __ge__ = _operator(Op.AT_MOST, kind="bool"), _operator(Op.AT_MOST, reflected=True, kind="bool")
    __hash__ = object.__hash__

    def __eq__(self, other: Value) -> Expr:  # type: ignore[override]
        return node(Op.EQUAL, "bool", *same_kind(self, other))

    def __ne__(self, other: Value) -> Expr:  # type: ignore[override]
        return ~(self == other)

    def __neg__(self) -> Expr:
        return as_float(as_int(self) ^ SIGN_BIT) if self.kind == "float" else 0 - self

    def __invert__(self) -> Expr:
        return self ^ -1 if self.kind == "int" else self ^ True

    def __abs__(self) -> Expr:
        return as_float(as_int(self) & ~SIGN_BIT)

    def __bool__(self) -> bool:
        raise TypeError("An Expr has no value until its kernel runs. Use where() in place of `if`, and & for `and`.")

    def __repr__(self) -> str:
        return f"<{self.kind} {self.op.value}>"


Value = Expr | float


def node(op: Op, kind: Kind, *args: Expr) -> Expr:
    return Expr(op, kind, min(arg.span for arg in args), args)


def constant(value: float, kind: Kind) -> Expr:
    if kind == "float":  # as a bit pattern, which every back end takes exactly
        return as_float(constant(bits_of(value), "int"))
    return Expr(Op.CONSTANT, kind, UNIFORM, detail=(int(value) - SIGN_BIT) % (1 << 32) + SIGN_BIT)


def bits_of(value: float) -> int:
    return int(struct.unpack("<i", struct.pack("<f", value))[0])


def same_kind(*values: Value) -> list[Expr]:
    """The values as expressions of one kind. A Python int takes the others' kind."""
    if strangers := [value for value in values if not isinstance(value, Expr | int | float)]:
        raise TypeError(f"An Expr combines only with an Expr or a Python number, not with {strangers[0]!r}.")
    kinds: set[Kind] = {value.kind for value in values if isinstance(value, Expr)}
    if any(isinstance(value, float) for value in values):
        kinds.add("float")
    if len(kinds) > 1:
        raise TypeError(f"Cannot mix {sorted(kinds)} values. Convert with to_float(), truncate() or where().")
    kind = kinds.pop() if kinds else "int"
    return [value if isinstance(value, Expr) else constant(value, kind) for value in values]


def as_int(x: Expr) -> Expr:
    """A float's bit pattern."""
    return x.args[0] if x.op is Op.AS_FLOAT else node(Op.AS_INT, "int", x)


def as_float(x: Expr) -> Expr:
    """The float that has this bit pattern."""
    return node(Op.AS_FLOAT, "float", x)


def in_order(roots: Iterable[Expr], stop_at: Callable[[Expr], bool] = lambda _: False) -> list[Expr]:
    """Every node that `roots` need, each after its arguments. The arguments of `stop_at` nodes are left out."""
    ordered: dict[Expr, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:  # without recursion, since a graph may be deeper than Python's stack
        each, is_ready = pending.pop()
        if is_ready:
            ordered[each] = None
        elif each not in ordered:
            pending.append((each, True))
            pending += [] if stop_at(each) else [(arg, False) for arg in reversed(each.args)]
    return list(ordered)


def dependents(ordered: Iterable[Expr], sources: Iterable[Expr]) -> set[Expr]:
    """`sources`, and each of the nodes that needs one of them."""
    found = set(sources)
    for each in ordered:
        if not found.isdisjoint(each.args):
            found.add(each)
    return found
