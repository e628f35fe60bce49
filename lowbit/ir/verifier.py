"""Finds mistakes in a graph before a back end does, where they would be crashes or wrong bits."""

from collections.abc import Iterable

from lowbit.ir.expr import Expr, in_order
from lowbit.ir.operations import NEUTRAL, SIGNATURES, Op
from lowbit.ir.printer import show

_LINES_SHOWN = 8


def verify(roots: Iterable[Expr]) -> None:
    for node in in_order(roots):
        if fault := _fault_in(node):
            context = "\n".join(show({"here": node}).splitlines()[-_LINES_SHOWN:])
            raise TypeError(f"This {node.op.value} {fault}:\n{context}")


def _fault_in(node: Expr) -> str | None:
    signature = " ".join([*(arg.kind for arg in node.args), "->", node.kind])
    if signature not in SIGNATURES[node.op]:
        return f"is `{signature}`, and has to be `{'` or `'.join(SIGNATURES[node.op])}`"
    if node.op is Op.REDUCE:
        is_valid = node.detail in NEUTRAL and node.args[0].span == 1 and node.span > 1 and node.span.bit_count() == 1
        return None if is_valid else "has to take a value for each element, in blocks of a power of two"
    if node.args and node.span != min(arg.span for arg in node.args):
        return "does not have the smallest span of its arguments"
    if node.op in (Op.SHL, Op.SHR) and not (node.args[1].op is Op.CONSTANT and 0 <= node.args[1].detail < 32):
        return "has to shift by a constant from 0 to 31"
    if node.op is Op.LOOKUP and len(node.detail) not in (2, 4, 8):
        return "needs a table whose length is a power of two"
    return None
