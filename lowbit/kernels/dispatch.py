"""Runs one job on any operands: in place where a back end can, and otherwise through small copies."""

import torch

from lowbit.kernels import chunks
from lowbit.kernels.backends import Backend, backend_for
from lowbit.kernels.job import Job
from lowbit.kernels.program import KernelFunction, Program
from lowbit.kernels.staging import stage, unstage, view_of


def run(function: KernelFunction, job: Job) -> None:
    program = job.program(function)
    job.check(program)
    run_checked(program, job, backend_for(job.device))


def run_checked(program: Program, job: Job, backend: Backend) -> bool:
    """Returns whether the job went through copies."""
    if not job.layout.numel or job.device.type == "meta":
        return False
    if backend.is_fused:
        addresses = job.addresses()
        if backend.launch(program, job, addresses) if addresses else backend.launch_strided(program, job):
            return False
    _run_in_chunks(program, job, backend)
    return True


@torch.no_grad()
def _run_in_chunks(program: Program, job: Job, backend: Backend) -> None:
    layout, device = job.layout, job.device
    for region in layout.regions(chunks.kernel_chunk_size(device, backend.is_fused)):
        views = {name: view_of(operand, layout, region, device) for name, operand in job.operands.items()}
        copies = {name: stage(job.operands[name], layout, region, device) for name in views if views[name] is None}
        parts = {name: copies[name] if view is None else view for name, view in views.items()}
        part = Job(region.layout, parts, job.scalars, job.noise.within(layout, region))
        addresses = part.addresses() if backend.is_fused else None
        if not (addresses and backend.launch(program, part, addresses)):
            backend_for(device, "reference").launch(program, part, [])
        for name in copies.keys() & program.written_operands:
            unstage(job.operands[name], layout, region, copies[name])
