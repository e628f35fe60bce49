"""The levels of the published formats. Each method takes `extra`, the number of residual bits below a code."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise

from lowbit.formats.absmax import E4M3Codec
from lowbit.formats.floats import Minifloat, apply_sign_bit, with_sign_bit
from lowbit.formats.noise import Rounding, fraction_of
from lowbit.formats.tabular import NF4_LEVELS, E2M1Codec, count_below
from lowbit.ir import Expr, clamp, fma, lookup, maximum, minimum, round_to_int, sign_extend, to_float, where


class Element(ABC):
    """A residual reaches half a gap past the first and the last level, so updates can add up there too."""

    is_sign_and_magnitude = False
    version = 3  # of the stored format that added it

    def __init__(self, name: str, bits: int, ends: tuple[float, float], gaps: tuple[float, float]) -> None:
        self.name, self.bits, (self.lowest, self.highest), self.gaps = name, bits, ends, gaps

    def reach(self, extra: int) -> tuple[float, float]:
        """The range of the values that it holds without clipping them."""
        share = 0.5 - 2.0**-extra if extra else 0.5
        return self.lowest - share * self.gaps[0], self.highest + share * self.gaps[1]

    def read(self, stored: Expr) -> Expr:
        return stored

    @abstractmethod
    def code_of(self, value: Expr, extra: int, rounding: Rounding) -> Expr: ...

    @abstractmethod
    def level_of(self, code: Expr, extra: int) -> Expr: ...


class Integer(Element):
    """Two's complement. The most negative code is a level too."""

    def __init__(self, bits: int) -> None:
        super().__init__(f"int{bits}", bits, (-(2.0 ** (bits - 1)), 2.0 ** (bits - 1) - 1), (1.0, 1.0))

    def read(self, stored: Expr) -> Expr:
        return sign_extend(stored, self.bits)

    def code_of(self, value: Expr, extra: int, rounding: Rounding) -> Expr:
        return _rounded(value, int(self.lowest), int(self.highest), extra, rounding)

    def level_of(self, code: Expr, extra: int) -> Expr:
        return to_float(code) * 2.0**-extra


class Unsigned(Element):
    """Codes from 0 up, of which `zero` stands for the level 0."""

    version = 4

    def __init__(self, bits: int, zero: int = 0) -> None:
        super().__init__(f"uint{bits}", bits, (float(-zero), float((1 << bits) - 1 - zero)), (1.0, 1.0))

    def code_of(self, value: Expr, extra: int, rounding: Rounding) -> Expr:
        return _rounded(value - self.lowest, 0, (1 << self.bits) - 1, extra, rounding)

    def level_of(self, code: Expr, extra: int) -> Expr:
        level = to_float(code + (int(self.lowest) << extra) if self.lowest else code)
        return level * 2.0**-extra if extra else level


class Float(Element):
    is_sign_and_magnitude = True

    def __init__(self, name: str, bits: int, magnitudes: Minifloat, top: float, top_code: int, gap: float) -> None:
        super().__init__(name, bits, (-top, top), (gap, gap))
        self._magnitudes, self._top_code = magnitudes, top_code

    def code_of(self, value: Expr, extra: int, rounding: Rounding) -> Expr:
        code = self._with(extra).encode(minimum(abs(value), self.highest + self.gaps[1]), rounding)
        return with_sign_bit(minimum(code, _last_code(self._top_code, extra)), value, self.bits + extra)

    def level_of(self, code: Expr, extra: int) -> Expr:
        bits = self.bits + extra
        return apply_sign_bit(self._with(extra).decode(code & ((1 << (bits - 1)) - 1)), code, bits)

    def _with(self, extra: int) -> Minifloat:
        return self._magnitudes._replace(mantissa_bits=self._magnitudes.mantissa_bits + extra)


class Table(Element):
    """Sixteen ascending levels on both sides of zero, or eight magnitudes from zero up and a sign."""

    def __init__(self, name: str, levels: Sequence[float], version: int) -> None:
        gaps = [float(high - low) for low, high in pairwise(levels)]
        self.is_sign_and_magnitude, self.version = len(levels) == 8, version
        ends = float(-levels[-1] if self.is_sign_and_magnitude else levels[0]), float(levels[-1])
        starts_right = levels[0] == 0 if self.is_sign_and_magnitude else ends[0] < 0 < ends[1]
        if len(levels) not in (8, 16) or min(gaps) <= 0 or not starts_right:
            raise ValueError(f"{name!r} needs 16 ascending levels on both sides of zero, or 8 from zero up.")
        super().__init__(name, 4, ends, (gaps[-1] if self.is_sign_and_magnitude else gaps[0], gaps[-1]))
        self._levels, self._gaps = [*map(float, levels)], [*gaps, gaps[-1]]

    def code_of(self, value: Expr, extra: int, rounding: Rounding) -> Expr:
        own = abs(value) if self.is_sign_and_magnitude else value
        below = count_below(own, [*self._levels[1:], *[1e9] * (16 - len(self._levels))])
        density = lookup([1 / gap for gap in self._gaps], below)
        position = fma(own - lookup(self._levels, below), density, to_float(below))
        code = _rounded(position, 0, len(self._levels) - 1, extra, rounding)
        return with_sign_bit(code, value, 4 + extra) if self.is_sign_and_magnitude else code

    def level_of(self, code: Expr, extra: int) -> Expr:
        own = code & ((8 << extra) - 1) if self.is_sign_and_magnitude else code
        below = maximum(own >> extra, 0)
        share = to_float(own - (below << extra)) * 2.0**-extra
        level = fma(share, lookup(self._gaps, below), lookup(self._levels, below))
        return apply_sign_bit(level, code, 4 + extra) if self.is_sign_and_magnitude else level


def _last_code(code: int, extra: int) -> int:
    return (code << extra) + ((1 << extra) - 1) // 2


def _rounded(position: Expr, first: int, last: int, extra: int, rounding: Rounding) -> Expr:
    position = clamp(position * 2.0**extra, float(-_last_code(-first, extra)), float(_last_code(last, extra)))
    nearest = round_to_int(position)
    if rounding.dither is None:
        return nearest
    rest, threshold = position - to_float(nearest), fraction_of(rounding.dither)
    return nearest + where(rest > threshold, 1, where(-rest > threshold, -1, 0))


INT4, INT8 = Integer(4), Integer(8)
E2M1 = Float("e2m1", 4, E2M1Codec.magnitudes, top=6.0, top_code=7, gap=2.0)
E4M3 = Float("e4m3", 8, E4M3Codec.magnitudes, top=448.0, top_code=126, gap=32.0)
NF4 = Table("nf4", NF4_LEVELS, version=3)
# bitsandbytes' FP4 differs from E2M1 in its smallest level above zero.
BNB_FP4_LEVELS = (0.0, 0.0625 / 12, 2 / 12, 3 / 12, 4 / 12, 6 / 12, 8 / 12, 1.0)
BNB_FP4 = Table("bnb-fp4", BNB_FP4_LEVELS, version=3)
