"""Runs jobs on any operands: in place where a back end can, and otherwise through small copies."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lowbit.formats.layout import Layout
from lowbit.kernels import chunks, offloaded
from lowbit.kernels.backends import Backend, backend_for
from lowbit.kernels.bound import overlapping
from lowbit.kernels.job import Job
from lowbit.kernels.program import KernelFunction, Program, record
from lowbit.kernels.staging import stage, unstage, view_of

_ONE_NUMBER = Layout(1, 1)


def run(function: KernelFunction, job: Job) -> None:
    job = job.in_stored_order()
    program, backend = job.program(function), backend_for(job.device)
    if not (backend.is_fused and (addresses := job.checked_addresses()) and backend.launch(program, job, addresses)):
        job.check(program)
        run_checked(program, job, backend)


def run_on_numbers(function: KernelFunction, numbers: dict[str, Tensor]) -> None:
    """For tensors of one element that the caller has made itself, on one device. They need no checks."""
    job = Job(_ONE_NUMBER, numbers)
    backend, first = backend_for(job.device), next(iter(numbers.values()))
    program = record(function, **{name: number.dtype for name, number in numbers.items()})
    is_real = backend.is_fused and type(first) is Tensor
    if not (is_real and backend.launch(program, job, list(map(Tensor.data_ptr, numbers.values())))):
        run(function, job)


def run_all(program: Program, jobs: Sequence[Job], backend: Backend) -> list[Job]:
    """Checked jobs on one device, in as few launches as they allow. Returns those that went through small copies."""
    streamed, rest = list[Job](), list[Job]()
    for job in jobs:
        (streamed if backend.is_fused and offloaded.can_stream(job) else rest).append(job)
    if streamed:
        offloaded.run_streamed(program, streamed, functools.partial(run_checked, program, backend=backend))
    done = _run_side_by_side(program, rest, backend) if backend.is_fused and len(rest) > 1 else ()
    return [job for number, job in enumerate(rest) if number not in done and run_checked(program, job, backend)]


def _run_side_by_side(program: Program, jobs: list[Job], backend: Backend) -> set[int]:
    """Returns the numbers of the jobs that it ran."""
    usable = {n: job.addresses() for n, job in enumerate(jobs) if job.layout.numel and type(job.scalars) is list}
    found = [(number, addresses) for number, addresses in usable.items() if addresses]
    if len(found) < 2 or overlapping(program, [jobs[number] for number, _ in found]):
        return set()
    count = len(program.scalar_names)
    entries = [jobs[number].entry(addresses, row * count) for row, (number, addresses) in enumerate(found)]
    if not (launch := backend.bind(program, jobs[0].device, np.array(entries, np.int64))):
        return set()
    with np.errstate(over="ignore"):
        launch(np.array([jobs[number].scalars for number, _ in found], np.float32))
    return {number for number, _ in found}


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
