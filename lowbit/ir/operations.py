"""The operations that every back end translates, and the kinds of value that each takes."""

import enum
from typing import Literal

Kind = Literal["float", "int", "bool"]


class Op(str, enum.Enum):
    """Float operations are exactly rounded, and integer ones wrap at 32 bits. So all back ends give the same bits."""

    CONSTANT = "constant"  # detail: its value
    SCALAR = "scalar"  # a number that is given at run time; detail: its name
    KEY = "key"  # this and the next two select the rounding noise
    STEP = "step"
    INDEX = "index"  # an element's place in the whole, unsharded tensor
    LOAD = "load"  # the bits in a buffer; detail: a `kernels.program.Field`

    ADD = "add"
    SUB = "sub"
    MUL = "mul"
    DIV = "div"  # detail: None or a `Promise`, here and in the next
    SQRT = "sqrt"
    MIN = "min"  # a NaN in the first stays NaN. One in the second may or may not, and either of two zeros may win
    MAX = "max"
    LIMIT = "limit"  # the first, clamped to plus and minus the second, which is above zero. NaNs are as in MIN
    FMA = "fma"
    AND = "and"
    OR = "or"
    XOR = "xor"
    SHL = "shl"  # by 0 to 31 places
    SHR = "shr"  # copies the sign
    LESS = "less"  # all three comparisons are false for a NaN
    AT_MOST = "at_most"
    EQUAL = "equal"
    WHERE = "where"
    AS_INT = "as_int"
    AS_FLOAT = "as_float"
    TO_FLOAT = "to_float"
    TRUNCATE = "truncate"
    LOOKUP = "lookup"  # detail: a table of two, four or eight floats
    REDUCE = "reduce"  # over each block of `span` elements; detail: "max" or "min"
    SHORTCUT = "shortcut"  # a rewrite removes it before a back end sees it


class Promise(str, enum.Enum):
    """What lets a back end take a cheaper way to the same stored bits. It may as well ignore this."""

    IN_RANGE = "in range"  # a reciprocal of a normal number below 2**126, or a root of one from 2**-100 on
    ROUGH = "rough"  # a root of zero or a normal number, whose two last bits change nothing that is stored


NEUTRAL = {"max": -(1 << 31), "min": (1 << 31) - 1}  # what each reduction ignores

_ARITHMETIC = ("float float -> float", "int int -> int")
_LOGIC = ("int int -> int", "bool bool -> bool")
_CHOICE = ("bool float float -> float", "bool int int -> int", "bool bool bool -> bool")

SIGNATURES: dict[Op, tuple[str, ...]] = {
    Op.CONSTANT: ("-> int", "-> bool"),
    Op.SCALAR: ("-> float",),
    **dict.fromkeys([Op.KEY, Op.STEP, Op.INDEX, Op.LOAD], ("-> int",)),
    **dict.fromkeys([Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX], _ARITHMETIC),
    **dict.fromkeys([Op.DIV, Op.LIMIT], ("float float -> float",)),
    Op.SQRT: ("float -> float",),
    Op.FMA: ("float float float -> float",),
    **dict.fromkeys([Op.AND, Op.OR, Op.XOR], _LOGIC),
    **dict.fromkeys([Op.SHL, Op.SHR], ("int int -> int",)),
    **dict.fromkeys([Op.LESS, Op.AT_MOST, Op.EQUAL], ("float float -> bool", "int int -> bool")),
    **dict.fromkeys([Op.WHERE, Op.SHORTCUT], _CHOICE),
    **dict.fromkeys([Op.AS_INT, Op.TRUNCATE], ("float -> int",)),
    **dict.fromkeys([Op.AS_FLOAT, Op.TO_FLOAT, Op.LOOKUP], ("int -> float",)),
    Op.REDUCE: ("int -> int",),
}
