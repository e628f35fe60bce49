"""What every block format provides."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from lowbit.formats.layout import Layout
from lowbit.formats.noise import Rounding
from lowbit.ir import INFINITY_BITS, Expr, as_float, as_int, block_max, maximum, shortcut


class Encoded(NamedTuple):
    code: Expr  # only its low bits are stored
    scales: tuple[Expr, ...]
    ordinary: Expr  # if true, the code is no special one, such as NaN's


class Buffer(NamedTuple):
    """One of the tensors that hold a format's bytes."""

    name: str  # stored in files
    dtype: torch.dtype
    bits: int  # of each item: 1, 2, 4, 8 or 32 for an element, and 8, 16 or 32 for a block
    per_block: int = 0  # how many items a block has, or 0 if each element has one
    span: int = 0  # the elements that share those items, where that is more than a block


Items = Mapping[str, Sequence[Expr]]  # by buffer, the bits of an element's item or of a block's items


class Codec(ABC):
    """Maps a block of floats to a `bits`-wide code for each, and `scale_count` floats for the block.

    All-zero bytes decode to zeros, and encoding decoded values gives the same values back.
    """

    name: str  # stored in checkpoints
    bits: int
    scale_count: int
    version = 1  # of the stored format that added it
    holds_negatives = True
    proportional_to_scales = False
    keeps_scales = False  # what it encodes depends on the scales that are held
    has_useful_shortcuts = True
    lowest_scale = 0.0

    @abstractmethod
    def encode(self, value: Expr, block_size: int, rounding: Rounding) -> Encoded: ...

    @abstractmethod
    def read(self, stored_code: Expr, scales: tuple[Expr, ...]) -> Encoded: ...

    @abstractmethod
    def decode(self, encoded: Encoded) -> Expr: ...

    def encode_over(self, held: Encoded, value: Expr, block_size: int, rounding: Rounding) -> Encoded:
        """Encode the values that replace a block's."""
        return self.encode(value, block_size, rounding)

    def encode_under(self, held: Encoded, value: Expr) -> Encoded:
        """For a weight's codec: to nearest, under the scales that are held. A value past the last level is clipped."""
        raise NotImplementedError

    def expecting(self, signed: bool) -> Codec:
        """One that gives the same bits, and may be faster if its blocks do or do not hold negative values."""
        return self

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """The first two are the codes and the scales. A codec with other buffers overrides the next two methods too."""
        return Buffer("codes", torch.uint8, self.bits), Buffer("scales", torch.float32, 32, self.scale_count)

    def to_items(self, encoded: Encoded) -> Items:
        return {"codes": [encoded.code], "scales": list(map(as_int, encoded.scales))}

    def from_items(self, items: Items) -> Encoded:
        return self.read(items["codes"][0], tuple(map(as_float, items["scales"])))

    @functools.cached_property
    def buffer_names(self) -> tuple[str, ...]:
        return tuple(buffer.name for buffer in self.buffers)

    @functools.cached_property
    def longest_span(self) -> int:
        return max(buffer.span for buffer in self.buffers)

    def __repr__(self) -> str:
        return self.name

    def __deepcopy__(self, memo: object) -> Codec:
        return self  # codecs are compared by identity


class Encoding(NamedTuple):
    codec: Codec
    block_size: int
    # The rows and columns of a tensor's matrices, if each is stored transposed, so that blocks run down its columns.
    transposed: tuple[int, int] | None = None

    def layout_of(self, shape: Sequence[int]) -> Layout:
        if self.transposed and len(shape) <= 2 and math.prod(shape) == math.prod(self.transposed):
            return Layout.of(self.transposed[::-1])
        return Layout.of(tuple(shape))

    @property
    def alignment(self) -> int:
        """A row can be cut at multiples of this."""
        return max(self.block_size, self.codec.longest_span)


def largest_finite(magnitude_bits: Expr, block_size: int) -> tuple[Expr, Expr]:
    """The bits of each block's largest finite magnitude, and whether the whole block is finite.

    An infinity or NaN must not set the scale, or it would spoil its neighbours.
    """
    largest = block_max(magnitude_bits, block_size)
    all_finite = largest < INFINITY_BITS
    # One more exponent makes exactly the non-finite patterns wrap round to negative numbers.
    exponent_unit = 1 << 23
    among_finite = maximum(block_max(magnitude_bits + exponent_unit, block_size), exponent_unit) - exponent_unit
    return shortcut(all_finite, largest, among_finite), all_finite
