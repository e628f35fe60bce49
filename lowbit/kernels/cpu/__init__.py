"""The CPU back end: one fused, vectorised pass, shared between PyTorch's number of threads."""

from collections.abc import Sequence

import numpy as np
import torch

from lowbit.compat import is_plain_memory
from lowbit.kernels.cpu.compiler import tile_function
from lowbit.kernels.cpu.loops import tile_loop, transposing_loop
from lowbit.kernels.cpu.threads import run_on_threads, share_out
from lowbit.kernels.cpu.tile import tile_size
from lowbit.kernels.job import TABLE_HEADER, Job, Located
from lowbit.kernels.program import Program

_LONGEST_TRANSPOSED_ROW = 1 << 18  # each thread holds copies of one


def launch(program: Program, jobs: Sequence[Located]) -> None:
    table, scalars = _table(jobs)
    tile = tile_size(program)
    threads, claim = share_out(int(table[:, 0] @ table[:, 1]))
    description = [0, claim // tile, tile, tile_function(program).address, table.ctypes.data]
    work = np.array([*description, len(table), table.strides[0]], np.int64)
    run_on_threads(tile_loop().address, work.ctypes.data, threads, keep_alive=(jobs, scalars, table, work))


def launch_strided(program: Program, job: Job) -> bool:
    """Run a job whose operands are contiguous or `channels_last`. For any other, return false."""
    addresses = job.addresses(torch.device("cpu"), lambda each: is_plain_memory(each) or _is_channels_last(each, job))
    if addresses is None:
        return False
    rows, columns = job.layout
    strided = [
        (len(TABLE_HEADER) + number, buffer.shape[1], buffer.itemsize, number in program.written_buffers)
        for number, buffer in enumerate(job.buffers)
        if not buffer.is_contiguous()
    ]
    table, scalars = _table([(job, addresses)])
    threads, claim = share_out(rows * columns)
    scratch = np.empty((threads, table.shape[1] + len(strided) * (columns // 2 + 1)), np.int64)
    description = [0, max(claim // columns, 1), tile_size(program), tile_function(program).address, table.ctypes.data]
    description += [table.shape[1], scratch.ctypes.data, scratch.strides[0], len(strided)]
    work = np.array([*description, *(item for each in strided for item in each)], np.int64)
    run_on_threads(transposing_loop().address, work.ctypes.data, threads, (job, scalars, table, scratch, work))
    return True


def _is_channels_last(tensor: torch.Tensor, job: Job) -> bool:
    rows_fit = tensor.dim() > 2 and len(tensor) == job.layout.rows and job.layout.columns <= _LONGEST_TRANSPOSED_ROW
    return rows_fit and tensor.itemsize in (2, 4) and is_plain_memory(tensor.detach().movedim(1, -1))


def _table(jobs: Sequence[Located]) -> tuple[np.ndarray, object]:
    """The table of jobs, and the scalars that it points to."""
    distinct = {id(job.scalars): job.scalars for job, _ in jobs}
    scalars = {key: torch.as_tensor(each, dtype=torch.float32, device="cpu") for key, each in distinct.items()}
    scalars_at = {key: tensor.data_ptr() for key, tensor in scalars.items()}
    items: list[int] = []
    for job, addresses in jobs:
        items += job.table_entry(scalars_at[id(job.scalars)], addresses)
    return np.fromiter(items, np.int64, len(items)).reshape(len(jobs), -1), scalars
