"""What a kernel function is given: a trace that records it, and a slot for each operand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from lowbit.formats import floats
from lowbit.formats.codec import Encoding
from lowbit.formats.noise import NEAREST, NoiseSource, Rounding
from lowbit.ir import UNIFORM, Expr, Op, as_float, as_int, block_any, block_max, shortcut, sign_extend, where


class Field(NamedTuple):
    """An integer of `bits` bits for each `span` elements: number `plane` of `planes` interleaved in a buffer."""

    buffer: str
    bits: int
    span: int = 1
    plane: int = 0
    planes: int = 1

    def __str__(self) -> str:
        return f"{self.buffer}[{self.plane}]" if self.planes > 1 else self.buffer


class Scalars:
    """`scalars.lr` stands for the number that a job gives under "lr". Numbers can change without compiling anything."""

    def __getattr__(self, name: str) -> Expr:
        return Expr(Op.SCALAR, "float", UNIFORM, detail=name)


class Trace:
    """The first argument of a kernel function."""

    def __init__(self) -> None:
        self.scalars = Scalars()
        self.noise = NoiseSource(Expr(Op.KEY, "int", UNIFORM), Expr(Op.STEP, "int", UNIFORM), Expr(Op.INDEX, "int", 1))
        self.stores: dict[Field, Expr] = {}
        self.useful_shortcuts: dict[str, bool] = {}  # by each quantized operand's name
        self.skip_if: Expr | None = None  # one bool for the tensor. If it is true, nothing is stored

    def stochastic(self) -> Rounding:
        """Fresh noise for one stochastic rounding."""
        return self.noise.next_rounding()


def _load(field: Field) -> Expr:
    return Expr(Op.LOAD, "int", field.span, detail=field)


class PlainSlot:
    """An ordinary tensor. `value` is what it held when the kernel began, as FP32 or int32."""

    def __init__(self, trace: Trace, name: str, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.is_exact = dtype == torch.float32
        self.buffer_names = [name]
        self._trace = trace
        self._field = Field(name, 8 * dtype.itemsize)
        self.value = self._decode(_load(self._field))

    def store(self, value: Expr, rounding: Rounding = NEAREST) -> Expr:
        """Round and write `value`, and return what will be read back."""
        return self.store_bits(self._encode(value, rounding))

    update = store

    def store_bits(self, bits: Expr) -> Expr:
        self._trace.stores[self._field] = bits
        return self._decode(bits)

    def rounded(self, value: Expr) -> Expr:
        """What `store` would return."""
        return self._decode(self._encode(value, NEAREST))

    def _encode(self, value: Expr, rounding: Rounding) -> Expr:
        if self.dtype == torch.bfloat16:
            return floats.encode_bfloat16(value, rounding)
        if self.dtype == torch.float16:
            return floats.encode_float16(value, rounding)
        return as_int(value) if self.is_exact else value

    def _decode(self, code: Expr) -> Expr:
        if self.dtype == torch.bfloat16:
            return floats.decode_bfloat16(code)
        if self.dtype == torch.float16:
            return floats.decode_float16(code)
        return as_float(code) if self.is_exact else sign_extend(code, self._field.bits)


class PackedSlot:
    """A quantized tensor. `value` and `scales` are what it held when the kernel began, as FP32."""

    is_exact = False

    def __init__(self, trace: Trace, name: str, encoding: Encoding) -> None:
        self._trace, self._name = trace, name
        self.codec, self.block_size, _ = encoding
        self.span = max(self.block_size, self.codec.longest_span)  # the values that share any item
        trace.useful_shortcuts[name] = self.codec.has_useful_shortcuts
        self.buffer_names = [f"{name}.{each}" for each in self.codec.buffer_names]
        self._fields = {
            each.name: [
                Field(buffer, each.bits, each.span or self.block_size, plane, each.per_block)
                for plane in range(each.per_block)
            ]
            or [Field(buffer, each.bits)]
            for buffer, each in zip(self.buffer_names, self.codec.buffers)
        }
        self.items = {name: list(map(_load, fields)) for name, fields in self._fields.items()}
        self.held = self.codec.from_items(self.items)
        self.value, self.scales = self.codec.decode(self.held), self.held.scales

    def expecting(self, signed: bool) -> PackedSlot:
        """The same slot, with shortcuts for blocks that do or do not hold negative values."""
        return PackedSlot(self._trace, self._name, Encoding(self.codec.expecting(signed), self.block_size))

    def store(self, value: Expr, rounding: Rounding = NEAREST) -> Expr:
        """Round and write `value`, and return what will be read back."""
        encoded = self.codec.encode_over(self.held, value, self.block_size, rounding)
        self.store_items(self.codec.to_items(encoded))
        return self.codec.decode(encoded)

    def store_items(self, items: Mapping[str, Sequence[Expr]]) -> None:
        """Write these bits to the buffers that they are named after, and leave the others."""
        self._trace.stores.update(self._by_field(items))

    def update(self, value: Expr, rounding: Rounding = NEAREST) -> Expr:
        """Like `store`, but a block whose values have not changed keeps its bytes, whatever the noise."""
        changed = block_any(value != self.value, self.span)
        surely_changed = block_max(as_int(value) ^ as_int(self.value), self.span) > 0

        def if_changed(new: Expr, old: Expr) -> Expr:
            return shortcut(surely_changed, new, where(changed, new, old))

        encoded = self.codec.encode_over(self.held, value, self.block_size, rounding)
        for field, item in self._by_field(self.codec.to_items(encoded)).items():
            self._trace.stores[field] = if_changed(item, _load(field))
        return if_changed(self.codec.decode(encoded), value)

    def rounded(self, value: Expr) -> Expr:
        """What `store` would return."""
        return self.codec.decode(self.codec.encode_over(self.held, value, self.block_size, NEAREST))

    def _by_field(self, items: Mapping[str, Sequence[Expr]]) -> dict[Field, Expr]:
        return {field: item for name in items for field, item in zip(self._fields[name], items[name], strict=True)}


Slot = PlainSlot | PackedSlot
