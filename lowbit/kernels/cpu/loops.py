"""C functions that claim tiles and run them until none is left. Any number of threads may share one's work.

Their argument points to int64s. The first five are the next unclaimed piece, the pieces in a claim, the size
of a tile, the tile function, and the address of the table of jobs.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from lowbit.kernels.cpu.cache import compile_c_function
from lowbit.kernels.cpu.lanes import INT64
from lowbit.kernels.cpu.transpose import emit_transpose

_SIGNATURE = types.void(types.CPointer(types.int64))


@functools.cache
def tile_loop() -> Any:
    """Pieces are tiles. The argument goes on with the table's length, and the size of an entry."""

    def run_tiles(work: Any) -> None:
        claim, tile, function, table, jobs, entry_size = work[1], work[2], work[3], work[4], work[5], work[6]
        job, job_start = 0, 0
        while True:
            first = _fetch_and_add(work, 0, claim)
            for number in range(first, first + claim):
                while True:
                    if job == jobs:
                        return
                    entry = table + job * entry_size
                    rows, tiles_per_row = _at(entry)[0], (_at(entry)[1] + tile - 1) // tile
                    if number < job_start + rows * tiles_per_row:
                        break
                    job, job_start = job + 1, job_start + rows * tiles_per_row
                row, place = divmod(number - job_start, tiles_per_row)
                _call(function, entry, row, place * tile)

    return compile_c_function(run_tiles, _SIGNATURE)


@functools.cache
def transposing_loop() -> Any:
    """Pieces are the rows of one job, whose `channels_last` buffers pass through each thread's scratch memory.

    The argument goes on with the entry's length, the address of the next free scratch, a scratch's size, and
    the number of such buffers. Each then has its place in the entry, channels, item size, and whether it is written.
    """

    def run_rows(work: Any) -> None:
        claim, tile, function, entry, entry_length = work[1], work[2], work[3], _at(work[4]), work[5]
        rows, columns, own_entry = entry[0], entry[1], _fetch_and_add(work, 6, work[7])
        for item in range(entry_length):
            _at(own_entry)[item] = entry[item]
        while True:
            first = _fetch_and_add(work, 0, claim)
            for row in range(first, first + claim):
                if row >= rows:
                    return
                _transpose_row(work, own_entry, row, False)
                for column in range(0, columns, tile):
                    _call(function, own_entry, row, column)
                _transpose_row(work, own_entry, row, True)

    return compile_c_function(run_rows, _SIGNATURE)


@register_jitable(error_model="numpy")
def _transpose_row(work: Any, own_entry: int, row: int, back: bool) -> None:
    entry = _at(work[4])
    columns = entry[1]
    for buffer in range(work[8]):
        at = 9 + 4 * buffer
        item, channels, size, is_written = work[at], work[at + 1], work[at + 2], work[at + 3]
        copy, offset = own_entry + 8 * work[5] + 4 * columns * buffer, row * columns * size
        if not back:
            _transpose(size, copy, entry[item] + offset, columns // channels, channels)
            _at(own_entry)[item] = copy - offset  # the tile function adds the offset again
        elif is_written:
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
def _call(_: Any, function: Any, entry: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> None:
        pointer = ir.FunctionType(ir.VoidType(), [INT64] * 3).as_pointer()
        builder.call(builder.inttoptr(args[0], pointer), args[1:])

    return types.void(*[types.int64] * 4), emit


@intrinsic
def _transpose(_: Any, item_size: Any, target: Any, source: Any, rows: Any, columns: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> None:
        for size in (2, 4):
            with builder.if_then(builder.icmp_signed("==", args[0], INT64(size))):
                emit_transpose(builder, 8 * size, *args[1:])

    return types.void(*[types.int64] * 5), emit
