"""C functions that claim tiles and run them until none is left. Any number of threads may share one's work.

Each takes the address of a block of int64s, which a NamedTuple here lays out. The caller fills in that tuple, and
the function indexes the block with an instance that holds each field's position.
"""

import functools
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from lowbit.kernels.cpu.cache import compile_c_function
from lowbit.kernels.cpu.lanes import INT64
from lowbit.kernels.cpu.transpose import emit_transpose
from lowbit.kernels.job import Header


class TileWork(NamedTuple):
    next_tile: int  # the first that no thread has claimed
    claim: int  # how many a thread takes at a time
    tile: int  # elements in one
    function: int  # the address of the tile function, and next of its scalars and of the table
    scalars: int
    table: int
    jobs: int
    entry_bytes: int


class RowWork(NamedTuple):
    next_row: int
    claim: int
    tile: int
    function: int
    scalars: int
    entry: int
    entry_length: int
    next_scratch: int  # the address of the first scratch memory that no thread has claimed
    scratch_bytes: int
    strided: int  # the address of a `Strided` for each buffer that is `channels_last`
    strided_count: int


class Strided(NamedTuple):
    item: int  # the position of the buffer's address in the entry
    channels: int
    itemsize: int
    is_written: int


def _positions(block: Any) -> Any:
    return block(*range(len(block._fields)))


HEADER, _TILES, _ROWS, _STRIDED = map(_positions, (Header, TileWork, RowWork, Strided))
_SIGNATURE = types.void(types.CPointer(types.int64))


@functools.cache
def tile_loop() -> Any:
    """Runs the tiles of all the jobs in a table."""

    def run_tiles(work: Any) -> None:
        claim, tile, function = work[_TILES.claim], work[_TILES.tile], work[_TILES.function]
        scalars, table, jobs = work[_TILES.scalars], work[_TILES.table], work[_TILES.jobs]
        entry_bytes, job, job_start = work[_TILES.entry_bytes], 0, 0
        while True:
            first = _fetch_and_add(work, _TILES.next_tile, claim)
            for number in range(first, first + claim):
                while True:
                    if job == jobs:
                        return
                    entry = table + job * entry_bytes
                    rows, tiles_per_row = _at(entry)[HEADER.rows], (_at(entry)[HEADER.columns] + tile - 1) // tile
                    if number < job_start + rows * tiles_per_row:
                        break
                    job, job_start = job + 1, job_start + rows * tiles_per_row
                row, place = divmod(number - job_start, tiles_per_row)
                _call(function, entry, scalars, row, place * tile)

    return compile_c_function(run_tiles, _SIGNATURE)


@functools.cache
def transposing_loop() -> Any:
    """Runs the rows of one job, whose `channels_last` buffers pass through each thread's scratch memory.

    A scratch starts with the thread's own copy of the entry, whose addresses lead to the transposed rows after it.
    """

    def run_rows(work: Any) -> None:
        claim, entry = work[_ROWS.claim], _at(work[_ROWS.entry])
        own_entry = _fetch_and_add(work, _ROWS.next_scratch, work[_ROWS.scratch_bytes])
        for item in range(work[_ROWS.entry_length]):
            _at(own_entry)[item] = entry[item]
        while True:
            first = _fetch_and_add(work, _ROWS.next_row, claim)
            for row in range(first, first + claim):
                if row >= entry[HEADER.rows]:
                    return
                _transpose_row(work, own_entry, row, False)
                for column in range(0, entry[HEADER.columns], work[_ROWS.tile]):
                    _call(work[_ROWS.function], own_entry, work[_ROWS.scalars], row, column)
                _transpose_row(work, own_entry, row, True)

    return compile_c_function(run_rows, _SIGNATURE)


@register_jitable(error_model="numpy")
def _transpose_row(work: Any, own_entry: int, row: int, back: bool) -> None:
    entry = _at(work[_ROWS.entry])
    columns = entry[HEADER.columns]
    for number in range(work[_ROWS.strided_count]):
        buffer = _at(work[_ROWS.strided] + 8 * len(_STRIDED) * number)
        item, channels, size = buffer[_STRIDED.item], buffer[_STRIDED.channels], buffer[_STRIDED.itemsize]
        copy, offset = own_entry + 8 * work[_ROWS.entry_length] + 4 * columns * number, row * columns * size
        if not back:
            _transpose(size, copy, entry[item] + offset, columns // channels, channels)
            _at(own_entry)[item] = copy - offset  # the tile function adds the offset again
        elif buffer[_STRIDED.is_written]:
            _transpose(size, entry[item] + offset, copy, channels, columns // channels)


@intrinsic
def _fetch_and_add(_: Any, items: Any, index: Any, amount: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
        return builder.atomic_rmw("add", builder.gep(args[0], [args[1]]), args[2], "monotonic")

    return types.int64(items, types.int64, types.int64), emit


@intrinsic
def _at(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
        return builder.inttoptr(args[0], INT64.as_pointer())

    return types.CPointer(types.int64)(types.int64), emit


@intrinsic
def _call(_: Any, function: Any, entry: Any, scalars: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> None:
        pointer = ir.FunctionType(ir.VoidType(), [INT64] * 4).as_pointer()
        builder.call(builder.inttoptr(args[0], pointer), args[1:])

    return types.void(*[types.int64] * 5), emit


@intrinsic
def _transpose(_: Any, item_size: Any, target: Any, source: Any, rows: Any, columns: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> None:
        for size in (2, 4):
            with builder.if_then(builder.icmp_signed("==", args[0], INT64(size))):
                emit_transpose(builder, 8 * size, *args[1:])

    return types.void(*[types.int64] * 5), emit
