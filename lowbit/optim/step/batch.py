"""Parameters of one group that one kernel steps together."""

import itertools
import operator
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.codec import Encoding
from lowbit.kernels.backends import Backend, Scalars
from lowbit.kernels.bound import BoundJobs
from lowbit.kernels.dispatch import run_all
from lowbit.kernels.job import Job
from lowbit.kernels.program import Program
from lowbit.notices import warn_once
from lowbit.optim.params import Group, ParamRef
from lowbit.optim.state.spec import MASTER, STEP
from lowbit.optim.step.control import GradientControl, PendingControl
from lowbit.optim.step.counters import Counters, is_counter_on, next_on_device
from lowbit.optim.step.rule import Number, Rule
from lowbit.tensor import access
from lowbit.tensor.transposed import transposition_of

States = Mapping[Tensor, dict[str, Any]]

_GRAD = operator.attrgetter("grad")
_PLACEMENTS = operator.attrgetter("placements")
_WORTH_A_WARNING = 1 << 16  # elements; a network's first convolution is smaller, and costs nothing to copy


class BatchKind(NamedTuple):
    """What the parameters of a batch have in common."""

    program: Program
    backend: Backend
    device: torch.device
    is_sharded: bool
    counts_on_device: bool
    is_in_place: bool  # a kernel can work on all their tensors where they lie, and side by side


class Batch:
    """One that is in place lasts for as long as `follow` says. Any other holds its tensors, and serves one step."""

    def __init__(self, kind: BatchKind, rule: Rule, refs: list[ParamRef], jobs: list[Job], states: States) -> None:
        self.params, self.positions = [ref.param for ref in refs], [ref.position for ref in refs]
        self._kind, self._rule = kind, rule
        weights = kind.program.storages["weight"]
        self.may_share_scales = isinstance(weights, Encoding) and weights.codec.keeps_scales
        own_states = [states[param] for param in self.params]
        self._counters = Counters(own_states, on_host=not kind.counts_on_device)
        self._bound = (
            BoundJobs(kind.program, jobs, self._operands(own_states), kind.backend) if kind.is_in_place else None
        )
        if self._bound and not self._bound.can_run:
            self._bound = None
        self._jobs = [] if self._bound else jobs

    def follow(self, states: States) -> bool:
        """Whether the batch still suits its parameters, their gradients and their state."""
        if self._bound is None:
            return False
        try:
            own_states: list[Any] = list(map(states.get, self.params))
            return self._counters.are_those_of(own_states) and self._bound.follow(self._operands(own_states))
        except (KeyError, TypeError, AttributeError):  # something is missing, or of another kind than it was
            return False

    def run(self, group: Group, control: GradientControl | PendingControl, states: States) -> None:
        if not isinstance(control, GradientControl) and not group.get("maximize"):
            self._launch(self._scalars_for_pending(group, control, states))
            return
        control = control if isinstance(control, GradientControl) else control.resolve()
        if self._kind.counts_on_device:
            self._launch(self._scalars_on_device(group, control, self._counters.tensors))
        else:
            self._launch(self._scalars(group, control))
        self._counters.advance(control.skip)

    def _launch(self, scalars: Scalars) -> None:
        if self._bound:
            self._bound.run(scalars)
            return
        rows = scalars if isinstance(scalars, Tensor) else scalars.tolist()
        jobs, self._jobs = [job._replace(scalars=row) for job, row in zip(self._jobs, rows)], []
        staged = run_all(self._kind.program, jobs, self._kind.backend)
        is_slow = any(x.numel() >= _WORTH_A_WARNING and not x.is_contiguous() for job in staged for x in job.buffers)
        if is_slow and not any(map(transposition_of, self.params)):
            warn_once(
                "lowbit steps tensors that are not contiguous through copies. "
                "The result is the same, and the step is slower."
            )

    def _operands(self, states: list[dict[str, Any]]) -> dict[str, Sequence[Any]]:
        storages = self._kind.program.storages
        columns: dict[str, Sequence[Any]] = {"weight": self.params, "grad": list(map(_GRAD, self.params))}
        columns |= {key: list(map(operator.itemgetter(key), states)) for key in storages if key not in columns}
        if self._kind.is_sharded:
            if list(map(_PLACEMENTS, columns["grad"])) != list(map(_PLACEMENTS, self.params)):
                raise TypeError("A gradient is not sharded like its parameter.")
            columns = {name: compat.shards_of(column) for name, column in columns.items()}
        if isinstance(storages["weight"], Encoding):
            masters = columns.get(MASTER) or itertools.repeat(None)
            if not all(map(access.is_stepped_with, columns["weight"], masters)):
                raise TypeError("A weight has a new master, which the optimizer has yet to take or to cut down.")
        for name, storage in storages.items():
            if isinstance(storage, Encoding):
                columns[name] = list(map(access.operand_of if name == "weight" else access.blocks_of, columns[name]))
        return columns

    def _ordered(self, group: Group, control: GradientControl, lr: Number, step: Number) -> list[Number]:
        multiplier = (-1.0 if group.get("maximize") else 1.0) * (
            1.0 if control.multiplier is None else control.multiplier
        )
        own = {"step": step, "grad_multiplier": multiplier, "skip": control.skip}
        return self._kind.program.ordered(own | self._rule.scalars(group, lr, step))

    def _scalars(self, group: Group, control: GradientControl) -> Scalars:
        steps, lr = self._counters.next_on_host(), float(group["lr"])
        rows = {step: array("f", self._ordered(group, control, lr, step)) for step in set(steps)}
        return np.frombuffer(bytearray().join(map(rows.__getitem__, steps)), np.float32).reshape(len(steps), -1)

    def _scalars_on_device(self, group: Group, control: GradientControl, counts: list[Tensor]) -> Tensor:
        steps = next_on_device(counts)

        def placed(number: Number) -> Number:
            return number.to(steps).reshape(()) if isinstance(number, Tensor) else number

        numbers = self._ordered(group, GradientControl(*map(placed, control)), placed(group["lr"]), steps)
        columns = [x.expand_as(steps) if isinstance(x, Tensor) else torch.full_like(steps, x) for x in numbers]
        return torch.stack(columns or [steps], dim=1).float()

    def _scalars_for_pending(self, group: Group, control: PendingControl, states: States) -> Tensor:
        """Parameters come one at a time, and a row takes as many launches as a table. So the first makes them all."""
        (count,), names = self._counters.tensors, self._kind.program.scalar_names
        rows = control.shared.setdefault((id(group), self._rule, count.device, *names), {})
        if count not in rows:
            others = () if rows else (states.get(param, {}).get(STEP) for param in group["params"])
            counts = list({each: None for each in (count, *others) if is_counter_on(each, count.device)})
            rows.update(zip(counts, self._scalars_on_device(group, GradientControl(1.0, 0.0), counts).split(1)))  # type: ignore[arg-type]
        row = rows[count]
        control.write_into(row[0, names.index("grad_multiplier")], row[0, names.index("skip")], count)
        return row
