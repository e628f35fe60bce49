"""Runs one job on any operands: in place where a back end can, and otherwise through small copies."""

import torch

from lowbit.kernels.backends import Backend, backend_for
from lowbit.kernels.job import Job
from lowbit.kernels.program import KernelFunction, Program
from lowbit.kernels.staging import stage, unstage, view_of

# Elements taken at a time. The reference holds some twenty temporaries of its chunk's size, which should fit a CPU's
# cache. On an accelerator each of its hundreds of operations is a launch, so there it takes much more at once.
CHUNK_SIZE = 1 << 17
FUSED_CHUNK_SIZE = 1 << 20
ACCELERATOR_CHUNK_SIZE = 1 << 23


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


def chunk_size(device: torch.device, backend: Backend) -> int:
    if device.type != "cpu":
        return ACCELERATOR_CHUNK_SIZE
    return FUSED_CHUNK_SIZE if backend.is_fused else CHUNK_SIZE


@torch.no_grad()
def _run_in_chunks(program: Program, job: Job, backend: Backend) -> None:
    layout, device = job.layout, job.device
    for region in layout.regions(chunk_size(device, backend)):
        views = {name: view_of(operand, layout, region, device) for name, operand in job.operands.items()}
        copies = {name: stage(job.operands[name], layout, region, device) for name in views if views[name] is None}
        parts = {name: copies[name] if view is None else view for name, view in views.items()}
        part = Job(region.layout, parts, job.scalars, job.noise.within(layout, region))
        addresses = part.addresses() if backend.is_fused else None
        if not (addresses and backend.launch(program, part, addresses)):
            backend_for(device, "reference").launch(program, part, [])
        for name in copies.keys() & program.written_operands:
            unstage(job.operands[name], layout, region, copies[name])
