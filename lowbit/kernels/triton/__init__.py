"""The GPU back end: one pass over memory, with many tensors to a launch and no wait for the device."""

import contextlib
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lowbit.formats.layout import ceil_div
from lowbit.kernels.job import Job, Located
from lowbit.kernels.program import Program
from lowbit.kernels.trial import agrees_with_reference
from lowbit.kernels.triton.compiler import IS_INTERPRETED, entry_writer, kernel_for, options_for
from lowbit.kernels.triton.source import ALIGNMENT, block_size, tile_size

# A kernel instance has to search the table for its job. That is not worth it for a tensor this large.
_OWN_LAUNCH_SIZE = 1 << 24

_verdicts: dict[tuple[Program, torch.device], bool] = {}


def can_run(program: Program, device: torch.device, example: Job) -> bool:
    """Try each kernel on each device once, against the reference, before it touches real weights."""
    if (program, device) not in _verdicts:
        if _is_capturing(device):
            raise RuntimeError("lowbit checks its kernels on first use. Take one step before you capture a CUDA graph.")
        try:
            problem = None if agrees_with_reference(launch, program, device, example) else "gives wrong results"
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:
            problem = f"does not compile or run ({type(error).__name__}: {error})"
        _verdicts[program, device] = problem is None
        if problem:
            warnings.warn(
                f"One of lowbit's Triton kernels {problem} on {device}. Plain PyTorch takes its place, and is "
                "much slower. Please report this, with the output of `python -m lowbit`.",
                stacklevel=1,
            )
    return _verdicts[program, device]


def launch(program: Program, jobs: Sequence[Located]) -> None:
    device = jobs[0][0].operands[0].device
    batches: dict[tuple[bool, int], list[Located]] = {}
    for number, (job, addresses) in enumerate(jobs):
        aligned = job.layout.columns % ALIGNMENT == 0 and not any(
            addresses[each] % 16 for each in program.element_buffers
        )
        batches.setdefault((aligned, number if job.layout.numel >= _OWN_LAUNCH_SIZE else -1), []).append(
            (job, addresses)
        )

    # Triton launches on the current stream of the current device.
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(), np.errstate(all="ignore"):
        scalars = {values: _upload_scalars(values, device) for values in {job.scalars for job, _ in jobs}}
        entries, grids = [], []
        for batch in batches.values():
            tiles = 0
            for job, addresses in batch:
                entries.append([*job.table_entry(scalars[job.scalars].data_ptr(), addresses), tiles])
                blocks = job.layout.rows * ceil_div(job.layout.columns, block_size(program))
                tiles += ceil_div(blocks, tile_size(program) // block_size(program))
            grids.append(tiles)
        tables = _upload_table(entries, device).split([len(batch) for batch in batches.values()])
        for (aligned, _), table, tiles in zip(batches, tables, grids):
            kernel_for(program, aligned)[(tiles,)](table, *table.shape, **options_for(program))


def _upload_scalars(values: tuple[float, ...] | Tensor, device: torch.device) -> Tensor:
    if isinstance(values, Tensor):
        return values
    if values and _is_capturing(device):
        raise RuntimeError("A CUDA graph would repeat this very step. Build the optimizer with capturable=True.")
    return _upload(torch.tensor(values, dtype=torch.float32, device="cpu"), device)


def _upload_table(entries: list[list[int]], device: torch.device) -> Tensor:
    if not _is_capturing(device):
        return _upload(torch.from_numpy(np.array(entries, np.int64)), device)
    table = torch.empty(len(entries), len(entries[0]), dtype=torch.int64, device=device)
    for row, entry in zip(table, entries):
        entry_writer(len(entry))[(1,)](row, *entry)
    return table


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory the copy is queued, and PyTorch keeps that memory until it is done."""
    if device.type == "cpu" or not tensor.numel():
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and not IS_INTERPRETED and torch.cuda.is_current_stream_capturing()
