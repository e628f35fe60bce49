"""Turns generated source into Triton kernels. Triton keeps their machine code on disk, by their source."""

import functools
import hashlib
import linecache
from typing import Any

import triton
import triton.language as tl

from lowbit.kernels.program import Program
from lowbit.kernels.triton.source import kernel_source, tile_size

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)


@functools.cache
def kernel_for(program: Program, aligned: bool) -> Any:
    return _jit(kernel_source(program, aligned, IS_INTERPRETED), ["table", "jobs", "entry_size"])


def options_for(program: Program) -> dict[str, Any]:
    # Fusing a product and a sum that the program keeps apart would change the last bit.
    return {"num_warps": tile_size(program) // 256, "enable_fp_fusion": False}


@functools.cache
def entry_writer(size: int) -> Any:
    """A kernel that stores its `size` arguments. A CUDA graph keeps those, where it would not keep host memory."""
    names = [f"item{position}" for position in range(size)]
    stores = "".join(f"    tl.store(entry + {position}, {name})\n" for position, name in enumerate(names))
    return _jit(f"def kernel(entry, {', '.join(f'{name}: tl.int64' for name in names)}):\n{stores}", ["entry", *names])


def _jit(source: str, arguments: list[str]) -> Any:
    # Triton reads a function's source back through `inspect`.
    filename = f"<lowbit kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(namespace["kernel"], do_not_specialize=arguments)
