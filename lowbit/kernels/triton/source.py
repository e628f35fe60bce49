"""Writes a program as the source of a Triton kernel.

A kernel instance takes a tile of cells, where a cell is the program's smallest block. The blocks of all
rows are numbered through, so a tile may span rows and a ragged row wastes less than one block.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from lowbit.formats.layout import ceil_div
from lowbit.ir import NEUTRAL, UNIFORM, Expr, Op, in_order
from lowbit.kernels.job import Header, address_item, entry_items
from lowbit.kernels.program import Program
from lowbit.kernels.trace import Field
from lowbit.kernels.triton.dialects import Dialect

ALIGNMENT = 16


class Variant(NamedTuple):
    is_aligned: bool  # row lengths, and the buffers' addresses in bytes, are multiples of ALIGNMENT
    has_table: bool  # it runs many jobs from a table in memory, and otherwise one whose entry is in its arguments


_MIN_TILE = 1024
_ROWS, _COLUMNS = map(Header._fields.index, ("rows", "columns"))
_TYPES = {4: "tl.uint8", 8: "tl.uint8", 16: "tl.uint16", 32: "tl.int32"}


@functools.cache
def tile_size(program: Program) -> int:
    return max([_MIN_TILE, *program.block_sizes])


@functools.cache
def block_size(program: Program) -> int:
    """The largest block, in which rows are counted."""
    return max(program.block_sizes, default=256)


def tile_count(program: Program, entry: Sequence[int]) -> int:
    block = block_size(program)
    return ceil_div(entry[_ROWS] * ceil_div(entry[_COLUMNS], block), tile_size(program) // block)


def kernel_source(program: Program, variant: Variant, dialect: Dialect) -> str:
    """Defines `kernel(scalars, table, jobs)`, or `kernel(scalars, *entry)`. Every argument is an int64.

    In a table, each entry is followed by the number of its first tile.
    """
    writer = _Writer(program, variant, dialect)
    arguments = ["scalars", *(["table", "jobs"] if variant.has_table else writer.items.values())]
    return f"def kernel({', '.join(arguments)}):\n" + "".join(f"    {line}\n" for line in writer.lines)


class _Writer:
    def __init__(self, program: Program, variant: Variant, dialect: Dialect) -> None:
        self.aligned, self.block = variant.is_aligned, block_size(program)
        self.cell = min(program.block_sizes, default=self.block)
        self.cells = tile_size(program) // self.cell
        self.scalar_names = program.scalar_names
        self.templates = dialect.templates
        # The variable that holds each item of the entry.
        self.items = {name: name if name.isidentifier() else f"item{n}" for n, name in enumerate(entry_items(program))}
        self.lines = self._find_job() if variant.has_table else self._take_job()
        self.lines.append("scalars = scalars.to(tl.int64).to(tl.pointer_type(tl.float32)) + scalars_at")
        if self.aligned:  # Triton sees from this that whole vectors are inside a row, or outside it
            self.lines.append(f"columns = columns // {ALIGNMENT} * {ALIGNMENT}")
        graph = program.general
        self.names = {node: f"v{number}" for number, node in enumerate(graph.nodes)}
        if graph.skip_if is not None:
            self._compute(in_order([graph.skip_if]))
            self.lines += [f"if {self.names[graph.skip_if]}:", "    return"]
        self.lines += self._find_cells()
        # Loads come first, so that they are all in flight together.
        self._compute(sorted(graph.nodes, key=lambda node: node.op is not Op.LOAD))
        self.lines.append("tl.debug_barrier()  # every thread has read the old scales")
        for field, value in graph.stores.items():
            self._store(field, self.names[value])

    def _compute(self, nodes: list[Expr]) -> None:
        for node in nodes:
            self.lines.append(f"{self.names[node]} = {self._expression(node)}")

    def _take_job(self) -> list[str]:
        return ["tile = tl.program_id(0).to(tl.int64)", *(f"{x} = {x}.to(tl.int64)" for x in self.items.values())]

    def _find_job(self) -> list[str]:
        size = len(self.items) + 1
        return [
            "table = table.to(tl.int64).to(tl.pointer_type(tl.int64))",
            "tile = tl.program_id(0)",
            "job = tile * 0",
            "candidates = jobs.to(tl.int32)",
            "while candidates > 1:",
            "    half = candidates // 2",
            f"    job = tl.where(tl.load(table + (job + half) * {size} + {size - 1}) <= tile, job + half, job)",
            "    candidates -= half",
            f"entry = table + job * {size}",
            f"tile = tile - tl.load(entry + {size - 1})",
            *(f"{name} = tl.load(entry + {position})" for position, name in enumerate(self.items.values())),
        ]

    def _find_cells(self) -> list[str]:
        block, cell, per_block = self.block, self.cell, self.block // self.cell
        return [
            f"per_row = (columns + {block - 1}) // {block}",
            f"first = tile * {self.cells // per_block}",
            "first_row = first // per_row",
            f"cell = tl.arange(0, {self.cells})[:, None]",
            f"block = (first - first_row * per_row).to(tl.int32) + cell // {per_block}",
            "row_step = block // per_row.to(tl.int32)",
            "row = first_row + row_step",
            f"column = (block - row_step * per_row.to(tl.int32)).to(tl.int64) * {block} + cell % {per_block} * {cell}",
            f"length = tl.where(row < rows, tl.maximum(tl.minimum(columns - column, {cell}), 0), 0).to(tl.int32)",
            *([f"length = length // {ALIGNMENT} * {ALIGNMENT}"] if self.aligned else []),
            f"lane = tl.arange(0, {cell})[None, :]",
            f"pair = tl.arange(0, {cell // 2})[None, :]",
            "inside = lane < length",
        ]

    def _expression(self, node: Expr) -> str:
        args = [self.names[arg] for arg in node.args]
        match node.op:
            case Op.CONSTANT:
                return f"tl.full((), {node.detail}, {'tl.int1' if node.kind == 'bool' else 'tl.int32'})"
            case Op.SCALAR:
                return f"tl.load(scalars + {self.scalar_names.index(node.detail)})"
            case Op.KEY | Op.STEP:
                return f"{node.op.value}.to(tl.int32)"
            case Op.INDEX:
                return "(origin + row * pitch + column).to(tl.int32) + lane"
            case Op.LOAD:
                return self._load(node.detail)
            case Op.LOOKUP:
                return _select(node.detail, args[0])
            case Op.REDUCE:
                return self._reduce(node, args[0])
        if node.op in (Op.FMA, Op.DIV) and node.span != UNIFORM:  # these do not broadcast by themselves
            shape = (self.cells, self.cell if node.span == 1 else 1)
            args = [f"tl.broadcast_to({arg}, {shape})" for arg in args]
        return self.templates[node.op].format(*args)

    def _reduce(self, node: Expr, argument: str) -> str:
        neutral = f"tl.full((), {NEUTRAL[node.detail]}, tl.int32)"
        result = f"tl.{node.detail}(tl.where(inside, {argument}, {neutral}), 1)"
        if (per_block := node.span // self.cell) > 1:
            shape = (self.cells // per_block, per_block)
            result = f"tl.broadcast_to(tl.{node.detail}(tl.reshape({result}, {shape}), 1)[:, None], {shape})"
            return f"tl.reshape({result}, {(self.cells, 1)})"
        return f"{result}[:, None]"

    def _place(self, field: Field) -> tuple[str, str]:
        """Pointers and their mask."""
        base = f"{self.items[address_item(field.buffer)]}.to(tl.pointer_type({_TYPES[field.bits]}))"
        if field.span > 1:
            block = f"row * ((columns + {field.span - 1}) // {field.span}) + column // {field.span}"
            return f"{base} + ({block}) * {field.planes} + {field.plane}", "length > 0"
        if self.aligned:  # eight elements for each thread, which is one 128-bit load of BF16
            base = f"tl.multiple_of({base}, {min(16, field.bits)})"
        if field.bits != 4:
            return f"{base} + (row * columns + column) + lane", "inside"
        row_bytes, length = (f"{name} // 2" if self.aligned else f"({name} + 1) // 2" for name in ("columns", "length"))
        return f"{base} + (row * ({row_bytes}) + column // 2) + pair", f"pair < {length}"

    def _load(self, field: Field) -> str:
        pointers, mask = self._place(field)
        loaded = f"tl.load({pointers}, mask={mask}, other=0).to(tl.int32)"
        if field.bits != 4:
            return loaded
        self.lines.append(f"both = {loaded}")
        return "tl.interleave(both & 15, both >> 4)"

    def _store(self, field: Field, value: str) -> None:
        pointers, mask = self._place(field)
        if field.span > 1:
            mask = f"({mask}) & (column % {field.span} == 0)"
        elif field.bits == 4:
            shape = (self.cells, self.cell // 2, 2)
            self.lines.append(f"even, odd = tl.split(tl.reshape(tl.where(inside, {value} & 15, 0), {shape}))")
            value = "(even | (odd << 4))"
        self.lines.append(f"tl.store({pointers}, {value}.to({_TYPES[field.bits]}), mask={mask})")


def _select(table: tuple[float, ...], index: str) -> str:
    if len(table) == 1:
        return f"tl.full((), float('{table[0]!r}'), tl.float32)"
    half = len(table) // 2
    return f"tl.where(({index} & {half}) == 0, {_select(table[:half], index)}, {_select(table[half:], index)})"
