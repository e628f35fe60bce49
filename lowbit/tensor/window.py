"""Where a view's elements lie among a payload's blocks."""

import functools
import math
from typing import NamedTuple

from lowbit import compat
from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout, Region, ceil_div


class Window(NamedTuple):
    region: Region  # the blocks that hold the view's elements
    offset: int  # of its first element, from the region's first
    is_dense: bool  # nothing else lies between its first element and its last
    fills_region: bool  # the region holds nothing else, in whatever order
    is_region: bool  # and the view has the same order and the same rows


@functools.lru_cache(maxsize=4096)  # each layer makes the same few views at every step
def window_of(
    stored: Layout, encoding: Encoding, shape: tuple[int, ...], strides: tuple[int, ...], start: int
) -> Window:
    numel, extent = math.prod(shape), compat.extent_of(shape, strides)
    if numel and start + extent > stored.numel:
        raise ValueError(f"a view of shape {tuple(shape)} reaches past the {stored.numel} stored values")
    unit = math.prod(encoding.transposed) if encoding.transposed and numel else 1  # such a matrix cannot be cut
    alignment = math.lcm(encoding.alignment, unit) if stored.rows == 1 else encoding.alignment
    region = stored.cover(start - start % unit, ceil_div(start + extent, unit) * unit, alignment)
    is_row_major = all(size == 1 or strides[dim] == math.prod(shape[dim + 1 :]) for dim, size in enumerate(shape))
    return Window(
        region,
        start - stored.start_of(region) if numel else 0,
        is_dense=extent == numel,
        fills_region=extent == numel == region.layout.numel,
        is_region=is_row_major and region.layout == encoding.layout_of(shape),
    )
