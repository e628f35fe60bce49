"""A product of a few rows with a quantized weight, as back ends are told about it.

The kernel decodes the weight in registers with the codec's own graph, so every format has one. It reads only the
served codes and scales, rounds no input, and sums in FP32.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from lowbit.formats.codec import Encoding
from lowbit.ir import Expr, Op, in_order
from lowbit.kernels.program import Program, Storage, record
from lowbit.kernels.trace import Slot, Trace

COLUMN_MULTIPLE = 16  # the smallest block. Rows must be a multiple of it long
ROWS_AT_ONCE = (1, 2, 4, 8)  # of the input. Each is a kernel of its own


class ProductJob(NamedTuple):
    """`output = inputs @ weight.T + bias`. A kernel gets these int64s, and then the address of each weight buffer."""

    inputs: int  # addresses of contiguous tensors of one dtype
    output: int
    bias: int  # or 0
    ends: int  # or 0. For a stack of matrices: as int32, where the inputs of each end
    input_rows: int
    matrices: int
    rows: int  # of each matrix
    columns: int


Launch = Callable[[ProductJob, list[int]], None]


class Conversion(NamedTuple):
    """The graph that turns the loads of one storage into the bits of another."""

    program: Program
    result: Expr

    @property
    def loads(self) -> list[Expr]:
        return [node for node in in_order([self.result]) if node.op is Op.LOAD]

    def buffer_number(self, load: Expr) -> int:
        return list(self.program.buffers).index(load.detail.buffer) - 1  # the target is the first


class Product(NamedTuple):
    decode: Conversion  # a weight to FP32
    widen: Conversion  # an input or a bias to FP32
    narrow: Conversion  # a sum to the output's dtype
    rows_at_once: int

    @property
    def digest(self) -> str:
        return repr([self.rows_at_once, *(each.program.digest for each in (self.decode, self.widen, self.narrow))])


@functools.cache
def product_for(encoding: Encoding, dtype: torch.dtype, rows_at_once: int) -> Product:
    wide = torch.float32
    return Product(_conversion(encoding, wide), _conversion(dtype, wide), _conversion(wide, dtype), rows_at_once)


def _conversion(source: Storage, target: torch.dtype) -> Conversion:
    program = record(_copy, target=target, source=source)
    (result,) = program.general.stores.values()
    return Conversion(program, result)


def _copy(trace: Trace, target: Slot, source: Slot) -> None:
    target.store(source.value)
