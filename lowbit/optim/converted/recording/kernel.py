"""Turns a tape into one kernel. Its numbers become scalars, so only its structure selects the code."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from lowbit.ir import Expr, Op, as_float, as_int
from lowbit.kernels.backends import backend_for
from lowbit.kernels.dispatch import run_checked
from lowbit.kernels.job import Job, Operand
from lowbit.kernels.masters import read_weight, write_weight
from lowbit.kernels.program import record, record_once
from lowbit.kernels.trace import PackedSlot, Slot, Trace
from lowbit.notices import warn_once
from lowbit.optim.converted.recording.formulas import FACTORIES, FORMULAS
from lowbit.optim.converted.recording.homes import GradientHome, Home, Place, StateHome, WeightHome
from lowbit.optim.converted.recording.signs import non_negative_inputs
from lowbit.optim.converted.recording.tape import Cell, Entry
from lowbit.optim.state.placement import is_offloaded
from lowbit.tensor import access

MOST_KERNELS = 24  # for one class. Schedules and branches account for a few
_kernels_of: dict[type, set[RecordedKernel]] = {}

_SCALAR = ("scalar", None)
Argument = tuple[str, Any]  # "cell" and its number, "literal" and its value, or the next scalar


class Step(NamedTuple):
    name: str
    target: int
    args: tuple[Argument, ...]
    kwargs: tuple[tuple[str, Argument], ...]


@dataclass(frozen=True)
class RecordedKernel:
    steps: tuple[Step, ...]
    inputs: tuple[tuple[str, int], ...]  # an operand's name and a cell's number, here and in the next
    outputs: tuple[tuple[str, int], ...]
    is_stochastic: bool
    multiplies_gradient: bool

    def __call__(self, trace: Trace, master: Slot | None = None, **slots: Slot) -> None:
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
                slots[name].store(value, trace.stochastic())

    def _run(self, trace: Trace, slots: Mapping[str, Slot], master: Slot | None) -> tuple[dict[str, Expr], Expr | None]:
        held = {name: slot.value for name, slot in slots.items()} | {"weight": read_weight(slots["weight"], master)}
        if self.multiplies_gradient:
            held["grad"] = held["grad"] * trace.scalars.multiplier
        cells, scalars = {number: held[name] for name, number in self.inputs}, iter(range(1 << 30))

        def value_of(argument: Argument) -> Any:
            kind, item = argument
            if kind == "scalar":
                return getattr(trace.scalars, f"s{next(scalars)}")
            return cells.get(item) if kind == "cell" else item

        for name, target, args, kwargs in self.steps:
            cells[target] = FORMULAS[name](*map(value_of, args), **{key: value_of(each) for key, each in kwargs})
        return {name: cells[number] for name, number in self.outputs}, held.get("grad")


def as_kernel(tape: list[Entry], results: Mapping[Cell, Home], place: Place) -> Callable[[], object]:
    """Every cell that the tape reads has a home. `results` says where the changed ones go."""
    numbers: dict[Cell, int] = {}
    scalars: dict[str, float] = {}

    def argument(value: Any) -> Argument:
        if type(value) is Cell:
            return "cell", numbers.setdefault(value, len(numbers))
        if value is None:
            return "literal", value
        scalars[f"s{len(scalars)}"] = value.item() if isinstance(value, Tensor) else value
        return _SCALAR

    steps = []
    for op, args, kwargs, target, _ in tape:
        name = op.overloadpacket.__name__.removesuffix("_")
        own_args = (argument(args[0]), ("literal", args[1])) if name == "pow" else tuple(map(argument, args))
        named = (
            () if name in FACTORIES else tuple((key, argument(each)) for key, each in kwargs.items() if key != "out")
        )
        steps.append(Step(name, argument(target)[1], own_args, named))

    operands: dict[str, Operand] = {"weight": access.operand_of(place.weight)}
    operands |= {name: each for name, each in (("master", place.master), ("grad", place.grad)) if each is not None}
    names: dict[Home, str] = {}
    for home in [*(cell.home for cell in numbers if cell.home), *results.values()]:
        if isinstance(home, StateHome):
            operands[names.setdefault(home, f"state{len(names)}")] = home.operand
        else:
            names[home] = "weight" if isinstance(home, WeightHome) else "grad"
        if isinstance(home, GradientHome) and home.multiplier is not None:
            scalars["multiplier"] = home.multiplier

    inputs = tuple((names[cell.home], number) for cell, number in numbers.items() if cell.home)
    outputs = tuple((names[home], numbers[cell]) for cell, home in results.items())
    kernel = RecordedKernel(tuple(steps), inputs, outputs, place.is_stochastic, "multiplier" in scalars)
    job = Job(place.layout, operands, noise=place.next_noise("kernel"), reaches_host=is_offloaded(place.ref.group))
    is_compiled = _is_worth_compiling(kernel, place.store.original)
    program = (record if is_compiled else record_once)(kernel, **job.storages)
    job = job._replace(scalars=program.ordered(scalars))
    # The step has checked the memory of the weight, the gradient and the state.
    return partial(run_checked, program, job, backend_for(place.device, None if is_compiled else "reference"))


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
