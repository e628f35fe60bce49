"""The plan of a fused step, which is made once and then only confirmed.

Checking a parameter, finding its state and looking up its kernel take longer than a small tensor's update. So the
results are kept, as batches. Each step compares them with the live groups, tensors and state, and plans again only
the batches that no longer suit.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowbit import compat
from lowbit.kernels.backends import backend_for, requested_backend
from lowbit.kernels.bound import overlapping
from lowbit.kernels.job import Job
from lowbit.optim.options import OWN_OPTIONS
from lowbit.optim.params import ParamRange, ParamRef, check_parameter, noise_for
from lowbit.optim.peer_options import count_of_overrides
from lowbit.optim.state.store import LowBitStore
from lowbit.optim.step.batch import Batch, BatchKind
from lowbit.optim.step.caches import cache_of
from lowbit.optim.step.control import GradientControl, PendingControl
from lowbit.optim.step.counters import place_counter
from lowbit.optim.step.driver import Step
from lowbit.optim.step.rule import Rule
from lowbit.optim.step.step_kernel import StepKernel
from lowbit.tensor import access

_CPU = torch.device("cpu")


class FusedRange(NamedTuple):
    range: ParamRange
    rule: Rule
    fused: bool | None = None  # lowbit's option of that name


class _Settings(NamedTuple):
    """Everything outside the tensors that a plan depends on."""

    kernel: StepKernel
    counts_on_device: bool
    fused: bool | None
    backend: str | None
    storage_options: list[Any]
    overrides: int


@dataclass
class _RangePlan:
    settings: _Settings
    params: list[Tensor]
    batches: list[Batch] = field(default_factory=list)
    # The positions of parameters that have gone without a gradient, as an expert does that got no token.
    # They get batches of their own, so that the others' last.
    intermittent: set[int] = field(default_factory=set)


def plans_of(optimizer: torch.optim.Optimizer) -> dict[tuple[int, int], _RangePlan]:
    """By each range's start and length."""
    return cache_of(optimizer, "_lowbit_plans")


@compat.skipping_subclass_functions
def fused_step(step: Step, ranges: Sequence[FusedRange]) -> None:
    """All parameters are checked, and all kernels compiled, before the first is changed."""
    store, control = step.store, step.given_control
    plans = [_plan_for(store, each, control) for each in ranges]
    unplanned = [_drop_stale_batches(store, plan, each.range) for plan, each in zip(plans, ranges)]
    for plan, refs in zip(plans, unplanned):
        check_fused(step, refs, plan.settings.fused)
    try:
        for plan, refs in zip(plans, unplanned):
            plan.batches += _new_batches(step, plan, refs) if refs else []
        for plan, each in zip(plans, ranges):
            step.fused_settings = plan.settings
            for batch in plan.batches:
                batch.run(each.range.group, control, store.optimizer.state)
                step.finish(batch.params, batch.may_share_scales)
    except BaseException:
        plans_of(store.optimizer).clear()
        raise


def step_as_planned(
    optimizer: torch.optim.Optimizer, ref: ParamRef, control: GradientControl | PendingControl, settings: _Settings
) -> bool:
    """Step one parameter, if its plan still holds. `settings` are from a checked step of its group, a moment ago."""
    plan, states = plans_of(optimizer).get((ref.position, 1)), optimizer.state
    if plan is None or plan.params[0] is not ref.param or plan.settings != settings or not plan.batches:
        return False
    (batch,) = plan.batches
    if not batch.follow(states):
        return False
    batch.run(ref.group, control, states)
    if batch.may_share_scales:
        access.share_scales(compat.local(ref.param))
    compat.bump_versions(batch.params)
    return True


def _plan_for(store: LowBitStore, chosen: FusedRange, control: GradientControl | PendingControl) -> _RangePlan:
    params, group, start = chosen.range
    if isinstance(control, GradientControl):
        multiplies, can_skip = control.multiplier is not None, control.skip is not None
        is_on_device = any(not getattr(each, "is_cpu", True) for each in control)
    else:
        multiplies = can_skip = is_on_device = True
    multiplies |= bool(group.get("maximize"))
    kernel = StepKernel(chosen.rule, multiplies, bool(group["bf16_stochastic_round"]), can_skip)
    # The host cannot count a step without knowing whether it was skipped, and asking would wait for the device.
    counts_on_device = bool(group.get("capturable")) or is_on_device
    options = [dict(value) if isinstance(value, dict) else value for value in map(group.get, OWN_OPTIONS)]
    backend = "reference" if chosen.fused is False else requested_backend()
    settings = _Settings(kernel, counts_on_device, chosen.fused, backend, options, count_of_overrides())

    plans = plans_of(store.optimizer)
    plan = plans.get((start, len(params)))
    if plan is None or plan.settings != settings or not all(map(operator.is_, plan.params, params)):
        if plan is None and len(params) > 1:  # the groups have changed, and plans for their old extents would stay
            for key in [key for key in plans if key[0] < start + len(params) and start < sum(key)]:
                del plans[key]
        plan = plans[start, len(params)] = _RangePlan(settings, list(params))
    return plan


def _drop_stale_batches(store: LowBitStore, plan: _RangePlan, chosen: ParamRange) -> list[ParamRef]:
    """Returns the parameters that have a gradient and no batch."""
    plan.batches = [batch for batch in plan.batches if batch.follow(store.optimizer.state)]
    if sum(len(batch.params) for batch in plan.batches) == len(plan.params):
        return []
    planned = {position for batch in plan.batches for position in batch.positions}
    others = [(position, param) for position, param in enumerate(plan.params, chosen.start) if position not in planned]
    refs = [ParamRef(param, chosen.group, position) for position, param in others if param.grad is not None]
    if refs or planned:
        plan.intermittent.update(position for position, param in others if param.grad is None)
    # Small batches would pile up as such parameters come and go, so they are all planned again together.
    if any(ref.position in plan.intermittent for ref in refs):
        for batch in [batch for batch in plan.batches if batch.positions[0] in plan.intermittent]:
            plan.batches.remove(batch)
            refs += [ParamRef(param, chosen.group, position) for param, position in zip(batch.params, batch.positions)]
    return refs


def check_fused(step: Step, refs: list[ParamRef], fused: bool | None) -> None:
    step.check(refs)
    for ref in refs:
        if step.store.takes_sparse:
            check_parameter(ref, takes_sparse=False)
        if fused and not backend_for(ref.param.device).is_fused:
            raise RuntimeError(f"There is no fused kernel for {ref} on {ref.param.device}. Leave out fused=True.")


def _new_batches(step: Step, plan: _RangePlan, refs: list[ParamRef]) -> list[Batch]:
    kernel, counts_on_device, _, backend_name, *_ = plan.settings
    states, declared = step.store.optimizer.state, kernel.rule.state
    sorted_out: dict[tuple[BatchKind, bool], list[tuple[ParamRef, Job]]] = {}
    for ref in refs:
        prepared = step.prepare(ref, declared)
        place_counter(prepared.stored, prepared.device if counts_on_device else _CPU)
        job = prepared.job(prepared.operands("weight", "grad", *declared), noise_for(ref))
        program, backend = job.program(kernel), backend_for(job.device, backend_name)
        job.check(program)
        is_in_place = backend.is_fused and job.layout.numel > 0 and job.addresses() is not None
        kind = BatchKind(program, backend, job.device, compat.is_dtensor(ref.param), counts_on_device, is_in_place)
        sorted_out.setdefault((kind, ref.position in plan.intermittent), []).append((ref, job))

    batches = []
    for (kind, _), members in sorted_out.items():
        in_turn = overlapping(kind.program, [job for _, job in members]) if kind.is_in_place else set()
        for is_in_turn in (False, True):
            if own := [member for number, member in enumerate(members) if (number in in_turn) == is_in_turn]:
                own_kind = kind._replace(is_in_place=kind.is_in_place and not is_in_turn)
                batches.append(Batch(own_kind, kernel.rule, [ref for ref, _ in own], [job for _, job in own], states))
    return batches
