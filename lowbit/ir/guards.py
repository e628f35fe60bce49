"""The form in which a back end checks guards with the least work."""

from collections.abc import Iterable
from typing import NamedTuple

from lowbit.ir.expr import Expr
from lowbit.ir.operations import Op


class Bound(NamedTuple):
    """The "max" of an integer for each element is below `limit`, or its "min" above.

    Following an extreme takes one operation for an element or less, where a comparison and its `&` take two.
    """

    value: Expr
    how: str
    limit: int


def split_guards(guards: Iterable[Expr]) -> tuple[list[Bound], list[Expr]]:
    """The bounds and the other conditions that together say the same."""
    bounds: list[Bound] = []
    others: dict[Expr, None] = {}
    pending = list(guards)
    while pending:
        guard = pending.pop()
        if guard.op is Op.AND:
            pending += guard.args
        elif guard.op is Op.LESS and guard.span == 1 and guard.args[0].op is Op.CONSTANT:
            bounds.append(Bound(guard.args[1], "min", guard.args[0].detail))
        elif guard.op is Op.LESS and guard.span == 1 and guard.args[1].op is Op.CONSTANT:
            bounds.append(Bound(guard.args[0], "max", guard.args[1].detail))
        else:
            others[guard] = None
    return list({(id(each.value), *each[1:]): each for each in bounds}.values()), list(others)
