"""Runs a kernel function on any operands: in place where a back end can, and otherwise through small copies."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from lowbit.kernels.backends import Backend, backend_for
from lowbit.kernels.job import Job, Located, stage, unstage, view_of
from lowbit.kernels.packed import Packed
from lowbit.kernels.program import KernelFunction, Program, Storage, record

# Elements copied at a time. The reference holds some twenty temporaries of its chunk's size.
CHUNK_SIZE = 1 << 17
FUSED_CHUNK_SIZE = 1 << 20


def run(function: KernelFunction, jobs: Iterable[Job]) -> list[Job]:
    """Run `function` for each job, on the device of the job's first operand, which it must write.

    Returns the jobs that went through copies.
    """
    batches: dict[tuple[torch.device, tuple[Storage, ...]], list[Job]] = defaultdict(list)
    for job in jobs:
        if job.layout.numel:
            storages = tuple([each.encoding if isinstance(each, Packed) else each.dtype for each in job.operands])
            batches[job.operands[0].device, storages].append(job)
    staged: list[Job] = []
    for (device, storages), batch in batches.items():
        if device.type != "meta":
            backend, program = backend_for(device), record(function, storages)
            if not backend.can_run(program, device, batch[0]):
                backend = backend_for(device, "reference")
            staged += _run_batch(backend, program, device, batch)
    return staged


def _run_batch(backend: Backend, program: Program, device: torch.device, jobs: list[Job]) -> list[Job]:
    together: dict[int, Located] = {}
    alone, staged, is_fused = [], [], backend.is_fused
    for job in jobs:
        addresses = job.addresses(device) if is_fused else None
        # Two jobs that write the same memory must not run side by side.
        if addresses and addresses[0] not in together:
            together[addresses[0]] = job, addresses
        else:
            alone.append(job)
    if together:
        backend.launch(program, list(together.values()))
    for job in alone:
        if not backend.launch_strided(program, job):
            _run_in_chunks(backend, program, device, job)
            staged.append(job)
    return staged


@torch.no_grad()
def _run_in_chunks(backend: Backend, program: Program, device: torch.device, job: Job) -> None:
    for region in job.layout.regions(FUSED_CHUNK_SIZE if backend.is_fused else CHUNK_SIZE):
        direct = [view_of(operand, job.layout, region, device) for operand in job.operands]
        parts = [
            stage(each, job.layout, region, device) if view is None else view
            for each, view in zip(job.operands, direct)
        ]
        part = Job(region.layout, parts, job.scalars, job.noise.within(job.layout, region))
        addresses = part.addresses(device) if backend.is_fused else []
        if addresses is None:
            raise RuntimeError("A tensor's memory has been freed, as FSDP does to a gathered weight when it reshards.")
        backend.launch(program, [(part, addresses)])
        for operand, view, copy, is_written in zip(job.operands, direct, parts, program.written_operands):
            if is_written and view is None:
                unstage(operand, job.layout, region, copy)
