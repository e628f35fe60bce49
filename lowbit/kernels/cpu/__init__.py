"""The CPU back end: one fused, vectorised pass, shared between PyTorch's number of threads."""

import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from lowbit import compat
from lowbit.formats.layout import Layout
from lowbit.kernels.cpu.compiler import tile_function
from lowbit.kernels.cpu.loops import HEADER, RowWork, Strided, tile_loop, transposing_loop
from lowbit.kernels.cpu.product import product_launch as product_launch
from lowbit.kernels.cpu.threads import run_on_threads, share_out
from lowbit.kernels.cpu.tile import tile_size
from lowbit.kernels.job import Job, address_item, entry_items
from lowbit.kernels.program import Program

_LONGEST_TRANSPOSED_ROW = 1 << 18  # each thread holds copies of one


def launch(program: Program, job: Job, addresses: Sequence[int]) -> bool:
    entry, scalars = array("q", job.entry(addresses)), _scalars_of(job)
    _run_tiles(program, entry[0] * entry[1], entry.buffer_info()[0], 1, scalars.buffer_info()[0], (job, entry, scalars))
    return True


def prepare(program: Program, layout: Layout, device: torch.device) -> Callable[[list[int]], bool]:
    loop, tile, function, entry_bytes = _compiled(program)
    header, elements = Job(layout, {}).entry([]), layout.numel

    def run(addresses: list[int]) -> bool:
        entry, (threads, claim) = array("q", header + addresses), share_out(elements)
        work = array("q", (0, claim // tile, tile, function, 0, entry.buffer_info()[0], 1, entry_bytes))
        run_on_threads(loop, work.buffer_info()[0], threads, (work, entry))
        return True

    return run


def bind(program: Program, device: torch.device, table: np.ndarray) -> Callable[[Any], None]:
    _compiled(program)  # now, while nothing has changed yet
    elements, address = int(table[:, HEADER.rows].dot(table[:, HEADER.columns])), table.ctypes.data

    def run(scalars: Any) -> None:
        scalars = np.ascontiguousarray(scalars, np.float32)
        _run_tiles(program, elements, address, len(table), scalars.ctypes.data, keep_alive=(table, scalars))

    return run


def _run_tiles(program: Program, elements: int, table: int, jobs: int, scalars: int, keep_alive: Any) -> None:
    (threads, claim), (loop, tile, function, entry_bytes) = share_out(elements), _compiled(program)
    work = array("q", (0, claim // tile, tile, function, scalars, table, jobs, entry_bytes))  # a `TileWork`
    run_on_threads(loop, work.buffer_info()[0], threads, (work, keep_alive))


@functools.cache
def _compiled(program: Program) -> tuple[int, int, int, int]:
    entry_bytes = 8 * (len(HEADER) + len(program.buffers))
    return tile_loop().address, tile_size(program), tile_function(program).address, entry_bytes


def launch_strided(program: Program, job: Job) -> bool:
    """Run a job whose operands are contiguous or `channels_last`. For any other, return false."""
    addresses = job.addresses(lambda each: compat.is_plain_memory(each) or _is_channels_last(each, job))
    if addresses is None:
        return False
    (rows, columns), items = job.layout, entry_items(program)
    strided = [
        Strided(items.index(address_item(name)), buffer.shape[1], buffer.itemsize, name in program.written_operands)
        for name, buffer in zip(program.buffers, job.buffers)
        if not buffer.is_contiguous()
    ]
    entry, scalars, details = array("q", job.entry(addresses)), _scalars_of(job), np.array(strided, np.int64)
    threads, claim = share_out(rows * columns)
    scratch = np.empty((threads, len(entry) + len(strided) * (columns // 2 + 1)), np.int64)
    work = RowWork(
        next_row=0,
        claim=max(claim // columns, 1),
        tile=tile_size(program),
        function=tile_function(program).address,
        scalars=_address(scalars),
        entry=_address(entry),
        entry_length=len(entry),
        next_scratch=scratch.ctypes.data,
        scratch_bytes=scratch.strides[0],
        strided=details.ctypes.data,
        strided_count=len(strided),
    )
    block = array("q", work)
    run_on_threads(transposing_loop().address, _address(block), threads, (job, entry, scalars, details, scratch, block))
    return True


def _is_channels_last(tensor: torch.Tensor, job: Job) -> bool:
    rows_fit = tensor.dim() > 2 and len(tensor) == job.layout.rows and job.layout.columns <= _LONGEST_TRANSPOSED_ROW
    return rows_fit and tensor.itemsize in (2, 4) and compat.is_plain_memory(tensor.detach().movedim(1, -1))


def _scalars_of(job: Job) -> "array[float]":
    return array("f", job.scalars.tolist() if isinstance(job.scalars, torch.Tensor) else job.scalars)


def _address(items: "array[Any]") -> int:
    return items.buffer_info()[0]
