"""Runs the PTX that Triton compiles for NVIDIA's GPUs, on CPU tensors, by the rules of the PTX manual.

Unlike Triton's interpreter, this covers the inline PTX, Triton's layouts and LLVM's rewrites. It does not cover ptxas.
"""

import contextlib
import functools
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget

from benchmarks.gpu.stub_driver import stub_driver
from lowbit.kernels import backends
from lowbit.kernels import triton as backend
from lowbit.kernels.triton import jit
from ptx.machine import Machine
from ptx.memory import GlobalMemory
from ptx.parser import parse

_kernels = {}  # by the GPU and the edit, so that tests share the checked kernels


@contextlib.contextmanager
def emulated_gpu(arch, edit=str):
    """CPU tensors take the Triton back end. Yields the list of launched grids. `edit` may change each kernel's PTX."""
    memory, launches = _memory(), []
    address_of = torch.Tensor.data_ptr

    def data_ptr(tensor):
        if type(tensor) in (torch.Tensor, torch.nn.Parameter):
            memory.allow(address_of(tensor), tensor.nbytes)
        return address_of(tensor)

    def launcher(kernel, device, options):
        compiled = jit.compile_kernel(kernel, options)
        code = parse(edit(compiled.asm["ptx"]))
        return functools.partial(_launch, code, 32 * compiled.metadata.num_warps)

    def choose(device, name):
        return backends._load("reference" if name == "reference" or device.type == "meta" else "triton")

    with (
        stub_driver(GPUTarget("cuda", arch, 32)),
        mock.patch.object(torch.Tensor, "data_ptr", data_ptr),
        mock.patch.object(jit, "launcher", launcher),
        mock.patch.object(backends, "_choose", choose),
        mock.patch.object(backend, "_kernels", _kernels.setdefault((arch, edit), {})),
        mock.patch.object(_launch, "grids", launches, create=True),
    ):
        yield launches


_memory = functools.cache(GlobalMemory)


def _launch(code, threads, grid, *arguments):
    _launch.grids.append(grid)
    Machine(code, grid, threads, arguments, _memory()).run()
