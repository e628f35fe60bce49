"""Runs a program on made-up operands, to compare a back end with the reference."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout, ceil_div
from lowbit.kernels import reference
from lowbit.kernels.job import Job, Noise, Operand
from lowbit.kernels.packed import Packed
from lowbit.kernels.program import Program, Storage
from lowbit.kernels.trace import Slot, Trace
from lowbit.notices import warn_once

Kernel = TypeVar("Kernel")


def on_trial(
    subject: str, device: torch.device, build: Callable[[], Kernel], is_right: Callable[[Kernel], bool]
) -> Kernel | None:
    """A hand-written kernel, on its first use. If it fails, this warns and returns None."""
    try:
        if is_right(kernel := build()):
            return kernel
        fault = "gives wrong results"
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:
        fault = f"does not compile or run ({type(error).__name__}: {error})"
    warn_once(
        f"lowbit's kernel for {subject} {fault} on {device}. A slower one takes its place. "
        "Please report this, with the output of `python -m lowbit`."
    )
    return None


def layouts_for(multiple: int, tile: int) -> list[Layout]:
    """For a kernel that takes `tile` elements at a time, from rows whose length is a multiple of `multiple`."""
    shapes = [(2, tile // 2 + 777), (1, 7), (3, tile // 3 + 21), (1, 333)]
    return [Layout(rows, ceil_div(columns, multiple) * multiple) for rows, columns in shapes]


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
    """The scalars are made up too. Real ones can hide a fault, as a learning rate of zero does.

    The first two jobs have awkward values. At least one of the others takes every shortcut.
    """
    operands = {}
    for name, storage in program.storages.items():
        values = torch.randn(layout.numel, generator=generator, dtype=torch.float32, device="cpu")
        may_be_negative = not isinstance(storage, Encoding) or storage.codec.holds_negatives
        signed = (100, 100, 0, layout.numel)[number] * may_be_negative  # a plain operand may be a second moment
        values[signed:] = values[signed:].abs()
        operands[name] = _operand(storage, layout, _awkward(values, generator) if number < 2 else values)
    scalars = torch.rand(len(program.scalar_names), generator=generator, dtype=torch.float32, device="cpu")
    named = dict(zip(program.scalar_names, (scalars * 0.8 + (0.1, 1.1, 3.1, 0.1)[number]).tolist()))
    named |= {"skip": float(number == 1), "eps": 1e-30 if number == 0 else 0.3}  # a large one hides a wrong tiny root
    job = Job(layout, operands, program.ordered(named), Noise(1, 2, 3))
    if number == 2:  # so that its masters belong to its weights
        reference.launch(program, job, [])
    return job


def _awkward(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """The tail reaches down to subnormals and zero, and has each value that is not finite."""
    values[-500:] *= torch.logspace(0, -50, len(values[-500:]), dtype=torch.float32, device="cpu")
    for special in (math.nan, math.inf, -math.inf):
        values[-600:][torch.randint(len(values[-600:]), (), generator=generator, device="cpu")] = special
    return values


def _operand(storage: Storage, layout: Layout, values: torch.Tensor) -> Operand:
    if not isinstance(storage, Encoding):
        return (values if storage.is_floating_point else values.nan_to_num(0, 0, 0) * 20).to(storage)
    return encoded(storage, layout, values)


def encoded(encoding: Encoding, layout: Layout, values: torch.Tensor) -> Packed:
    """By the reference, on the CPU."""
    target = Packed.zeros(encoding, layout, "cpu")
    job = Job(layout, {"target": target, "source": values})
    reference.launch(job.program(_encode), job, [])
    return target


def _encode(trace: Trace, target: Slot, source: Slot) -> None:
    target.store(source.value)


def _moved(operand: Operand, device: torch.device) -> Operand:
    if isinstance(operand, Packed):
        return operand.map(lambda part: part.to(device, copy=True))
    return operand.to(device, copy=True)
