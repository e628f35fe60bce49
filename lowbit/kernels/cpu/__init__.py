"""The CPU back end: one fused, vectorised pass, shared between PyTorch's number of threads."""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from lowbit.kernels.cpu.compiler import tile_function, tile_loop
from lowbit.kernels.cpu.tile import tile_size
from lowbit.kernels.job import Located
from lowbit.kernels.program import Program

_ELEMENTS_PER_THREAD = 1 << 17  # less work than this does not pay for waking a thread
_ELEMENTS_PER_CLAIM = 1 << 16


def launch(program: Program, jobs: Sequence[Located]) -> None:
    scalars = {values: np.array(values, np.float32) for values in {job.scalars for job, _ in jobs}}
    scalars_at = {values: array.ctypes.data for values, array in scalars.items()}
    table = np.array([job.table_entry(scalars_at[job.scalars], addresses) for job, addresses in jobs], np.int64)
    tile, cursor = tile_size(program), np.zeros(1, np.int64)
    run_tiles, function = tile_loop(), tile_function(program)

    # The default argument keeps the memory alive even if the calling thread is interrupted.
    def work(_in_use: object = (jobs, scalars)) -> None:
        run_tiles(function.address, table, tile, _ELEMENTS_PER_CLAIM // tile, cursor)

    threads = min(torch.get_num_threads(), int(table[:, 0] @ table[:, 1]) // _ELEMENTS_PER_THREAD)
    helpers = [_pool(os.getpid()).submit(work) for _ in range(threads - 1)]
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(max_workers=os.cpu_count(), thread_name_prefix="lowbit")
