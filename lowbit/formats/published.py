"""The codecs of published checkpoints, which keep a block's scale for as long as its values fit.

A published scale is not its block's largest magnitude's, so fitting it again would round every code again.
"""

import itertools
from collections.abc import Iterable

import torch

from lowbit.formats.codec import Buffer, Codec, Encoded, Items
from lowbit.formats.elements import E2M1, E4M3, INT8, NF4, Element, Integer
from lowbit.formats.noise import NEAREST, Rounding, second_fraction_of
from lowbit.formats.residual import ResidualCodec
from lowbit.formats.scale_types import FLOAT_SCALES, SCALE_TYPES, TWO_LEVEL_SCALES, ScaleType
from lowbit.ir import (
    INFINITY_BITS,
    Expr,
    as_float,
    as_int,
    block_max,
    clamp,
    constant,
    is_finite,
    magnitude_bits,
    maximum,
    round_to_int,
    shortcut,
    sign_extend,
    to_float,
    where,
)

TENSOR_SCALE_SPAN = 256  # each run of this many elements has a copy of NVFP4's scale for the tensor
UNSET_TENSOR_SCALE = 2.0**-20  # stands for one that is zero
_SLACK = 1 + 2.0**-20  # a value that was decoded at the end of the range must still fit
LEAST_USE = 0.4  # a block that uses less of its range gets a smaller scale. Published ones use half or more


class PublishedCodec(Codec):
    """Decodes to `(level - zero point) * scale`. An `Encoded` has the bits of the block's items as its scales.

    Where several blocks share a scale, each has a copy. A kernel lets a block's copy grow alone, and
    `lowbit.kernels.library.shared_scales` then makes them equal again.
    """

    scale_count, keeps_scales = 1, True
    residual_bits = 0

    def __init__(self, element: Element, scale_type: ScaleType, has_zero_point: bool, is_shared: bool) -> None:
        self.element, self.scale_type = element, scale_type
        self.has_zero_point, self.is_shared = has_zero_point, is_shared
        self.has_tensor_scale = scale_type.name in TWO_LEVEL_SCALES
        self.name = ":".join([element.name, scale_type.name, *["zero"] * has_zero_point, *["shared"] * is_shared])
        self.bits, self.version = element.bits, element.version

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        dtype = self.scale_type.dtype
        return (
            Buffer("codes", torch.uint8, self.element.bits),
            Buffer("scales", dtype, 8 * dtype.itemsize, 1),
            *[Buffer("zero_points", torch.int8, 8, 1)] * self.has_zero_point,
            *[Buffer("tensor_scales", torch.float32, 32, 1, TENSOR_SCALE_SPAN)] * self.has_tensor_scale,
        )

    def to_items(self, encoded: Encoded) -> Items:
        items = {"codes": [encoded.code], "scales": encoded.scales[:1]}
        return {**items, "zero_points": encoded.scales[1:]} if self.has_zero_point else items

    def from_items(self, items: Items) -> Encoded:
        names = [name for name in ("scales", "zero_points", "tensor_scales") if name in items]
        return self.read(items["codes"][0], tuple([items[name][0] for name in names]))

    def read(self, stored_code: Expr, scales: tuple[Expr, ...]) -> Encoded:
        return Encoded(self.element.read(stored_code), scales, constant(True, "bool"))

    def decode(self, encoded: Encoded) -> Expr:
        level = self.element.level_of(encoded.code, self.residual_bits)
        level = level - self._zero_point(encoded.scales) if self.has_zero_point else level
        return level * self._scale(encoded.scales)

    def encode(self, value: Expr, block_size: int, rounding: Rounding) -> Encoded:
        raise TypeError(f"{self} encodes only over the block that is held.")

    def encode_over(self, held: Encoded, value: Expr, block_size: int, rounding: Rounding) -> Encoded:
        if rounding.dither is not None and not self.residual_bits:
            value = self._rounded_past_the_ends(held.scales, value, second_fraction_of(rounding.dither))
        above, below = self._extremes(value, block_size)
        fitted, is_kept = self._fitted(held.scales, above, below), self._fits(held.scales, above, below)
        if not self.is_shared:
            is_small = self._span(above, below) < self._scale(held.scales) * LEAST_USE
            is_kept &= ~is_small | (above + below == 0.0)
        scales = [where(is_kept, old, new) for old, new in zip(held.scales, fitted)]
        largest = block_max(magnitude_bits(value), block_size)
        all_finite = largest < INFINITY_BITS
        scales[0] = where(all_finite, scales[0], self.scale_type.nan_code)  # these formats have no code for it
        items = (scales[0], held.scales[1]) if self.has_tensor_scale else tuple(scales)
        return Encoded(self.code_under(items, value, rounding, as_float(largest)), items, all_finite)

    def encode_under(self, held: Encoded, value: Expr) -> Encoded:
        return held._replace(code=self.code_under(held.scales, value, NEAREST))

    def code_under(self, items: tuple[Expr, ...], value: Expr, rounding: Rounding, largest: Expr | None = None) -> Expr:
        scale = self._scale(items)
        inverse = where(scale >= 2.0**-127, 1.0 / scale, 0.0)
        scaled = where(is_finite(value * inverse), value * inverse, 0.0)  # each vendor's NaN would give another code
        scaled = scaled if largest is None else shortcut(is_finite(largest * inverse), value * inverse, scaled)
        scaled = scaled + self._zero_point(items) if self.has_zero_point else scaled
        return self.element.code_of(scaled, self.residual_bits, rounding)

    def _rounded_past_the_ends(self, items: tuple[Expr, ...], value: Expr, threshold: Expr) -> Expr:
        """Round stochastically between each end and a level one gap past it, which then makes the scale grow.

        Without a residual, clipping would drop every small update that points out of the range.
        """
        scale, zero_point = self._scale(items), self._zero_point(items) if self.has_zero_point else 0.0
        low, high = ((end - zero_point) * scale for end in (self.element.lowest, self.element.highest))
        gap = where(value < low, -self.element.gaps[0], self.element.gaps[1]) * scale
        end = where(value < low, low, high)
        share = (value - end) / gap
        return where((share > 0.0) & (share < 1.0), where(share > threshold, end + gap, end), value)

    def _extremes(self, value: Expr, block_size: int) -> tuple[Expr, Expr]:
        """How far each block reaches above zero, and below."""
        if self.element.is_sign_and_magnitude:
            largest = as_float(block_max(magnitude_bits(value), block_size))
            return largest, largest
        above, below = (as_float(maximum(block_max(as_int(x), block_size), 0)) for x in (value, -value))
        return above, below

    def _fits(self, items: tuple[Expr, ...], above: Expr, below: Expr) -> Expr:
        return self._least_scale(items, above, below) <= self._scale(items) * _SLACK

    def _least_scale(self, items: tuple[Expr, ...], above: Expr, below: Expr) -> Expr:
        low, high = self.element.reach(self.residual_bits)
        if not self.has_zero_point:
            return maximum(above * (1 / high), below * (1 / -low))
        zero_point = self._zero_point(items)
        return maximum(above / (high - zero_point), below / (zero_point - low))

    def _span(self, above: Expr, below: Expr) -> Expr:
        """The scale that puts the extremes on the first and the last level."""
        low, high = self.element.lowest, self.element.highest
        return (above + below) / (high - low) if self.has_zero_point else maximum(above / high, below / -low)

    def _fitted(self, held: tuple[Expr, ...], above: Expr, below: Expr) -> tuple[Expr, ...]:
        wanted, rest = self._span(above, below), held[1:]
        if self.has_zero_point:
            low, high = self.element.lowest, self.element.highest
            position = where(is_finite(wanted) & (wanted > 0.0), below / wanted, 0.0) + low
            rest = (round_to_int(clamp(position, low, high)),)
        least = self._least_scale((held[0], *rest), above, below)
        if self.has_tensor_scale:
            unit = self._times_tensor_scale(constant(1.0, "float"), held[1])
            wanted, least = wanted / unit, least / unit
        return self.scale_type.code_for(wanted, least), *rest

    def _scale(self, items: tuple[Expr, ...]) -> Expr:
        scale = self.scale_type.decode(items[0])
        return self._times_tensor_scale(scale, items[1]) if self.has_tensor_scale else scale

    def _times_tensor_scale(self, scale: Expr, bits: Expr) -> Expr:
        if self.scale_type.name == "e4m3":
            return scale * where(bits == 0, UNSET_TENSOR_SCALE, as_float(bits))
        return scale / where(bits == 0, 1 / UNSET_TENSOR_SCALE, as_float(bits))

    def _zero_point(self, items: tuple[Expr, ...]) -> Expr:
        return to_float(sign_extend(items[1], 8))


class PublishedResidual(ResidualCodec, PublishedCodec):
    base: PublishedCodec

    def __init__(self, base: PublishedCodec, residual_bits: int) -> None:
        PublishedCodec.__init__(self, base.element, base.scale_type, base.has_zero_point, base.is_shared)
        ResidualCodec.__init__(self, base, residual_bits)

    def _has_scale(self, held: Encoded) -> Expr:
        return self._scale(held.scales) > 0.0

    def _is_inside(self, held: Encoded) -> Expr:
        level = self.element.level_of(self._base_code(held.code), 0)
        return (level > self.element.lowest) & (level < self.element.highest) & self._has_scale(held)

    def _allowed(self, base_code: Expr, residual: Expr) -> Expr:
        if not self.element.is_sign_and_magnitude:
            return residual
        return where((self.element.level_of(base_code, 0) == 0.0) & (residual < 0), ~residual, residual)


def published_codecs(kinds: Iterable[tuple[Element, str | None]]) -> dict[tuple[str, str, bool, bool], PublishedCodec]:
    """By element, type of scale, whether it has zero points, and whether several blocks share a scale."""
    codecs = {}
    for element, scale in (*kinds, (INT8, None), (E4M3, None), (NF4, "fp32"), (E2M1, "e4m3-over")):
        scales = [scale] if scale else FLOAT_SCALES.values()
        zero_points = {False, isinstance(element, Integer)}
        for key in itertools.product(scales, zero_points, {False, scale not in TWO_LEVEL_SCALES}):
            codecs[(element.name, *key)] = PublishedCodec(element, SCALE_TYPES[key[0]], *key[1:])
    return codecs
