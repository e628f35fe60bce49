"""Compiles programs with Numba, which picks the host's instructions and keeps the result on disk."""

import functools
import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from lowbit.kernels.cpu.lanes import INT64
from lowbit.kernels.cpu.tile import emit_tile
from lowbit.kernels.job import TABLE_HEADER
from lowbit.kernels.program import Program

_programs: dict[str, Program] = {}


@functools.cache
def tile_function(program: Program) -> Any:
    """A C function `(table entry, row, column)` that runs `program` on one tile."""
    digest = program.digest
    _programs[digest] = program

    def run_tile(entry: int, row: int, column: int) -> None:
        _emit_tile(digest, entry, row, column)

    signature = types.void(types.int64, types.int64, types.int64)
    return _compile(run_tile, digest, functools.partial(numba.cfunc, signature))


@functools.cache
def tile_loop() -> Any:
    """A C function that claims and runs tiles until none is left. Any number of threads may share the work.

    Its argument points to int64s: the next unclaimed tile, the tiles in a claim, the size of a tile, the
    tile function, and the address, length and entry size of the table of jobs.
    """

    def run_tiles(work: Any) -> None:
        claim, tile, function, table, jobs, entry_size = work[1], work[2], work[3], work[4], work[5], work[6]
        job, job_start = 0, 0
        while True:
            first = _fetch_and_add(work, claim)
            for number in range(first, first + claim):
                while True:
                    if job == jobs:
                        return
                    entry = table + job * entry_size
                    rows, tiles_per_row = _read(entry), (_read(entry + 8) + tile - 1) // tile
                    if number < job_start + rows * tiles_per_row:
                        break
                    job, job_start = job + 1, job_start + rows * tiles_per_row
                row, place = divmod(number - job_start, tiles_per_row)
                _call(function, entry, row, place * tile)

    signature = types.void(types.CPointer(types.int64))
    return _compile(run_tiles, "", functools.partial(numba.cfunc, signature, error_model="numpy"))


def _compile(function: Any, digest: str, decorator: Callable[..., Any]) -> Any:
    # Numba notices edits to this file only. Naming the function after everything that shapes its code
    # keeps the cache fresh, and keeps processes that compile different programs out of each other's files.
    identity = hashlib.sha256(repr((digest, TABLE_HEADER, _generator_source())).encode()).hexdigest()
    function.__name__ = function.__qualname__ = f"{function.__name__}_{identity[:32]}"
    try:
        return decorator(cache=True)(function)
    except Exception as error:  # an unwritable, full or damaged cache can raise almost anything
        compiled = decorator(cache=False)(function)
        _warn_uncached(type(error).__name__)
        return compiled


@functools.cache
def _warn_uncached(cause: str) -> None:
    warnings.warn(
        f"lowbit cannot use its kernel cache ({cause}), so each process compiles its kernels again. "
        "Set NUMBA_CACHE_DIR to an empty, writable directory.",
        stacklevel=1,
    )


@functools.cache
def _generator_source() -> list[bytes]:
    return [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]


@intrinsic(prefer_literal=True)
def _emit_tile(_: Any, digest: Any, entry: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> None:
        emit_tile(builder, _programs[digest.literal_value], *args[1:])

    return types.void(digest, entry, row, column), emit


@intrinsic
def _fetch_and_add(_: Any, address: Any, amount: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
        return builder.atomic_rmw("add", args[0], args[1], "monotonic")

    return types.int64(address, types.int64), emit


@intrinsic
def _read(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
        return builder.load(builder.inttoptr(args[0], INT64.as_pointer()))

    return types.int64(types.int64), emit


@intrinsic
def _call(_: Any, function: Any, entry: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> None:
        pointer = ir.FunctionType(ir.VoidType(), [INT64] * 3).as_pointer()
        builder.call(builder.inttoptr(args[0], pointer), args[1:])

    return types.void(*[types.int64] * 4), emit
