"""Cuts a large tensor along its first dimension, so that an operator decodes only a part of it at a time."""

import math

from torch import Tensor

from lowbit.formats.layout import BLOCK_SIZES, MIN_ROW_LENGTH


def slabs_of(tensor: Tensor, size: int) -> list[slice]:
    """Ranges of rows with about `size` elements. No two share a block, in any format."""
    columns = max(math.prod(tensor.shape[1:]), 1)
    unit = 1 if columns >= MIN_ROW_LENGTH else max(BLOCK_SIZES)  # the blocks of short rows span rows
    rows = max(size // columns // unit, 1) * unit
    return [slice(start, start + rows) for start in range(0, len(tensor), rows)]
