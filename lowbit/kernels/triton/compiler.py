"""Turns generated source into Triton kernels. Triton keeps their machine code on disk, by their source."""

import contextlib
import functools
import hashlib
import linecache
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from lowbit.kernels.program import Program
from lowbit.kernels.triton.source import Variant, kernel_source, tile_size

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

_ANY_INT64 = (1 << 40) + 1  # Triton takes an argument's type from its value


@functools.cache
def kernel_for(program: Program, variant: Variant) -> Any:
    return _jit(kernel_source(program, variant, IS_INTERPRETED))


def options_for(program: Program) -> dict[str, Any]:
    # Fusing a product and a sum that the program keeps apart would change the last bit.
    return {"num_warps": tile_size(program) // 256, "enable_fp_fusion": False}


@functools.cache
def entry_writer(size: int) -> Any:
    """A kernel that stores its `size` arguments. A CUDA graph keeps those, where it would not keep host memory."""
    names = [f"item{position}" for position in range(size)]
    pointer = "entry.to(tl.int64).to(tl.pointer_type(tl.int64))"
    stores = "".join(f"    tl.store({pointer} + {position}, {name})\n" for position, name in enumerate(names))
    return _jit(f"def kernel(entry, {', '.join(names)}):\n{stores}")


def launcher(kernel: Any, device: torch.device, options: dict[str, Any]) -> Callable[..., None]:
    """Compile and load a kernel whose arguments are all int64. The result takes the grid's size, and then those.

    It calls the compiled kernel itself, because Triton takes longer to choose one than a small kernel takes to run.
    """
    if IS_INTERPRETED:
        return np.errstate(all="ignore")(lambda grid, *arguments: kernel[(grid,)](*arguments))
    # Triton loads and launches on the current device, and on its current stream.
    on_device = functools.partial(torch.cuda.device, device) if device.type == "cuda" else contextlib.nullcontext
    with on_device():
        compiled = kernel.warmup(*[_ANY_INT64] * len(kernel.arg_names), grid=(1,), **options)
        compiled[1, 1, 1]  # loads it

    def launch(grid: int, *arguments: int) -> None:
        with on_device():
            compiled[grid, 1, 1](*arguments)

    return launch


def _jit(source: str) -> Any:
    # Triton reads a function's source back through `inspect`.
    filename = f"<lowbit kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(namespace["kernel"])
