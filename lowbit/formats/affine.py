"""The codecs of GGUF's types, which all decode to `scale * level - offset` for each 16 or 32 values.

In a K-quant, the scale and the offset are small integers times FP16 numbers that 256 values share. Scales may be
negative. A block keeps its scale while its values suit it, as in the other published formats.
"""

import math
from typing import NamedTuple

import torch

from lowbit.formats import floats
from lowbit.formats.codec import Buffer, Codec, Encoded, Encoding, Items
from lowbit.formats.elements import Element, Table, Unsigned
from lowbit.formats.noise import NEAREST, Rounding
from lowbit.formats.published import LEAST_USE
from lowbit.formats.residual import ResidualCodec
from lowbit.formats.scale_types import SCALE_TYPES
from lowbit.ir import (
    INFINITY_BITS,
    Expr,
    as_float,
    as_int,
    block_any,
    block_max,
    constant,
    is_finite,
    magnitude_bits,
    maximum,
    minimum,
    round_to_int,
    sign_extend,
    to_float,
    where,
)

SUPER_BLOCK = 256
_FP16, _FP16_SIGN = SCALE_TYPES["fp16"], 0x8000
_SLACK = 2.0**-10  # of a gap. A value that was decoded at the end of the range must still fit


class Kind(NamedTuple):
    element: Element
    block_size: int
    has_offset: bool = False
    largest_factor: int = 0  # of a K-quant's integers, which are signed unless it has offsets


class _Scales(NamedTuple):
    """The bits of a block's items. Those that a codec lacks are zero."""

    scales: Expr
    block_offsets: Expr
    super_scales: Expr
    super_offsets: Expr


class AffineCodec(Codec):
    scale_count, keeps_scales, version, lowest_scale = 1, True, 4, -math.inf
    residual_bits = 0

    def __init__(self, name: str, kind: Kind) -> None:
        self.name, self.kind, self.element, self.bits = name, kind, kind.element, kind.element.bits
        self._low_bits = 1 << self.bits.bit_length() - 1  # the rest of a code is in a buffer of its own
        self._shares_a_byte = kind.has_offset and kind.largest_factor == 15  # a block's two integers

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        (_, _, has_offset, is_k_quant), high_bits = self.kind, self.element.bits - self._low_bits
        item = (torch.int8, 8, 1) if is_k_quant else (torch.float16, 16, 1)
        shared = ["super_scales", "super_offsets"][: bool(is_k_quant) * (1 + has_offset)]
        return (
            Buffer("codes", torch.uint8, self._low_bits),
            Buffer("scales", *item),
            *[Buffer("high_codes", torch.uint8, high_bits)] * bool(high_bits),
            *[Buffer("block_offsets", *item)] * (has_offset and not self._shares_a_byte),
            *(Buffer(name, torch.float16, 16, 1, SUPER_BLOCK) for name in shared),
        )

    def to_items(self, encoded: Encoded) -> Items:
        items = dict(zip(_Scales._fields, encoded.scales))
        items |= {"codes": encoded.code, "high_codes": encoded.code >> self._low_bits}
        if self._shares_a_byte:
            items["scales"] |= items["block_offsets"] << 4
        return {name: [items[name]] for name in self.buffer_names}

    def from_items(self, items: Items) -> Encoded:
        code, held = items["codes"][0], _Scales(*(items.get(name, [constant(0, "int")])[0] for name in _Scales._fields))
        code = code | (items["high_codes"][0] << self._low_bits) if "high_codes" in items else code
        if self._shares_a_byte:
            held = held._replace(scales=held.scales & 15, block_offsets=held.scales >> 4)
        return self.read(code, held)

    def read(self, stored_code: Expr, scales: tuple[Expr, ...]) -> Encoded:
        return Encoded(stored_code, scales, constant(True, "bool"))

    def decode(self, encoded: Encoded) -> Expr:
        value = self.element.level_of(encoded.code, self.residual_bits) * self._scale(encoded.scales)
        return value - self._offset(encoded.scales) if self.kind.has_offset else value

    def encode(self, value: Expr, block_size: int, rounding: Rounding) -> Encoded:
        raise TypeError(f"{self} encodes only over the block that is held.")

    def encode_over(self, held: Encoded, value: Expr, block_size: int, rounding: Rounding) -> Encoded:
        name, span = ("super_scales", SUPER_BLOCK) if self.kind.largest_factor else ("scales", block_size)
        old, (low, high) = self._unless_too_wide(held.scales, value, span), self.element.reach(self.residual_bits)
        position = self._position(old, value)
        has_no_range = (self._scale(old) == 0.0) & (value + self._offset(old) != 0.0)
        is_outside = (position < low - _SLACK) | (position > high + _SLACK) | has_no_range
        is_outgrown = block_any(is_outside, block_size)
        if self.kind.has_offset and self.kind.largest_factor:  # a shared factor below zero is replaced for all blocks
            is_outgrown |= block_any(is_outside, SUPER_BLOCK) & (floats.decode_float16(old.super_scales) < 0.0)
        new = self._fitted(old, is_outgrown, value, block_size)
        # These types have no code for a value that is not finite, so its scale shows it.
        all_finite = block_max(magnitude_bits(value), span) < INFINITY_BITS
        new = new._replace(**{name: where(all_finite, getattr(new, name), _FP16.nan_code)})
        return Encoded(self.element.code_of(self._position(new, value), self.residual_bits, rounding), new, all_finite)

    def encode_under(self, held: Encoded, value: Expr) -> Encoded:
        return held._replace(code=self.element.code_of(self._position(held.scales, value), self.residual_bits, NEAREST))

    def _unless_too_wide(self, items: tuple[Expr, ...], value: Expr, span: int) -> _Scales:
        """Zeros, which are fitted again, where no block of a span uses enough of its range."""
        scale, offset = self._scale(items), self._offset(items) if self.kind.has_offset else 0.0
        reach = maximum(*(abs(scale * end - offset) for end in (self.element.lowest, self.element.highest)))
        is_used = block_any(abs(value) > reach * LEAST_USE, span) | (block_max(magnitude_bits(value), span) == 0)
        return _Scales(*(where(is_used, each, 0) for each in items))

    def _position(self, items: tuple[Expr, ...], value: Expr) -> Expr:
        """Among the levels. It is zero where that is not finite, as each vendor's NaN would give another code."""
        shifted = value + self._offset(items) if self.kind.has_offset else value
        position = shifted * (1.0 / self._scale(items))
        return where(is_finite(position), position, 0.0)

    def _fitted(self, old: _Scales, is_outgrown: Expr, value: Expr, block_size: int) -> _Scales:
        def highest(values: Expr) -> Expr:
            return as_float(maximum(block_max(as_int(where(is_finite(values), values, 0.0)), block_size), 0))

        new, low, high, counts = old, self.element.lowest, self.element.highest, is_finite(value)
        above, below = highest(value), highest(-value)
        if self.kind.has_offset:
            wanted = below if self.kind.largest_factor else -below
            own, shared, is_outgrown = self._at_least(wanted, is_outgrown, old.block_offsets, old.super_offsets, counts)
            new = new._replace(block_offsets=own, super_offsets=shared)
            wanted = highest(value + self._offset(new)) * (1 / high)
            # Under a smaller scale, a value just below the offset would no longer fit.
            wanted = where(~is_outgrown & (self._scale(old) > wanted), self._scale(old), wanted)
        else:  # there are more levels below zero, so the larger extreme goes there
            size = maximum(maximum(above, below) * (1 / -low), minimum(above, below) * (1 / high))
            wanted = where(above > below, -size, size)
        own, shared, _ = self._at_least(wanted, is_outgrown, old.scales, old.super_scales, counts)
        return new._replace(scales=own, super_scales=shared)

    def _at_least(
        self, wanted: Expr, is_needed: Expr, own: Expr, shared: Expr, counts: Expr
    ) -> tuple[Expr, Expr, Expr]:
        """New items where they are needed, for a number with the sign of `wanted` and at least its size.

        If the shared factor has to grow, all of its blocks need new ones. The last result says where they got them.
        `counts` is for each element, as a reduction needs.
        """
        size = where(is_finite(wanted), abs(wanted), 0.0)
        if not (top := self.kind.largest_factor):
            return (
                where(is_needed, _FP16.code_for(size, size) | where(wanted < 0.0, _FP16_SIGN, 0), own),
                shared,
                is_needed,
            )
        least = as_float(block_max(as_int(where(is_needed & counts, size * (1 / top), 0.0)), SUPER_BLOCK))
        unit = floats.decode_float16(shared)
        grows = ~(least <= (maximum(unit, 0.0) if self.kind.has_offset else abs(unit)))
        shared = where(grows, _FP16.code_for(least, least), shared)
        unit = floats.decode_float16(shared)
        count = round_to_int(minimum(where(size > 0.0, size / abs(unit) + 0.499, 0.0), float(top)))
        count = maximum(count, where(size > 0.0, 1, 0))
        count = count if self.kind.has_offset else where((wanted < 0.0) ^ (unit < 0.0), -count, count)
        return where(is_needed | grows, count, own), shared, is_needed | grows

    def _scale(self, items: tuple[Expr, ...]) -> Expr:
        return self._number(items[0], items[2])

    def _offset(self, items: tuple[Expr, ...]) -> Expr:
        """The older types store the lowest value, which is its negative."""
        offset = self._number(items[1], items[3])
        return offset if self.kind.largest_factor else -offset

    def _number(self, own: Expr, shared: Expr) -> Expr:
        if not self.kind.largest_factor:
            return floats.decode_float16(own)
        return floats.decode_float16(shared) * to_float(sign_extend(own, 8))


class AffineResidual(ResidualCodec, AffineCodec):
    base: AffineCodec

    def __init__(self, base: AffineCodec, residual_bits: int) -> None:
        AffineCodec.__init__(self, base.name, base.kind)
        ResidualCodec.__init__(self, base, residual_bits)

    def _has_scale(self, held: Encoded) -> Expr:
        return abs(self._scale(held.scales)) > 0.0

    def _is_inside(self, held: Encoded) -> Expr:
        code = self._base_code(held.code)
        return (code > 0) & (code < (1 << self.base.bits) - 1) & self._has_scale(held)


_IQ4 = Table("iq4", (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113), version=4)
_KINDS = {
    "q8_0": Kind(Unsigned(8, zero=128), 32),
    "q4_0": Kind(Unsigned(4, zero=8), 32),
    "q4_1": Kind(Unsigned(4), 32, has_offset=True),
    "q5_0": Kind(Unsigned(5, zero=16), 32),
    "q5_1": Kind(Unsigned(5), 32, has_offset=True),
    "q2_k": Kind(Unsigned(2), 16, has_offset=True, largest_factor=15),
    "q3_k": Kind(Unsigned(3, zero=4), 16, largest_factor=31),
    "q4_k": Kind(Unsigned(4), 32, has_offset=True, largest_factor=63),
    "q5_k": Kind(Unsigned(5), 32, has_offset=True, largest_factor=63),
    "q6_k": Kind(Unsigned(6, zero=32), 16, largest_factor=127),
    "iq4_nl": Kind(_IQ4, 32),
    "iq4_xs": Kind(_IQ4, 32, largest_factor=31),
}
GGUF_FORMATS = {name: Encoding(AffineCodec(name, kind), kind.block_size) for name, kind in _KINDS.items()}
