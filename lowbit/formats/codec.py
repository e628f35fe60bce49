"""What every block format provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from lowbit.formats.expr import INFINITY_BITS, Expr, block_max, maximum, shortcut
from lowbit.formats.noise import Rounding


class Encoded(NamedTuple):
    code: Expr  # only its low bits are stored
    scales: tuple[Expr, ...]
    ordinary: Expr  # if true, the code is no special one, such as NaN's


class Codec(ABC):
    """Maps a block of floats to a `bits`-wide code for each, and `scale_count` floats for the block.

    All-zero bytes decode to zeros, and encoding decoded values gives the same values back.
    """

    name: str  # stored in checkpoints
    bits: int
    scale_count: int
    holds_negatives = True
    proportional_to_scales = False
    has_useful_shortcuts = True
    lowest_scale = 0.0

    @abstractmethod
    def encode(self, value: Expr, block_size: int, rounding: Rounding) -> Encoded: ...

    @abstractmethod
    def read(self, stored_code: Expr, scales: tuple[Expr, ...]) -> Encoded: ...

    @abstractmethod
    def decode(self, encoded: Encoded) -> Expr: ...

    def __repr__(self) -> str:
        return self.name

    def __deepcopy__(self, memo: object) -> Codec:
        return self  # codecs are compared by identity


class Encoding(NamedTuple):
    codec: Codec
    block_size: int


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
