"""How a job is cut into tiles, each of which is one kernel instance.

The blocks of all rows are numbered through, so a tile may span rows and a ragged row wastes less than one block.
"""

import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

from lowbit.formats.layout import ceil_div
from lowbit.ir import Expr, Op, dependents
from lowbit.kernels.job import Header, address_item, entry_items
from lowbit.kernels.program import Graph, Program
from lowbit.kernels.triton.dialects import Dialect

ALIGNMENT = 16
WARP = 32
VECTOR = 8  # consecutive elements that a thread takes at once, which in BF16 are 128 bits

_ROWS, _COLUMNS, _PITCH = map(Header._fields.index, ("rows", "columns", "pitch"))
_MOST_VALUES = 6600  # nodes times elements, up to which a thread's values fit its registers


class Rows(enum.Enum):
    """What a kernel may assume, from the most to the least."""

    WHOLE = "are whole blocks of a tensor of under 2**31 elements that is not cut by columns, so they count as one row"
    ALIGNED = "have lengths, and buffers' addresses in bytes, that are multiples of ALIGNMENT"
    RAGGED = "may be anything"


class Variant(NamedTuple):
    rows: Rows
    has_table: bool  # it runs many jobs from a table in memory, and otherwise one whose entry is in its arguments


class Tiling(NamedTuple):
    size: int
    warps: int
    block: int  # the program's largest, in which rows are counted
    cell: int  # its smallest
    vector: int

    @property
    def per_thread(self) -> int:
        return self.size // (self.warps * WARP)

    def count(self, entry: Sequence[int]) -> int:
        return ceil_div(entry[_ROWS] * ceil_div(entry[_COLUMNS], self.block), self.size // self.block)


@functools.cache
def tiling_of(program: Program, dialect: Dialect) -> Tiling:
    """Every thread repeats the work for its block and its tile, so it should have many elements to spread that over."""
    block, cell = max(program.block_sizes, default=256), min(program.block_sizes, default=256)
    nodes = _element_nodes(usual_graph(program))
    per_thread = next((count for count in (32, 16) if count * nodes <= _MOST_VALUES), VECTOR)
    size = max(dialect.least_warps * WARP * per_thread, block)
    warps = max(dialect.least_warps, block // (WARP * VECTOR))
    # Triton regroups a store of over 128 bits between threads, which costs much more where a cell has only a few.
    stores_floats = any(field.bits == 32 and field.span == 1 for field in program.stores)
    has_single_bits = any(node.op is Op.LOAD and node.detail.bits == 1 for node in program.general.nodes)
    has_single_bits |= any(field.bits == 1 for field in program.stores)  # half a vector of them is no whole byte
    is_halved = stores_floats and cell < 8 * per_thread and not has_single_bits
    return Tiling(size, warps, block, cell, VECTOR // 2 if is_halved else VECTOR)


def usual_graph(program: Program) -> Graph:
    """Checking the guards takes work too, which only longer shortcuts pay for."""
    is_worthwhile = _element_nodes(program.general) - _element_nodes(program.speculative) >= 8
    return program.speculative if is_worthwhile else program.general


def late_reductions(graph: Graph) -> list[Expr]:
    """Those that wait for another, as a new weight's scale does for the momentum's."""
    reductions = [node for node in graph.nodes if node.op is Op.REDUCE]
    waiting = dependents(graph.nodes, reductions)
    return [node for node in reductions if node.args[0] in waiting]


def is_light(program: Program) -> bool:
    """Whether a thread can do with two thirds of its registers. A wider one keeps memory busy with fewer warps."""
    graph = usual_graph(program)
    bits = sum(node.detail.bits for node in graph.nodes if node.op is Op.LOAD and node.span == 1)
    return bits <= 48 and _element_nodes(graph) <= 104


def rows_of(program: Program, entry: Sequence[int]) -> Rows:
    remainders = 0
    for position in _aligned_items(program):
        remainders |= entry[position] % ALIGNMENT
    if remainders:
        return Rows.RAGGED
    is_flat = (entry[_PITCH] == entry[_COLUMNS] or entry[_ROWS] == 1) and entry[_ROWS] * entry[_COLUMNS] < 2**31
    return Rows.WHOLE if is_flat and entry[_COLUMNS] % max(program.block_sizes, default=256) == 0 else Rows.ALIGNED


@functools.cache
def _aligned_items(program: Program) -> list[int]:
    return [entry_items(program).index(name) for name in ("columns", *map(address_item, program.element_buffers))]


def _element_nodes(graph: Graph) -> int:
    return sum(node.span == 1 for node in graph.nodes)
