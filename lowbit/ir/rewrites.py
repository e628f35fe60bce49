"""Passes that turn a graph into one with the same results. Each is a function from a node to its replacement."""

from collections.abc import Callable, Iterable, Sequence

from lowbit.ir.expr import Expr, bits_of, constant, in_order
from lowbit.ir.functions import ROUNDER
from lowbit.ir.operations import Op

Rewrite = Callable[[Expr], Expr | None]  # None leaves the node as it is


def rewrite(roots: Iterable[Expr], rules: Sequence[Rewrite]) -> dict[Expr, Expr]:
    """What each node becomes. Arguments are rewritten first, and what is written twice is computed once."""
    replacements: dict[Expr, Expr] = {}
    unique: dict[tuple[object, ...], Expr] = {}
    for old in in_order(roots):
        args = tuple(replacements[arg] for arg in old.args)
        span = min(arg.span for arg in args) if args and old.op is not Op.REDUCE else old.span
        new = Expr(old.op, old.kind, span, args, old.detail)
        for rule in rules:
            replacement = rule(new)
            new = new if replacement is None else replacement
        replacements[old] = unique.setdefault((new.op, new.kind, new.span, new.detail, *map(id, new.args)), new)
    return replacements


def take_general_forms(node: Expr) -> Expr | None:
    return node.args[2] if node.op is Op.SHORTCUT else None


def take_simple_forms(node: Expr) -> Expr | None:
    """The result is right only where `guards_of` all hold."""
    return node.args[1] if node.op is Op.SHORTCUT else None


def guards_of(roots: Iterable[Expr]) -> list[Expr]:
    """The guards that the simple forms rely on. Those inside a general form are not among them."""
    guards: dict[Expr, None] = {}
    seen: set[Expr] = set()
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.args[:2] if node.op is Op.SHORTCUT else node.args
            if node.op is Op.SHORTCUT:
                guards[node.args[0]] = None
    return list(guards)


def drop_cast_and_back(node: Expr) -> Expr | None:
    inverse = {Op.AS_INT: Op.AS_FLOAT, Op.AS_FLOAT: Op.AS_INT}.get(node.op)
    return node.args[0].args[0] if inverse and node.args[0].op is inverse else None


def drop_needless_choice(node: Expr) -> Expr | None:
    return node.args[1] if node.op is Op.WHERE and node.args[1] is node.args[2] else None


def keep_rounded_float(node: Expr) -> Expr | None:
    """`to_float(round_to_int(x))` needs no integer in between."""
    if node.op is not Op.TO_FLOAT or node.args[0].op is not Op.SUB:
        return None
    bits, offset = node.args[0].args
    is_rounding = bits.op is Op.AS_INT and offset.op is Op.CONSTANT and offset.detail == bits_of(ROUNDER)
    return bits.args[0] - constant(ROUNDER, "float") if is_rounding else None


def low_bits_of(node: Expr, count: int) -> Expr:
    """An integer with the same `count` low bits, less any work on the higher ones."""
    constant = node.args[-1].detail if node.args and node.args[-1].op is Op.CONSTANT else None
    if node.op is Op.SUB and constant is not None and constant % (1 << count) == 0:
        return low_bits_of(node.args[0], count)
    if node.op is Op.SHR and constant is not None and count + constant <= 32:
        return low_bits_of(node.args[0], count + constant) >> constant
    if node.op is Op.ADD and constant is not None:
        return low_bits_of(node.args[0], count) + constant
    return node


SIMPLIFICATIONS: list[Rewrite] = [drop_cast_and_back, drop_needless_choice, keep_rounded_float]
