"""Compiles programs with Numba, which picks the host's instructions and keeps the result on disk."""

import functools
import hashlib
import warnings
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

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

    return compile_c_function(run_tile, types.void(types.int64, types.int64, types.int64), digest)


def compile_c_function(function: Any, signature: Any, digest: str = "") -> Any:
    # Numba notices edits only to the function's own file. Naming it after everything that shapes its code
    # keeps the cache fresh, and keeps processes that compile different programs out of each other's files.
    identity = hashlib.sha256(repr((digest, TABLE_HEADER, _generator_source())).encode()).hexdigest()
    function.__name__ = function.__qualname__ = f"{function.__name__}_{identity[:32]}"
    decorator = functools.partial(numba.cfunc, signature, error_model="numpy")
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
