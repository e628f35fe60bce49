"""Records what a kernel function loads, computes and stores, for a back end to translate."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lowbit.formats import floats
from lowbit.formats.codec import Encoding
from lowbit.formats.expr import (
    UNIFORM,
    Expr,
    as_float,
    as_int,
    block_any,
    equal,
    in_order,
    shortcut,
    sign_extend,
    truncate,
    where,
)
from lowbit.formats.noise import NEAREST, Rounding, dithers

Storage = torch.dtype | Encoding


class Field(NamedTuple):
    """An integer of `bits` bits for each `span` elements: number `plane` of `planes` interleaved in a buffer."""

    buffer: int
    bits: int
    span: int = 1
    plane: int = 0
    planes: int = 1


class Trace:
    """The first argument of a kernel function: its run-time numbers and its rounding noise."""

    def __init__(self) -> None:
        self.stores: dict[Field, Expr] = {}
        self.buffer_count = 0
        self._scalar_positions = itertools.count()
        self._key, self._step = Expr("key", "int", UNIFORM), Expr("step", "int", UNIFORM)
        self._index = Expr("index", "int", 1)
        self._dithers = dithers(self._key, self._step, self._index)

    def scalars(self, count: int) -> list[Expr]:
        """The job's next `count` scalars."""
        return [Expr("scalar", "float", UNIFORM, detail=next(self._scalar_positions)) for _ in range(count)]

    def take_step_from_scalars(self) -> None:
        """Key the noise by the next scalar, which unlike `Noise.step` can live on the device."""
        self._dithers = dithers(self._key, truncate(self.scalars(1)[0]), self._index)

    def stochastic(self) -> Rounding:
        """Fresh noise for one stochastic rounding."""
        return Rounding(next(self._dithers))

    def salted(self, salt: Expr) -> Rounding:
        """Noise that also depends on `salt`, which may differ from block to block."""
        return Rounding(next(dithers(self._key ^ salt, self._step, self._index)))

    def new_buffer(self) -> int:
        self.buffer_count += 1
        return self.buffer_count - 1


def _load(field: Field) -> Expr:
    return Expr("load", "int", field.span, detail=field)


class PlainSlot:
    """An ordinary tensor. `value` is what it held when the kernel began, as FP32 or int32."""

    def __init__(self, trace: Trace, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.is_exact = dtype == torch.float32
        self._trace = trace
        self._field = Field(trace.new_buffer(), 8 * dtype.itemsize)
        self.value = self._decode(_load(self._field))

    def store(self, value: Expr, rounding: Rounding = NEAREST) -> Expr:
        """Round and write `value`, and return what will be read back."""
        code = self._trace.stores[self._field] = self._encode(value, rounding)
        return self._decode(code)

    update = store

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
    """A quantized tensor. `value` is what it held when the kernel began, as FP32."""

    is_exact = False

    def __init__(self, trace: Trace, encoding: Encoding) -> None:
        self._trace = trace
        self.codec, self.block_size = encoding
        self._code_field = Field(trace.new_buffer(), self.codec.bits)
        buffer, count = trace.new_buffer(), self.codec.scale_count
        self._scale_fields = [Field(buffer, 32, self.block_size, plane, count) for plane in range(count)]
        scales = tuple(as_float(_load(field)) for field in self._scale_fields)
        self._held = self.codec.read(_load(self._code_field), scales)
        self.value, self.scales = self.codec.decode(self._held), scales

    def store(self, value: Expr, rounding: Rounding = NEAREST) -> Expr:
        """Round and write `value`, and return what will be read back."""
        encoded = self.codec.encode(value, self.block_size, rounding)
        self._write(encoded.code, encoded.scales)
        return self.codec.decode(encoded)

    def update(self, value: Expr, rounding: Rounding = NEAREST) -> Expr:
        """Like `store`, but a block whose values have not changed keeps its bytes, whatever the noise."""
        changed = block_any(~equal(value, self.value), self.block_size)

        def if_changed(new: Expr, old: Expr) -> Expr:
            return shortcut(changed, new, where(changed, new, old))

        encoded = self.codec.encode(value, self.block_size, rounding)
        self._write(if_changed(encoded.code, self._held.code), map(if_changed, encoded.scales, self._held.scales))
        return if_changed(self.codec.decode(encoded), value)

    def rounded(self, value: Expr) -> Expr:
        """What `store` would return."""
        return self.codec.decode(self.codec.encode(value, self.block_size, NEAREST))

    def _write(self, code: Expr, scales: Iterable[Expr]) -> None:
        self._trace.stores[self._code_field] = code
        self._trace.stores.update(zip(self._scale_fields, map(as_int, scales)))


Slot = PlainSlot | PackedSlot
KernelFunction = Callable[..., None]


class Graph(NamedTuple):
    """Values to store, which are right if all `guards` hold. All loads precede all stores."""

    stores: dict[Field, Expr]
    guards: list[Expr]
    nodes: list[Expr]


@dataclass(frozen=True, eq=False)
class Program:
    """A kernel function, specialised to the storage of its operands."""

    storages: tuple[Storage, ...]
    stores: dict[Field, Expr]

    @functools.cached_property
    def general(self) -> Graph:
        return _resolve_shortcuts(self.stores, take=False)

    @functools.cached_property
    def speculative(self) -> Graph:
        codecs = [storage.codec for storage in self.storages if isinstance(storage, Encoding)]
        return _resolve_shortcuts(self.stores, take=all(codec.has_useful_shortcuts for codec in codecs))

    @functools.cached_property
    def block_sizes(self) -> list[int]:
        return sorted({storage.block_size for storage in self.storages if isinstance(storage, Encoding)})

    @functools.cached_property
    def element_buffers(self) -> set[int]:
        """The buffers that are not scales."""
        fields = [*self.stores, *(node.detail for node in self.general.nodes if node.op == "load")]
        return {field.buffer for field in fields if field.span == 1}

    @functools.cached_property
    def written_buffers(self) -> set[int]:
        return {field.buffer for field in self.stores}

    @functools.cached_property
    def written_operands(self) -> list[bool]:
        flags, buffer = [], 0
        for storage in self.storages:
            flags.append(buffer in self.written_buffers)
            buffer += 2 if isinstance(storage, Encoding) else 1
        return flags

    @functools.cached_property
    def digest(self) -> str:
        """Equal only for programs that compute the same thing."""
        number = {node: position for position, node in enumerate(in_order(self.stores.values()))}
        nodes = [(node.op, node.span, node.detail, [number[arg] for arg in node.args]) for node in number]
        stores = [(field, number[value]) for field, value in self.stores.items()]
        return hashlib.sha256(
            repr((nodes, stores, self.block_sizes, len(self.speculative.guards))).encode()
        ).hexdigest()


def _resolve_shortcuts(stores: dict[Field, Expr], take: bool) -> Graph:
    guards: list[Expr] = []
    merged: dict[tuple[object, ...], Expr] = {}  # what is written twice is computed once

    @functools.cache
    def resolve(node: Expr) -> Expr:
        if node.op == "shortcut":
            guard, simple, general = node.args
            if take:
                guards.append(resolve(guard))
            return resolve(simple if take else general)
        args = tuple(map(resolve, node.args))
        span = min(arg.span for arg in args) if args and node.op != "reduce" else node.span
        fields = (node.op, node.kind, span, args, node.detail)
        return merged.setdefault(fields, Expr(*fields))

    stores = {field: resolve(value) for field, value in stores.items()}
    return Graph(stores, list(dict.fromkeys(guards)), in_order([*guards, *stores.values()]))


@functools.cache
def record(function: KernelFunction, storages: tuple[Storage, ...]) -> Program:
    """Call `function(trace, *slots)` once, with a slot for each operand."""
    trace = Trace()
    slots = [PackedSlot(trace, each) if isinstance(each, Encoding) else PlainSlot(trace, each) for each in storages]
    function(trace, *slots)
    return Program(storages, trace.stores)
