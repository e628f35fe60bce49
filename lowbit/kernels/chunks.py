"""How many elements are worked on at a time, wherever a large tensor must not be decoded or copied whole."""

import math

import torch
from torch import Tensor

from lowbit.formats.layout import BLOCK_SIZES, MIN_ROW_LENGTH

# Enough to outweigh the cost of a call, and on a CPU few enough to stay in cache.
CPU_CHUNK_SIZE = 1 << 20
ACCELERATOR_CHUNK_SIZE = 1 << 24


def chunk_size(device: torch.device) -> int:
    return CPU_CHUNK_SIZE if device.type == "cpu" else ACCELERATOR_CHUNK_SIZE


def kernel_chunk_size(device: torch.device, is_fused: bool) -> int:
    """The reference back end holds some twenty temporaries of this size. It is a multiple of every block size."""
    share = 2 if device.type != "cpu" else 1 if is_fused else 8
    return max(chunk_size(device) // share, 4096)


def slabs_of(tensor: Tensor, size: int) -> list[slice]:
    """Ranges of rows, so that an operator decodes a part at a time. Each has about `size` elements, in whole blocks."""
    columns = max(math.prod(tensor.shape[1:]), 1)
    unit = 1 if columns >= MIN_ROW_LENGTH else max(BLOCK_SIZES)  # the blocks of short rows span rows
    rows = max(size // columns // unit, 1) * unit
    return [slice(start, start + rows) for start in range(0, len(tensor), rows)]


def product_slab_size(device: torch.device) -> int:
    """A product needs more elements than elementwise work does to run at full speed."""
    return 4 * chunk_size(device)
