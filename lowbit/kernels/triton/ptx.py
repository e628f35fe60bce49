"""The dialect for NVIDIA's GPUs. It has inline PTX wherever that takes fewer instructions than LLVM's."""

from dataclasses import replace

from lowbit.formats.floats import QUIET_NAN_BITS
from lowbit.ir import Expr, Op, Promise
from lowbit.kernels.triton.dialects import TEMPLATES, Dialect, Fusion, select

_DTYPES = {"f": "tl.float32", "r": "tl.int32", "b": "tl.int1"}


def _call(code: str, registers: str, arguments: str, dtype: str, pack: int = 1, is_pure: bool = True) -> str:
    code = " ".join(code.split())
    return f'tl.inline_asm_elementwise("{{{{ {code} }}}}", "{registers}", [{arguments}], {dtype}, {is_pure}, {pack})'


def _ptx(code: str, kinds: str, arguments: str | None = None) -> str:
    """A template. `$0` is the result, and the arguments follow. `kinds` has the letter of each one's register."""
    arguments = ", ".join(f"{{{number}}}" for number in range(len(kinds) - 1)) if arguments is None else arguments
    return _call(code, "=" + ",".join(kinds), arguments, _DTYPES[kinds[0]])


_LOW_BYTES, _TOP_BYTES = (0x4440, 0x4441, 0x4442, 0x4443), (0x0444, 0x1444, 0x2444, 0x3444)
_SIGNED_BYTES = (0x8880, 0x9991, 0xAAA2, 0xBBB3)


def _unpack(selectors: tuple[int, ...], first: str = "") -> str:
    """One permutation of a word's bytes for each item. LLVM would first narrow the arithmetic, and take three."""
    count = len(selectors)
    moves = " ".join(f"prmt.b32 ${number}, w, 0, {each};" for number, each in enumerate(selectors))
    return _call(f".reg .b32 w, s; mov.b32 w, ${count}; {first} {moves}", "=r," * count + "r", "{0}", "tl.int32", count)


def _unpack_pairs(selectors: tuple[int, ...], then: str = "") -> str:
    """The even codes of a word become its four bytes, and so do the odd ones."""
    halves = (_unpack(selectors, f"shr.u32 w, w, {shift}; and.b32 w, w, 0x0F0F0F0F; {then}") for shift in (0, 4))
    return f"tl.interleave({', '.join(halves)})"


def _gather_bytes(target: str, first: int, byte: int = 0) -> str:
    pairs = (f"prmt.b32 {x}, ${n}, ${n + 1}, {0x40 + 0x11 * byte};" for x, n in (("a", first), ("b", first + 2)))
    return f"{' '.join(pairs)} prmt.b32 {target}, a, b, 0x5410;"


def _pack(code: str, bits: int, arguments: str = "{0}") -> str:
    """If it were marked as pure, LLVM would move it down to the store, and keep a register for each item till then."""
    count = 32 // bits
    registers = "=r" + ",r" * count * arguments.count("{")
    return _call(f".reg .b32 a, b, even, odd; {code}", registers, arguments, f"tl.uint{bits}", count, is_pure=False)


def _shuffle(table: tuple[float, ...], index: str) -> str:
    """Each thread holds the entry for its own place in the warp, and reads the one that it needs from another."""
    place = _ptx("mov.u32 $0, %laneid;", "r").format()
    return _ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "ffr").format(select(table, place), index)


_LARGER_OF_SUM = _ptx(".reg .b32 t; add.s32 t, $1, $2; max.s32 $0, t, $3;", "rrrr")


def _fuse(node: Expr) -> Fusion | None:
    """From sm_90 on, `max(a + b, c)` is one instruction."""
    match node:
        case Expr(Op.MAX, "int", 1, (Expr(Op.ADD, args=terms), other)):
            return _LARGER_OF_SUM, [*terms, other]
        # Noise for BF16. Every NaN that this hardware computes is the largest integer, so only that sum overflows.
        case Expr(Op.WHERE, "int", 1, (is_number, Expr(Op.ADD, args=(Expr(Op.AS_INT, args=(x,)) as bits, noise)), nan)):
            is_small = noise.op is Op.AND and noise.args[1].detail == 0xFFFF
            tests_x = is_number.op is Op.EQUAL and all(each is x for each in is_number.args)
            if x.op is Op.FMA and is_small and tests_x and nan.detail == QUIET_NAN_BITS:
                return _LARGER_OF_SUM, [bits, noise, bits]
    return None


# NVIDIA's own sequences for an exactly rounded root and reciprocal, without their branch for extreme operands.
_ROOT = """.reg .f32 y, g, h, r;
rsqrt.approx.ftz.f32 y, $1; mul.rn.f32 g, $1, y; mul.rn.f32 h, y, 0f3F000000;
neg.f32 r, g; fma.rn.f32 r, r, g, $1; fma.rn.f32 $0, r, h, g;"""
_RECIPROCAL = """.reg .f32 y, e;
rcp.approx.ftz.f32 y, $1; neg.f32 e, $1; fma.rn.f32 e, e, y, 0f3F800000; fma.rn.f32 $0, y, e, y;"""
_MERGE_HALVES = "shl.b32 odd, odd, 4; lop3.b32 $0, even, odd, 0x0F0F0F0F, 0xE4;"  # the mask chooses each bit
_ONE_IN_EACH_THREAD = _ptx("mov.u32 $0, %lanemask_eq; popc.b32 $0, $0;", "r").format()

PTX = Dialect(
    "PTX",
    {
        **TEMPLATES,
        # Before Triton 3.6, `div_rn` and `sqrt_rn` both flush subnormals.
        Op.DIV: _ptx("div.rn.f32 $0, $1, $2;", "fff"),
        Op.SQRT: _ptx("sqrt.rn.f32 $0, $1;", "ff"),
        (Op.DIV, Promise.IN_RANGE): _ptx(_RECIPROCAL, "ff", "{1}"),
        (Op.SQRT, Promise.IN_RANGE): _ptx(_ROOT, "ff"),
        (Op.SQRT, Promise.ROUGH): _ptx("sqrt.approx.ftz.f32 $0, $1;", "ff"),
        # LLVM would regroup sums, or turn them into `or`, and the assembler could no longer fuse them.
        (Op.ADD, "int"): _ptx("add.s32 $0, $1, $2;", "rrr"),
        # LLVM would turn a choice by several conditions into several choices.
        (Op.OR, "bool"): _ptx("or.pred $0, $1, $2;", "bbb"),
    },
    _shuffle,
    _fuse,
    # If the assembler saw that all threads share the entry, it would move it to and from its uniform registers.
    job_number=f"tl.program_id(1) * {_ONE_IN_EACH_THREAD}",
    most_registers=168,  # leaves room for three warps on each scheduler, so that one computes while two wait
    both_hold=_ptx("and.pred $0, $1, $2;", "bbb"),
    of_three={how: _ptx(f".reg .b32 t; {how}.s32 t, $1, $2; {how}.s32 $0, t, $3;", "rrrr") for how in ("max", "min")},
    unpacking={
        (4, "low"): _unpack_pairs(_LOW_BYTES),
        (4, "signed"): _unpack_pairs(_SIGNED_BYTES, "and.b32 s, w, 0x08080808; mad.lo.u32 w, s, 30, w;"),
        (8, "low"): _unpack(_LOW_BYTES),
        (8, "top"): _unpack(_TOP_BYTES),
        (8, "signed"): _unpack(_SIGNED_BYTES),
        (16, "top"): _unpack((0x1044, 0x3244)),
        (16, "signed"): _unpack((0x9910, 0xBB32)),
    },
    packing={
        (4, 0): _pack(f"{_gather_bytes('even', 1)} {_gather_bytes('odd', 5)} {_MERGE_HALVES}", 8, "{0}, {1}"),
        **{(8, 8 * byte): _pack(_gather_bytes("$0", 1, byte), 8) for byte in range(4)},
        (16, 0): _pack("prmt.b32 $0, $1, $2, 0x5410;", 16),
        (16, 16): _pack("prmt.b32 $0, $1, $2, 0x7632;", 16),
    },
)
PTX_86 = replace(PTX, templates={**PTX.templates, Op.LIMIT: _ptx("min.NaN.xorsign.abs.f32 $0, $1, $2;", "fff")})
