"""Weight codecs with residual bits, which place a value between two levels of its format.

The codes and scales are the format's own, so without the residual the same buffers decode to the nearest level. The
residual is a signed fraction of the gap to the next level. Small updates add up in it until the code changes.
"""

from abc import abstractmethod
from itertools import pairwise
from typing import Any

import torch

from lowbit.formats.absmax import AbsmaxCodec, E4M3Codec, Int12Codec, LinearCodec
from lowbit.formats.codec import Buffer, Codec, Encoded, Items
from lowbit.formats.floats import apply_sign_bit, with_sign_bit
from lowbit.formats.noise import Rounding, fraction_of
from lowbit.formats.tabular import NF4_LEVELS, E2M1Codec, FullCodec, NF4Codec, count_below
from lowbit.ir import (
    Expr,
    clamp,
    fma,
    is_finite,
    lookup,
    minimum,
    round_to_int,
    sign_extend,
    to_float,
    truncate,
    where,
    with_sign_of,
)


class ResidualCodec(Codec):
    """Its code is `base`'s code times 2 ** `residual_bits`, plus the residual."""

    def __init__(self, base: Codec, residual_bits: int) -> None:
        self.version = max(base.version, 3)
        self.name, self.bits = f"{base.name}+{residual_bits}", base.bits + residual_bits
        self.base, self.residual_bits = base, residual_bits
        self._steps = 1 << residual_bits  # from one level to the next

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return *self.base.buffers, Buffer("residual", torch.uint8, self.residual_bits)

    def to_items(self, encoded: Encoded) -> Items:
        return {**self.base.to_items(encoded._replace(code=self._base_code(encoded.code))), "residual": [encoded.code]}

    def from_items(self, items: Items) -> Encoded:
        held = self.base.from_items(items)
        residual = sign_extend(items["residual"][0], self.residual_bits)
        return held._replace(code=(held.code << self.residual_bits) + residual)

    def nearest_residual(self, held: Encoded, value: Expr) -> Expr:
        """The residual that comes nearest to `value`, while the code and the scale stay as they are."""
        code, fine = self._base_code(held.code), self.encode_under(held, value).code
        residual = clamp(fine - (code << self.residual_bits), -self._steps // 2, self._steps // 2 - 1)
        return where(is_finite(value) & self._has_scale(held), self._allowed(code, residual), 0)

    def random_residual(self, held: Encoded, dither: Expr) -> Expr:
        """Uniform within the level. A value on the last level has set the scale, or was clipped, so it gets none."""
        residual = self._allowed(self._base_code(held.code), dither >> (32 - self.residual_bits))
        return where(self._is_inside(held), residual, 0)

    def _has_scale(self, held: Encoded) -> Expr:
        return held.scales[0] > 0.0

    @abstractmethod
    def _is_inside(self, held: Encoded) -> Expr:
        """Whether there is a level on either side."""

    def _allowed(self, base_code: Expr, residual: Expr) -> Expr:
        return residual

    def _base_code(self, code: Expr) -> Expr:
        return (code + self._steps // 2) >> self.residual_bits


class _AbsmaxResidual(ResidualCodec, AbsmaxCodec):
    base: AbsmaxCodec

    @property
    def largest_level(self) -> float:
        return self.base.largest_level

    @property
    def nan_code(self) -> int:
        return self.base.nan_code * self._steps

    def is_nan(self, code: Expr) -> Expr:
        return self.base.is_nan(self._base_code(code))

    def _is_inside(self, held: Encoded) -> Expr:
        return (abs(self.base.level_of(self._base_code(held.code))) < self.largest_level) & self._has_scale(held)


class _LinearResidual(_AbsmaxResidual):
    def code_of(self, magnitude: Expr, sign: Expr, rounding: Rounding) -> Expr:
        steps = float(self._steps)
        if rounding.dither is None:
            return round_to_int(with_sign_of(magnitude * steps, sign))
        position = fma(magnitude, steps, fraction_of(rounding.dither))
        return truncate(with_sign_of(minimum(position, self.largest_level * steps), sign))

    def level_of(self, code: Expr) -> Expr:
        return to_float(code) * (1 / self._steps)


class _FloatResidual(_AbsmaxResidual):
    """The same float type with a longer mantissa. The residual adds to the magnitude."""

    def __init__(self, base: E4M3Codec | E2M1Codec, residual_bits: int) -> None:
        super().__init__(base, residual_bits)
        self._magnitudes = base.magnitudes._replace(mantissa_bits=base.magnitudes.mantissa_bits + residual_bits)

    def code_of(self, magnitude: Expr, sign: Expr, rounding: Rounding) -> Expr:
        return with_sign_bit(self._magnitudes.encode(magnitude, rounding), sign, self.bits)

    def level_of(self, code: Expr) -> Expr:
        return apply_sign_bit(self._magnitudes.decode(code & ((1 << (self.bits - 1)) - 1)), code, self.bits)

    def _allowed(self, base_code: Expr, residual: Expr) -> Expr:
        is_below_zero = (self.base.level_of(base_code) == 0.0) & (residual < 0)
        return where(is_below_zero, ~residual, residual)


class _E2M1Residual(_FloatResidual, FullCodec):
    pass


class _NF4Residual(_AbsmaxResidual, FullCodec):
    _GAPS = tuple(high - low for low, high in pairwise(NF4_LEVELS))

    def code_of(self, magnitude: Expr, sign: Expr, rounding: Rounding) -> Expr:
        value = with_sign_of(magnitude, sign)
        below = count_below(value, [level - 1e-6 for level in NF4_LEVELS[1:]])  # a level is not below itself
        density = lookup([*(self._steps / gap for gap in self._GAPS), 0.0], below)
        offset = 0.5 if rounding.dither is None else fraction_of(rounding.dither)
        return (below << self.residual_bits) + truncate(fma(value - lookup(NF4_LEVELS, below), density, offset))

    def level_of(self, code: Expr) -> Expr:
        below = code >> self.residual_bits
        step = lookup([*(gap / self._steps for gap in self._GAPS), 0.0], below)
        return fma(to_float(code & (self._steps - 1)), step, lookup(NF4_LEVELS, below))


# By the class of the codec that each extends. A published codec gets its residual from its `Element`.
ABSMAX_RESIDUALS: dict[type, Any] = {
    LinearCodec: _LinearResidual,
    Int12Codec: _LinearResidual,
    E4M3Codec: _FloatResidual,
    E2M1Codec: _E2M1Residual,
    NF4Codec: _NF4Residual,
}
