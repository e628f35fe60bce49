"""How each operation is spelled for each target. All spellings give the same bits."""

from collections.abc import Mapping
from dataclasses import dataclass

from lowbit.ir import Op


@dataclass(frozen=True, eq=False)
class Dialect:
    name: str
    templates: Mapping[Op, str]


def _ptx(instruction: str, arity: int) -> str:
    operands = ", ".join(f"${number}" for number in range(arity + 1))
    arguments = ", ".join(f"{{{number}}}" for number in range(arity))
    registers = "=f" + ",f" * arity
    return f'tl.inline_asm_elementwise("{instruction} {operands};", "{registers}", [{arguments}], tl.float32, True, 1)'


_ARITHMETIC = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.LESS: "<", Op.AT_MOST: "<=", Op.EQUAL: "=="}
_LOGIC = {Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>"}
_TEMPLATES = {op: f"{{0}} {symbol} {{1}}" for op, symbol in (_ARITHMETIC | _LOGIC).items()} | {
    Op.WHERE: "tl.where({0}, {1}, {2})",
    Op.DIV: "tl.div_rn({0}, {1})",  # `/` and `tl.sqrt` are approximate on a GPU
    Op.SQRT: "tl.sqrt_rn({0})",
    Op.FMA: "tl.fma({0}, {1}, {2})",
    Op.AS_INT: "{0}.to(tl.int32, bitcast=True)",
    Op.AS_FLOAT: "{0}.to(tl.float32, bitcast=True)",
    Op.TO_FLOAT: "{0}.to(tl.float32)",
    Op.TRUNCATE: "{0}.to(tl.int32)",
}

# Only Triton's own operations. Before Triton 3.7.1, AMD's root flushes a subnormal, so a tiny operand is scaled up.
_IF_TINY = f"tl.where({{0}} < {2.0**-100},"
_SCALED_ROOT = f"tl.sqrt_rn({{0}} * {_IF_TINY} {2.0**64}, 1.0)) * {_IF_TINY} {2.0**-32}, 1.0)"
PORTABLE = Dialect("portable", _TEMPLATES | {Op.SQRT: _SCALED_ROOT})

# Before Triton 3.6, NVIDIA's `div_rn` and `sqrt_rn` both flush subnormals.
PTX = Dialect("PTX", _TEMPLATES | {Op.DIV: _ptx("div.rn.f32", 2), Op.SQRT: _ptx("sqrt.rn.f32", 1)})

INTERPRETED = Dialect(
    "interpreted",
    {
        **PORTABLE.templates,
        # The interpreter rounds the product of `tl.fma`, which hardware does not.
        Op.FMA: "({0}.to(tl.float64) * {1}.to(tl.float64) + {2}.to(tl.float64)).to(tl.float32)",
        # And it broadcasts a comparison of two scalars in their own dtype, which for floats has no `&`.
        **{op: f"tl.where({_TEMPLATES[op]}, 1, 0) != 0" for op in (Op.LESS, Op.AT_MOST, Op.EQUAL)},
    },
)


def dialects_for(vendor: str) -> list[Dialect]:
    """In the order in which to try them. `vendor` is Triton's name for the target's back end."""
    return [PTX, PORTABLE] if vendor == "cuda" else [PORTABLE]
