"""Runs a kernel function on any operands: in place where a back end can, and otherwise through small copies."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from lowbit.kernels.backends import Backend, backend_for
from lowbit.kernels.job import Job, stage, unstage
from lowbit.kernels.packed import Packed
from lowbit.kernels.program import KernelFunction, Program, Storage, record

# Elements copied at a time. The reference holds some twenty temporaries of this size.
CHUNK_SIZE = 1 << 17
ACCELERATOR_CHUNK_SIZE = 1 << 18

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def run(function: KernelFunction, jobs: Iterable[Job]) -> None:
    """Run `function` for each job, on the device of the job's first operand, which it must write."""
    batches: dict[tuple[torch.device, tuple[Storage, ...]], list[Job]] = defaultdict(list)
    for job in jobs:
        if job.layout.numel:
            storages = tuple([each.encoding if isinstance(each, Packed) else each.dtype for each in job.operands])
            batches[job.operands[0].device, storages].append(job)
    for (device, storages), batch in batches.items():
        if device.type != "meta":
            _run_batch(backend_for(device), record(function, storages), device, batch)


def _run_batch(backend: Backend, program: Program, device: torch.device, jobs: list[Job]) -> None:
    in_place: dict[int, Job] = {}
    in_chunks = []
    for job in jobs:
        address = _address(job, device) if backend.name != "reference" else 0
        # Two jobs that write the same memory must not run side by side.
        if address and address not in in_place:
            in_place[address] = job
        else:
            in_chunks.append(job)
    if in_place:
        backend.launch(program, list(in_place.values()))
    for job in in_chunks:
        _run_in_chunks(backend, program, device, job)


def _address(job: Job, device: torch.device) -> int:
    """Where the first operand lies, or 0 if some operand is not plain, contiguous memory on `device`."""
    for operand in job.operands:
        layout_fits = (
            operand.layout == job.layout if isinstance(operand, Packed) else operand.numel() == job.layout.numel
        )
        if not layout_fits:
            raise ValueError(f"An operand does not have the {job.layout.numel} elements of its job.")
    buffers = job.buffers
    for buffer in buffers:
        if not (
            type(buffer) in _PLAIN_TYPES and buffer.is_contiguous() and buffer.data_ptr() and buffer.device == device
        ):
            return 0
    return buffers[0].data_ptr()


@torch.no_grad()
def _run_in_chunks(backend: Backend, program: Program, device: torch.device, job: Job) -> None:
    for region in job.layout.regions(CHUNK_SIZE if device.type == "cpu" else ACCELERATOR_CHUNK_SIZE):
        staged = [stage(operand, job.layout, region, device) for operand in job.operands]
        backend.launch(program, [Job(region.layout, staged, job.scalars, job.noise.within(job.layout, region))])
        for operand, copy, written in zip(job.operands, staged, program.written_operands):
            if written:
                unstage(operand, job.layout, region, copy)
