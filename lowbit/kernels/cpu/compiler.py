"""Compiles programs with Numba, which picks the host's instructions and keeps the result on disk."""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from lowbit.kernels.cpu.cache import compile_c_function
from lowbit.kernels.cpu.tile import emit_tile
from lowbit.kernels.program import Program

_programs: dict[str, Program] = {}


@functools.cache
def tile_function(program: Program) -> Any:
    """A C function `(entry, scalars, row, column)` that runs `program` on one tile."""
    digest = program.digest
    _programs[digest] = program

    def run_tile(entry: int, scalars: int, row: int, column: int) -> None:
        _emit_tile(digest, entry, scalars, row, column)

    return compile_c_function(run_tile, types.void(*[types.int64] * 4), digest)


@intrinsic(prefer_literal=True)
def _emit_tile(_: Any, digest: Any, entry: Any, scalars: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> None:
        emit_tile(builder, _programs[digest.literal_value], *args[1:])

    return types.void(digest, entry, scalars, row, column), emit
