"""How each operation is spelled for each target. All spellings give the same bits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from lowbit.ir import Expr, Op, Promise


@dataclass(frozen=True, eq=False)
class Dialect:
    name: str
    templates: Mapping[Op | tuple[Op, str], str]  # a pair adds a promise, or the result's kind
    lookup: Callable[[tuple[float, ...], str], str]
    least_warps: int = 1
    job_number: str = "tl.program_id(1)"
    most_registers: int | None = None  # of a thread
    # By an item's bits, and by where they go in an int32: "low", "top" or "signed". Triton's own way is the default.
    unpacking: Mapping[tuple[int, str], str] = field(default_factory=dict)

    def template_for(self, node: Expr) -> str:
        return self.templates.get((node.op, node.detail or node.kind)) or self.templates[node.op]


def _ptx(code: str, *arguments: str, registers: str = "", dtype: str = "tl.float32", pack: int = 1) -> str:
    """`$0` is the result, and the arguments follow."""
    registers = registers or "=f" + ",f" * len(arguments)
    return f'tl.inline_asm_elementwise("{code}", "{registers}", [{", ".join(arguments)}], {dtype}, True, {pack})'


def _unpack(*selectors: int) -> str:
    """One permutation of a word's bytes for each item. LLVM would first narrow the arithmetic, and take three."""
    count = len(selectors)
    moves = " ".join(f"prmt.b32 ${number}, w, 0, {each};" for number, each in enumerate(selectors))
    code = f"{{{{ .reg .b32 w; mov.b32 w, ${count}; {moves} }}}}"
    return _ptx(code, "{0}", registers="=r," * count + "r", dtype="tl.int32", pack=count)


def _select(table: tuple[float, ...], index: str) -> str:
    if len(table) == 1:
        return f"tl.full((), float('{table[0]!r}'), tl.float32)"
    half = len(table) // 2
    return f"tl.where(({index} & {half}) == 0, {_select(table[:half], index)}, {_select(table[half:], index)})"


def _shuffle(table: tuple[float, ...], index: str) -> str:
    """Each thread holds the entry for its own place in the warp, and reads the one that it needs from another."""
    place = _ptx("mov.u32 $0, %laneid;", registers="=r", dtype="tl.int32")
    return _ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", _select(table, place), index, registers="=f,f,r")


_ARITHMETIC = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.LESS: "<", Op.AT_MOST: "<=", Op.EQUAL: "=="}
_LOGIC = {Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>"}
_TEMPLATES: dict[Op | tuple[Op, str], str] = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in (_ARITHMETIC | _LOGIC).items()},
    Op.WHERE: "tl.where({0}, {1}, {2})",
    Op.DIV: "tl.div_rn({0}, {1})",  # `/` and `tl.sqrt` are approximate on a GPU
    Op.SQRT: "tl.sqrt_rn({0})",
    Op.MIN: "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    Op.MAX: "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    Op.FMA: "tl.fma({0}, {1}, {2})",
    Op.AS_INT: "{0}.to(tl.int32, bitcast=True)",
    Op.AS_FLOAT: "{0}.to(tl.float32, bitcast=True)",
    Op.TO_FLOAT: "{0}.to(tl.float32)",
    Op.TRUNCATE: "{0}.to(tl.int32)",
}

# Only Triton's own operations. Before Triton 3.7.1, AMD's root flushes a subnormal, so a tiny operand is scaled up.
_IF_TINY = f"tl.where({{0}} < {2.0**-100},"
_SCALED_ROOT = f"tl.sqrt_rn({{0}} * {_IF_TINY} {2.0**64}, 1.0)) * {_IF_TINY} {2.0**-32}, 1.0)"
PORTABLE = Dialect("portable", _TEMPLATES | {Op.SQRT: _SCALED_ROOT}, _select)

# NVIDIA's own sequences for an exactly rounded root and reciprocal, without their branch for extreme operands.
_ROOT = """{{ .reg .f32 y, g, h, r;
rsqrt.approx.ftz.f32 y, $1; mul.rn.f32 g, $1, y; mul.rn.f32 h, y, 0f3F000000;
neg.f32 r, g; fma.rn.f32 r, r, g, $1; fma.rn.f32 $0, r, h, g; }}"""
_RECIPROCAL = """{{ .reg .f32 y, e;
rcp.approx.ftz.f32 y, $1; neg.f32 e, $1; fma.rn.f32 e, e, y, 0f3F800000; fma.rn.f32 $0, y, e, y; }}"""
_ONE_IN_EACH_THREAD = _ptx("mov.u32 $0, %lanemask_eq; popc.b32 $0, $0;", registers="=r", dtype="tl.int32")
PTX = Dialect(
    "PTX",
    {
        **_TEMPLATES,
        # Before Triton 3.6, `div_rn` and `sqrt_rn` both flush subnormals.
        Op.DIV: _ptx("div.rn.f32 $0, $1, $2;", "{0}", "{1}"),
        Op.SQRT: _ptx("sqrt.rn.f32 $0, $1;", "{0}"),
        (Op.DIV, Promise.IN_RANGE): _ptx(" ".join(_RECIPROCAL.split()), "{1}"),
        (Op.SQRT, Promise.IN_RANGE): _ptx(" ".join(_ROOT.split()), "{0}"),
        (Op.SQRT, Promise.ROUGH): _ptx("sqrt.approx.ftz.f32 $0, $1;", "{0}"),
        # LLVM would turn a choice by several conditions into several choices.
        (Op.OR, "bool"): _ptx("or.pred $0, $1, $2;", "{0}", "{1}", registers="=b,b,b", dtype="tl.int1"),
    },
    _shuffle,
    # If the assembler saw that all threads share the entry, it would move it to and from its uniform registers.
    job_number=f"tl.program_id(1) * {_ONE_IN_EACH_THREAD}",
    most_registers=168,  # leaves room for three warps on each scheduler, so that one computes while two wait
    unpacking={
        (8, "low"): _unpack(0x4440, 0x4441, 0x4442, 0x4443),
        (8, "top"): _unpack(0x0444, 0x1444, 0x2444, 0x3444),
        (8, "signed"): _unpack(0x8880, 0x9991, 0xAAA2, 0xBBB3),
        (16, "top"): _unpack(0x1044, 0x3244),
        (16, "signed"): _unpack(0x9910, 0xBB32),
    },
)

INTERPRETED = Dialect(
    "interpreted",
    {
        **PORTABLE.templates,
        # The interpreter rounds the product of `tl.fma`, which hardware does not.
        Op.FMA: "({0}.to(tl.float64) * {1}.to(tl.float64) + {2}.to(tl.float64)).to(tl.float32)",
        # And it broadcasts a comparison of two scalars in their own dtype, which for floats has no `&`.
        **{op: f"tl.where({_TEMPLATES[op]}, 1, 0) != 0" for op in (Op.LESS, Op.AT_MOST, Op.EQUAL)},
    },
    _select,
    least_warps=4,  # its time goes by the tile
)


def dialects_for(vendor: str) -> list[Dialect]:
    """In the order in which to try them. `vendor` is Triton's name for the target's back end."""
    return [PTX, PORTABLE] if vendor == "cuda" else [PORTABLE]
