"""Where the blocks of a tensor lie."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

# Shorter rows would spend too many bytes on scales, so their blocks span rows.
MIN_ROW_LENGTH = 128
BLOCK_SIZES = tuple(1 << power for power in range(4, 13))


class Layout(NamedTuple):
    """A tensor's elements in row-major order, as a matrix whose rows are each cut into blocks.

    The layout does not depend on the block size, so the blocks of a weight and of its state always nest.
    """

    rows: int
    columns: int

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def of(shape: tuple[int, ...]) -> Layout:
        columns = math.prod(shape[1:])
        return Layout(shape[0], columns) if columns >= MIN_ROW_LENGTH else Layout(1, math.prod(shape))

    @property
    def numel(self) -> int:
        return self.rows * self.columns

    def regions(self, size: int) -> Iterator[Region]:
        """Cut into regions of at most `size` elements, which must be a multiple of the block size."""
        if self.columns > size:
            for row in range(self.rows):
                for column in range(0, self.columns, size):
                    yield Region(row, column, Layout(1, min(size, self.columns - column)))
        elif self.columns:
            rows = size // self.columns
            for row in range(0, self.rows, rows):
                yield Region(row, 0, Layout(min(rows, self.rows - row), self.columns))

    def cover(self, start: int, stop: int, block_size: int) -> Region:
        """The smallest region that holds the elements from `start` up to `stop`."""
        if start >= stop:
            return Region(0, 0, Layout(0, self.columns))
        row, column = divmod(start, self.columns)
        rows = ceil_div(stop, self.columns) - row
        if rows > 1:
            return Region(row, 0, Layout(rows, self.columns))
        first = column - column % block_size
        last = min(ceil_div(column + stop - start, block_size) * block_size, self.columns)
        return Region(row, first, Layout(1, last - first))

    def start_of(self, region: Region) -> int:
        return region.row * self.columns + region.column


class Region(NamedTuple):
    """Consecutive elements that share no block with the rest: whole rows, or whole blocks of one row."""

    row: int
    column: int
    layout: Layout


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def are_counts(values: object) -> bool:
    """Whether this is a list or tuple of non-negative integers, as a shape that was read from a file has to be."""
    return isinstance(values, list | tuple) and all(type(value) is int and 0 <= value < 2**63 for value in values)


def check_block_size(block_size: object) -> None:
    if type(block_size) is not int or block_size not in BLOCK_SIZES:
        raise ValueError(
            f"block_size must be a power of two from {BLOCK_SIZES[0]} to {BLOCK_SIZES[-1]}, not {block_size!r}."
        )
