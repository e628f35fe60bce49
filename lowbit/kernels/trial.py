"""Runs a program on made-up operands, to compare a back end with the reference."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout
from lowbit.kernels import reference
from lowbit.kernels.job import Job, Located, Noise, Operand
from lowbit.kernels.packed import Packed
from lowbit.kernels.program import Program, Slot, Storage, Trace, record

# Rows that can be read in whole vectors, and rows that cannot. Two of each share a launch.
_LAYOUTS = [Layout(3, 1040), Layout(1, 48), Layout(2, 1301), Layout(1, 7)]


def agrees_with_reference(
    launch: Callable[[Program, Sequence[Located]], None], program: Program, device: torch.device, example: Job
) -> bool:
    generator = torch.Generator().manual_seed(0)
    scalars = tuple(example.scalars.tolist()) if isinstance(example.scalars, Tensor) else example.scalars
    expected = [
        Job(layout, [_operand(storage, layout, generator) for storage in program.storages], scalars, Noise(1, 2, 3))
        for layout in _LAYOUTS
    ]
    actual = [job._replace(operands=[_moved(operand, device) for operand in job.operands]) for job in expected]
    launch(program, [(job, [buffer.data_ptr() for buffer in job.buffers]) for job in actual])
    reference.launch(program, [(job, []) for job in expected])
    pairs = [pair for jobs in zip(actual, expected) for pair in zip(*(job.buffers for job in jobs))]
    return all(torch.allclose(found.cpu(), wanted, rtol=0, atol=0, equal_nan=True) for found, wanted in pairs)


def _operand(storage: Storage, layout: Layout, generator: torch.Generator) -> Operand:
    values = torch.randn(layout.numel, generator=generator, dtype=torch.float32, device="cpu")
    # Mostly positive, since it may be a second moment. The tail reaches down to subnormals and zero.
    values[100:] = values[100:].abs()
    values[-500:] *= torch.logspace(0, -50, len(values[-500:]), dtype=torch.float32, device="cpu")
    if not isinstance(storage, Encoding):
        return (values if storage.is_floating_point else values * 20).to(storage)
    packed = Packed.zeros(storage, layout, "cpu")
    reference.launch(record(_encode, (storage, torch.float32)), [(Job(layout, [packed, values]), [])])
    return packed


def _encode(trace: Trace, target: Slot, source: Slot) -> None:
    target.store(source.value)


def _moved(operand: Operand, device: torch.device) -> Operand:
    return (
        operand.map(lambda part: part.to(device, copy=True))
        if isinstance(operand, Packed)
        else operand.to(device, copy=True)
    )
