"""Runs a program on made-up operands, to compare a back end with the reference."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from lowbit.formats.layout import Layout
from lowbit.kernels import reference
from lowbit.kernels.job import Job, Noise, Operand
from lowbit.kernels.packed import Packed
from lowbit.kernels.program import Program, Storage
from lowbit.kernels.trace import Slot, Trace

# Rows that can be read in whole vectors, and rows that cannot.
ALIGNED_LAYOUTS = [Layout(3, 1040), Layout(1, 48), Layout(2, 1024)]
RAGGED_LAYOUTS = [Layout(2, 1301), Layout(1, 7), Layout(3, 1040)]


def agrees_with_reference(
    launch: Callable[[list[Job]], object], program: Program, device: torch.device, layouts: Sequence[Layout]
) -> bool:
    with _with_subnormals():
        return _agrees(launch, program, device, layouts)


@contextmanager
def _with_subnormals() -> Iterator[None]:
    """`torch.set_flush_denormal(True)` changes the reference's results, and not a GPU's."""
    is_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(False)
    try:
        yield
    finally:
        torch.set_flush_denormal(is_flushing)


def _agrees(
    launch: Callable[[list[Job]], object], program: Program, device: torch.device, layouts: Sequence[Layout]
) -> bool:
    generator = torch.Generator().manual_seed(0)
    expected = [_job(program, layout, number, generator) for number, layout in enumerate(layouts)]
    actual = [job._replace(operands={name: _moved(x, device) for name, x in job.operands.items()}) for job in expected]
    launch(actual)
    for job in expected:
        reference.launch(program, job, [])
    pairs = [pair for jobs in zip(actual, expected) for pair in zip(*(job.buffers for job in jobs))]
    return all(torch.allclose(found.cpu(), wanted, rtol=0, atol=0, equal_nan=True) for found, wanted in pairs)


def _job(program: Program, layout: Layout, number: int, generator: torch.Generator) -> Job:
    """The scalars are made up too. Real ones can hide a fault, as a learning rate of zero does."""
    operands = {name: _operand(storage, layout, generator) for name, storage in program.storages.items()}
    scalars = torch.rand(len(program.scalar_names), generator=generator, dtype=torch.float32, device="cpu")
    named = dict(zip(program.scalar_names, (scalars * 0.8 + (0.1, 1.1, 3.1)[number]).tolist()))
    named |= {"skip": float(number == 1), "eps": 1e-30 if number == 0 else 0.3}  # a large one hides a wrong tiny root
    return Job(layout, operands, program.ordered(named), Noise(1, 2, 3))


def _operand(storage: Storage, layout: Layout, generator: torch.Generator) -> Operand:
    values = torch.randn(layout.numel, generator=generator, dtype=torch.float32, device="cpu")
    # Mostly positive, since it may be a second moment. The tail reaches down to subnormals and zero.
    values[100:] = values[100:].abs()
    values[-500:] *= torch.logspace(0, -50, len(values[-500:]), dtype=torch.float32, device="cpu")
    if isinstance(storage, torch.dtype) and not storage.is_floating_point:
        return (values * 20).to(storage)
    for special in (math.nan, math.inf, -math.inf):
        values[-600:][torch.randint(len(values[-600:]), (), generator=generator, device="cpu")] = special
    if isinstance(storage, torch.dtype):
        return values.to(storage)
    job = Job(layout, {"target": Packed.zeros(storage, layout, "cpu"), "source": values})
    reference.launch(job.program(_encode), job, [])
    return job.operands["target"]


def _encode(trace: Trace, target: Slot, source: Slot) -> None:
    target.store(source.value)


def _moved(operand: Operand, device: torch.device) -> Operand:
    if isinstance(operand, Packed):
        return operand.map(lambda part: part.to(device, copy=True))
    return operand.to(device, copy=True)
