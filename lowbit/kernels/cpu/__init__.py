"""The CPU back end: one fused, vectorised pass, shared between PyTorch's number of threads."""

from collections.abc import Sequence

import numpy as np
import torch

from lowbit.kernels.cpu.compiler import tile_function, tile_loop
from lowbit.kernels.cpu.threads import run_on_threads
from lowbit.kernels.cpu.tile import tile_size
from lowbit.kernels.job import Located
from lowbit.kernels.program import Program

_ELEMENTS_PER_THREAD = 1 << 15  # less work than this does not pay for waking a thread
_ELEMENTS_PER_CLAIM = 1 << 15


def launch(program: Program, jobs: Sequence[Located]) -> None:
    scalars = {
        each: torch.as_tensor(each, dtype=torch.float32, device="cpu") for each in {job.scalars for job, _ in jobs}
    }
    scalars_at = {each: tensor.data_ptr() for each, tensor in scalars.items()}
    table = np.array([job.table_entry(scalars_at[job.scalars], addresses) for job, addresses in jobs], np.int64)
    tile = tile_size(program)
    description = [0, _ELEMENTS_PER_CLAIM // tile, tile, tile_function(program).address, table.ctypes.data]
    work = np.array([*description, len(table), table.strides[0]], np.int64)
    threads = min(torch.get_num_threads(), int(table[:, 0] @ table[:, 1]) // _ELEMENTS_PER_THREAD)
    run_on_threads(tile_loop().address, work.ctypes.data, max(threads, 1), keep_alive=(jobs, scalars, table, work))
