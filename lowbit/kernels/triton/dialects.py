"""How each operation is spelled for each target. All spellings give the same bits. NVIDIA's own are in `ptx.py`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from lowbit.ir import Expr, Op

Fusion = tuple[str, Sequence[Expr]]  # a template for several operations, and its arguments


@dataclass(frozen=True, eq=False)
class Dialect:
    name: str
    templates: Mapping[Op | tuple[Op, str], str]  # a pair adds a promise, or the result's kind
    lookup: Callable[[tuple[float, ...], str], str]
    fuse: Callable[[Expr], Fusion | None] = lambda node: None
    least_warps: int = 1
    job_number: str = "tl.program_id(1)"
    most_registers: int | None = None  # of a thread
    # The rest replace Triton's own ways, where those take more instructions.
    both_hold: str = "{0} & {1}"
    of_three: Mapping[str, str] = field(default_factory=dict)  # the "max" or "min" of three integers
    # By an item's bits, and by where they go in an int32: "low", "top" or "signed".
    unpacking: Mapping[tuple[int, str], str] = field(default_factory=dict)
    # By an item's bits, and by how many lower bits of an int32 are dropped. 4 bits take the even and the odd codes.
    packing: Mapping[tuple[int, int], str] = field(default_factory=dict)

    def template_for(self, node: Expr) -> str:
        return self.templates.get((node.op, node.detail or node.kind)) or self.templates[node.op]


def select(table: tuple[float, ...], index: str) -> str:
    if len(table) == 1:
        return f"tl.full((), float('{table[0]!r}'), tl.float32)"
    half = len(table) // 2
    return f"tl.where(({index} & {half}) == 0, {select(table[:half], index)}, {select(table[half:], index)})"


_ARITHMETIC = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.LESS: "<", Op.AT_MOST: "<=", Op.EQUAL: "=="}
_LOGIC = {Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>"}
TEMPLATES: dict[Op | tuple[Op, str], str] = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in (_ARITHMETIC | _LOGIC).items()},
    Op.WHERE: "tl.where({0}, {1}, {2})",
    Op.DIV: "tl.div_rn({0}, {1})",  # `/` and `tl.sqrt` are approximate on a GPU
    Op.SQRT: "tl.sqrt_rn({0})",
    Op.MIN: "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    Op.MAX: "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    Op.LIMIT: "tl.minimum(tl.maximum({0}, -{1}, tl.PropagateNan.ALL), {1}, tl.PropagateNan.ALL)",
    Op.FMA: "tl.fma({0}, {1}, {2})",
    Op.AS_INT: "{0}.to(tl.int32, bitcast=True)",
    Op.AS_FLOAT: "{0}.to(tl.float32, bitcast=True)",
    Op.TO_FLOAT: "{0}.to(tl.float32)",
    Op.TRUNCATE: "{0}.to(tl.int32)",
}

# Only Triton's own operations. Before Triton 3.7.1, AMD's root flushes a subnormal, so a tiny operand is scaled up.
_IF_TINY = f"tl.where({{0}} < {2.0**-100},"
_SCALED_ROOT = f"tl.sqrt_rn({{0}} * {_IF_TINY} {2.0**64}, 1.0)) * {_IF_TINY} {2.0**-32}, 1.0)"
PORTABLE = Dialect("portable", TEMPLATES | {Op.SQRT: _SCALED_ROOT}, select)

INTERPRETED = Dialect(
    "interpreted",
    {
        **PORTABLE.templates,
        # The interpreter rounds the product of `tl.fma`, which hardware does not.
        Op.FMA: "({0}.to(tl.float64) * {1}.to(tl.float64) + {2}.to(tl.float64)).to(tl.float32)",
        # And it broadcasts a comparison of two scalars in their own dtype, which for floats has no `&`.
        **{op: f"tl.where({TEMPLATES[op]}, 1, 0) != 0" for op in (Op.LESS, Op.AT_MOST, Op.EQUAL)},
    },
    select,
    least_warps=4,  # its time goes by the tile
)
