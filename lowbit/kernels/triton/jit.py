"""Turns generated source into Triton kernels. Triton keeps their machine code on disk, by their source."""

import contextlib
import hashlib
import linecache
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from lowbit.kernels.program import Program
from lowbit.kernels.triton.dialects import INTERPRETED, PORTABLE, Dialect
from lowbit.kernels.triton.kernel_source import kernel_source
from lowbit.kernels.triton.ptx import PTX, PTX_86
from lowbit.kernels.triton.tiling import Rows, Variant, is_light, tiling_of

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
COMPILING = threading.RLock()  # autograd has a thread for each device, and Triton's compiler is not made for that

_ANY_INT64 = (1 << 40) + 1  # Triton takes an argument's type from its value


def obstacle(device: torch.device) -> str | None:
    """Why Triton can run none of lowbit's kernels here, if it cannot."""
    if VERSION < (3, 0):
        return f"Triton {triton.__version__} is too old; PyTorch 2.4 and later bring one that works"
    try:
        dialects_on(device)
    except Exception as error:  # its driver is built on first use
        return f"Triton cannot start, for which it needs a C compiler and Python's headers: {error}"
    return None


def dialects_on(device: torch.device) -> list[Dialect]:
    if IS_INTERPRETED:
        return [INTERPRETED]
    with current(device):
        return dialects_for(triton.runtime.driver.active.get_current_target())


def dialects_for(target: Any) -> list[Dialect]:
    """In the order in which to try them, for one of Triton's targets."""
    return [PTX_86 if target.arch >= 86 else PTX, PORTABLE] if target.backend == "cuda" else [PORTABLE]


def kernel_for(program: Program, variant: Variant, dialect: Dialect) -> Any:
    return from_source(kernel_source(program, variant, dialect))


def options_for(program: Program, variant: Variant, dialect: Dialect) -> dict[str, Any]:
    # Fusing a product and a sum that the program keeps apart would change the last bit.
    options = {"num_warps": tiling_of(program, dialect).warps, "enable_fp_fusion": False}
    if dialect.most_registers and options["num_warps"] == 1 and variant.rows is Rows.WHOLE and is_light(program):
        options["maxnreg"] = dialect.most_registers
    # Under TRITON_DEBUG=1 an integer overflow is an error, and the noise's hash overflows on purpose.
    return options | ({"sanitize_overflow": False} if VERSION >= (3, 2) else {})


def entry_writer(size: int) -> Any:
    """A kernel that stores its `size` arguments. A CUDA graph keeps those, where it would not keep host memory."""
    names = [f"item{position}" for position in range(size)]
    pointer = "entry.to(tl.int64).to(tl.pointer_type(tl.int64))"
    stores = "".join(f"    tl.store({pointer} + {position}, {name})\n" for position, name in enumerate(names))
    return from_source(f"def kernel(entry, {', '.join(names)}):\n{stores}")


def launcher(kernel: Any, device: torch.device, options: dict[str, Any]) -> Callable[..., None]:
    """Compile and load a kernel whose arguments are all int64. The result takes the grid, and then those.

    It calls the compiled kernel itself, because Triton takes longer to choose one than a small kernel takes to run.
    """
    if IS_INTERPRETED:
        return np.errstate(all="ignore")(lambda grid, *arguments: kernel[grid](*arguments))
    with current(device):
        compiled = compile_kernel(kernel, options)
        compiled[1, 1, 1]  # loads it

    def launch(grid: tuple[int, int, int], *arguments: int) -> None:
        with current(device):
            compiled[grid](*arguments)

    return launch


def compile_kernel(kernel: Any, options: dict[str, Any]) -> Any:
    """For the current device."""
    return kernel.warmup(*[_ANY_INT64] * len(kernel.arg_names), grid=(1,), **options)


def current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton compiles for the current device, loads on it, and launches on its current stream."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def from_source(source: str) -> Any:
    # Triton reads a function's source back through `inspect`.
    filename = f"<lowbit kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(namespace["kernel"])
