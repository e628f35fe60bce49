"""Turns a tape into one kernel. Its numbers become scalars, so only its structure selects the code."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowbit import compat
from lowbit.ir import Expr, Op, as_float, as_int
from lowbit.kernels.backends import Backend, backend_for
from lowbit.kernels.dispatch import run_all
from lowbit.kernels.job import Job
from lowbit.kernels.library.through_masters import read_weight, write_weight
from lowbit.kernels.program import Program, record, record_once
from lowbit.kernels.trace import PackedSlot, Slot, Trace
from lowbit.notices import warn_once
from lowbit.optim.converted.recording.locations import GradientLocation, StateLocation, WeightLocation
from lowbit.optim.state.param_state import ParamState
from lowbit.tensor import access
from lowbit.tracing.formulas import FACTORIES, FORMULAS
from lowbit.tracing.signs import non_negative_inputs
from lowbit.tracing.tape import Buffer, Entry, Location

MOST_KERNELS = 24  # for one class. Schedules and branches account for a few
_kernels_of: dict[type, set[RecordedKernel]] = {}

_SCALAR = ("scalar", None)
Argument = tuple[str, Any]  # "buffer" and its number, "literal" and its value, or the next scalar


class Operation(NamedTuple):
    name: str
    target: int
    args: tuple[Argument, ...]
    kwargs: tuple[tuple[str, Argument], ...]


@dataclass(frozen=True)
class RecordedKernel:
    operations: tuple[Operation, ...]
    inputs: tuple[tuple[str, int], ...]  # an operand's name and a buffer's number, here and in the next
    outputs: tuple[tuple[str, int], ...]
    is_stochastic: bool
    is_divided: bool
    multiplies_gradient: bool

    def __call__(self, trace: Trace, master_weight: Slot | None = None, **slots: Slot) -> None:
        master = master_weight
        # Which half of a mixed codec a tensor will use follows from the step, and a kernel that knows is much faster.
        signs = non_negative_inputs({name: self._run(trace, slots, master)[0][name] for name, _ in self.outputs}, slots)
        for name, slot in slots.items():
            if isinstance(slot, PackedSlot) and name in dict(self.outputs):
                slots[name] = slot.expecting(signed=name not in signs)
        results, gradient = self._run(trace, slots, master)
        if gradient is not None:
            trace.noise.mix_in(gradient)
        for name, value in results.items():
            if value.span > 1:  # such as a zero, where a codec needs a value for each element
                value = as_float(as_int(value) | (Expr(Op.INDEX, "int", 1) & 0))
            if name == "weight":
                write_weight(trace, value, slots[name], master, self.is_stochastic)
            else:
                slots[name].store(value, trace.stochastic()._replace(at_most_doubles=self.is_divided))

    def _run(self, trace: Trace, slots: Mapping[str, Slot], master: Slot | None) -> tuple[dict[str, Expr], Expr | None]:
        held = {name: slot.value for name, slot in slots.items()} | {"weight": read_weight(slots["weight"], master)}
        if self.multiplies_gradient:
            held["grad"] = held["grad"] * trace.scalars.multiplier
        buffers, scalars = {number: held[name] for name, number in self.inputs}, iter(range(1 << 30))

        def value_of(argument: Argument) -> Any:
            kind, item = argument
            if kind == "scalar":
                return getattr(trace.scalars, f"s{next(scalars)}")
            return buffers.get(item) if kind == "buffer" else item

        for name, target, args, kwargs in self.operations:
            buffers[target] = FORMULAS[name](*map(value_of, args), **{key: value_of(each) for key, each in kwargs})
        return {name: buffers[number] for name, number in self.outputs}, held.get("grad")


class Launch(NamedTuple):
    program: Program
    backend: Backend
    job: Job
    keys: dict[str, Any]  # of the state, by its operand's name

    def repeated_for(self, source: ParamState) -> Launch:
        """The same step of another parameter, whose tensors are stored in the same way."""
        state = {name: access.operand_of(compat.local(source.stored[key])) for name, key in self.keys.items()}
        job = source.job(source.operands("weight", "grad") | state, source.next_noise("kernel"))
        return self._replace(job=job._replace(scalars=self.job.scalars))


def as_kernel(tape: list[Entry], results: Mapping[Buffer, Location], source: ParamState) -> Launch:
    """Every buffer that the tape reads has a location. `results` says where the changed ones go."""
    numbers: dict[Buffer, int] = {}
    scalars: dict[str, float] = {}

    def argument(value: Any) -> Argument:
        if type(value) is Buffer:
            return "buffer", numbers.setdefault(value, len(numbers))
        if value is None:
            return "literal", value
        scalars[f"s{len(scalars)}"] = value.item() if isinstance(value, Tensor) else value
        return _SCALAR

    operations = []
    for op, args, kwargs, target, _ in tape:
        name = op.overloadpacket.__name__.removesuffix("_")
        own_args = (argument(args[0]), ("literal", args[1])) if name == "pow" else tuple(map(argument, args))
        named = (
            () if name in FACTORIES else tuple((key, argument(each)) for key, each in kwargs.items() if key != "out")
        )
        operations.append(Operation(name, argument(target)[1], own_args, named))

    names: dict[Location, str] = {}
    keys: dict[str, Any] = {}
    for location in [*(buffer.location for buffer in numbers if buffer.location), *results.values()]:
        if isinstance(location, StateLocation):
            keys[names.setdefault(location, f"state{len(names)}")] = location.key
        else:
            names[location] = "weight" if isinstance(location, WeightLocation) else "grad"
        if isinstance(location, GradientLocation) and location.multiplier is not None:
            scalars["multiplier"] = location.multiplier

    inputs = tuple((names[buffer.location], number) for buffer, number in numbers.items() if buffer.location)
    outputs = tuple((names[location], numbers[buffer]) for buffer, location in results.items())
    kernel = RecordedKernel(
        tuple(operations), inputs, outputs, source.is_stochastic, source.is_divided, "multiplier" in scalars
    )
    state = {name: location.operand for location, name in names.items() if isinstance(location, StateLocation)}
    job = source.job(source.operands("weight", "grad") | state, source.next_noise("kernel"))
    is_compiled = _is_worth_compiling(kernel, type(source.store.optimizer))
    program = (record if is_compiled else record_once)(kernel, **job.storages)
    backend = backend_for(source.device, None if is_compiled else "reference")
    return Launch(program, backend, job._replace(scalars=program.ordered(scalars)), keys)


def run_launches(launches: Iterable[Launch]) -> None:
    """The step has checked the memory of the weights, the gradients and the state."""
    batches: dict[tuple[Program, Backend, torch.device], list[Job]] = {}
    for program, backend, job, _ in launches:
        batches.setdefault((program, backend, job.device), []).append(job)
    for (program, backend, _), jobs in batches.items():
        run_all(program, jobs, backend)


def _is_worth_compiling(kernel: RecordedKernel, cls: type) -> bool:
    """The reference gives a kernel's bits, so a resume does not depend on what this process has compiled."""
    kernels = _kernels_of.setdefault(cls, set())
    if len(kernels) < MOST_KERNELS:
        kernels.add(kernel)
    elif kernel not in kernels:
        warn_once(
            f"lowbit has compiled {MOST_KERNELS} different steps of {cls.__name__}, and runs any further ones in plain "
            "PyTorch, which is much slower. Pass granularity='all' to quantize_optimizer_ if it never settles."
        )
        return False
    return True
