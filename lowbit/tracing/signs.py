"""Which state a recorded step keeps from going negative. A wrong answer costs time, and changes no bit."""

from collections.abc import Mapping

from lowbit.ir import SIGN_BIT, Expr, Op, in_order
from lowbit.kernels.trace import Slot


def non_negative_inputs(results: Mapping[str, Expr], slots: Mapping[str, Slot]) -> set[str]:
    """The largest set of state that stays non-negative if all of it starts so. Scalars are taken to be positive."""
    names = results.keys() - {"weight", "grad"}
    while True:
        known = _non_negative(results, {slot.value: name in names for name, slot in slots.items()})
        kept = {name for name in names if known[results[name]]}
        if kept == names:
            return kept
        names = kept


def _non_negative(results: Mapping[str, Expr], given: Mapping[Expr, bool]) -> dict[Expr, bool]:
    known = dict(given)
    for node in in_order(results.values(), given.__contains__):
        if node not in known:
            known[node] = _follows(node, known)
    return known


def _follows(node: Expr, known: Mapping[Expr, bool]) -> bool:
    args = node.args
    match node.op:
        case Op.CONSTANT:
            return node.detail >= 0
        case Op.SCALAR | Op.SQRT:
            return True
        case Op.AND:
            return args[1].op is Op.CONSTANT and args[1].detail == ~SIGN_BIT
        case Op.ADD | Op.DIV | Op.AS_FLOAT | Op.AS_INT:
            return all(known[each] for each in args)
        case Op.WHERE:
            return known[args[1]] and known[args[2]]
        case Op.MUL:
            return _product_is_non_negative(*args, known=known)
        case Op.FMA if args[1].op is Op.SUB and args[2].op is Op.WHERE:  # a lerp
            return all(known[each] for each in args[1].args)
        case Op.FMA:
            return _product_is_non_negative(*args[:2], known=known) and known[args[2]]
    return False


def _product_is_non_negative(*factors: Expr, known: Mapping[Expr, bool]) -> bool:
    """Each factor that may be negative has to occur twice."""
    unpaired, pending = set[Expr](), list(factors)
    while pending:
        if (factor := pending.pop()).op is Op.MUL and not known[factor] and all(x in known for x in factor.args):
            pending += factor.args
        elif not known[factor]:
            unpaired ^= {factor}
    return not unpaired
