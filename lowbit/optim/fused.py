"""The step for optimizers that have a `Rule`: decode, update and encode in one pass over memory."""

from __future__ import annotations

import functools
import warnings
from dataclasses import dataclass
from itertools import groupby
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowbit import compat
from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout
from lowbit.kernels.backends import backend_for, use_backend
from lowbit.kernels.dispatch import run
from lowbit.kernels.job import Job, Operand
from lowbit.kernels.program import Slot, Trace
from lowbit.optim import masters, storage
from lowbit.optim.base import LowBitOptimizer
from lowbit.optim.member import Member, noise_for, shard_like, weight_operand
from lowbit.optim.rule import Group, Rule

_CPU = torch.device("cpu")
_WORTH_A_WARNING = 1 << 16  # elements; a network's first convolution is smaller, and costs nothing to copy


@dataclass(frozen=True)
class StepKernel:
    rule: Rule
    maximize: bool
    stochastic: bool

    def __call__(self, trace: Trace, weight: Slot, grad: Slot, *state: Slot) -> None:
        trace.take_step_from_scalars()
        count = len(self.rule.moments)
        master = state[count] if len(state) > count else None
        gradient = -grad.value if self.maximize else grad.value
        updated = self.rule.apply(trace, masters.read_weight(weight, master), gradient, *state[:count])
        masters.write_weight(trace, updated, weight, master, self.stochastic)


def fused_step(rule_class: type[Rule], states: dict[Tensor, Any], chosen: list[Member]) -> None:
    for _, same_group in groupby(chosen, lambda member: id(member.group)):
        group_members = list(same_group)
        group = group_members[0].group
        with use_backend("reference" if group.get("fused") is False else None):
            _step_group(rule_class.of(group), group, states, group_members)


def _step_group(rule: Rule, group: Group, states: dict[Tensor, Any], chosen: list[Member]) -> None:
    large = {key: storage.group_encoding(group, key, signed) for key, signed in rule.moments.items()}
    small = dict.fromkeys(large)
    params: list[Any] = [member.param for member in chosen]
    capturable, has_masters = group["capturable"], group["master_weight_bits"] is not None
    counters = [_counter(states[param], param.device if capturable else _CPU) for param in params]
    scalars = (_scalars_on_device if capturable else _scalars_on_host)(rule, group, counters)
    jobs = []
    for member, param, numbers in zip(chosen, params, scalars):
        state, is_plain = states[param], type(param) is torch.nn.Parameter  # the usual case gets the fewest calls
        weight, grad = (param, param.grad) if is_plain else (weight_operand(param), compat.local(param.grad))
        encodings = large if param.numel() >= storage.MIN_QUANTIZED_SIZE else small
        operands = [weight, grad, *_moments(state, param, weight.device, encodings)]
        if has_masters or masters.KEY in state or not is_plain:
            master = masters.prepare_master(member, state)
            operands += [] if master is None else [master]
        jobs.append(Job(Layout.of(grad.shape), operands, numbers, noise_for(member)))
    staged = run(StepKernel(rule, bool(group["maximize"]), bool(group["bf16_stochastic_round"])), jobs)
    if any(each.numel() >= _WORTH_A_WARNING and not each.is_contiguous() for job in staged for each in job.buffers):
        _warn_of_strides()
    compat.increment(counters)
    compat.bump_versions(params)


@functools.cache
def _warn_of_strides() -> None:
    warnings.warn(
        "lowbit steps tensors that are not contiguous through copies. The result is the same, and the step is slower.",
        stacklevel=1,
    )


def _scalars_on_host(rule: Rule, group: Group, counters: list[Tensor]) -> list[Any]:
    steps, lr = [counter.item() + 1 for counter in counters], float(group["lr"])
    by_step = {step: (step, *rule.scalars(group, lr, step)) for step in set(steps)}
    return [by_step[step] for step in steps]


def _scalars_on_device(rule: Rule, group: Group, counters: list[Tensor]) -> list[Any]:
    if len({counter.device for counter in counters}) > 1:
        return [_scalars_on_device(rule, group, [counter])[0] for counter in counters]
    steps, lr = torch.stack(counters).double() + 1, group["lr"]
    scalars = rule.scalars(group, lr.to(steps) if isinstance(lr, Tensor) else lr, steps)
    columns = [each.expand_as(steps) if isinstance(each, Tensor) else torch.full_like(steps, each) for each in scalars]
    return list(torch.stack([steps, *columns], dim=1).float())


def _counter(state: dict[str, Any], device: torch.device) -> Tensor:
    step = state.get("step", 0)
    if not isinstance(step, Tensor) or step.device != device:
        step = state["step"] = torch.as_tensor(step, dtype=torch.float32, device=device)
    return step


def _moments(
    state: dict[str, Any], param: Tensor, device: torch.device, encodings: dict[str, Encoding | None]
) -> list[Operand]:
    """Create the state, or bring it in line with a parameter that has moved or a format that has changed."""
    operands: list[Any] = []
    for key, encoding in encodings.items():
        packed = getattr(state.get(key), "_packed", None)
        if packed is not None and packed.encoding == encoding and packed.device == device:
            operands.append(packed)  # the usual case, in few calls, since these add up over many small tensors
            continue
        if key not in state:
            state[key] = shard_like(param, storage.zeros(encoding, compat.local(param).shape, device))
        elif not storage.is_held_as(compat.local(state[key]), encoding, device):
            state[key] = storage.copy_as(state[key], encoding, param)
        operands.append(storage.operand(state[key]))
    return operands


class FusedOptimizer(LowBitOptimizer):
    """Base of the optimizers that lowbit defines itself. It takes the options that they all have."""

    _rule: ClassVar[type[Rule]]
    _state_format: ClassVar[str]

    def __init__(
        self,
        params: ParamsT,
        defaults: Group,
        *,
        maximize: bool = False,
        state_format: str | None = None,
        state_formats: dict[str, str] | None = None,
        block_size: int | None = None,
        master_weight_bits: int | None = None,
        bf16_stochastic_round: bool = True,
        seed: int = 0,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        format = state_format or self._state_format
        options = storage.storage_options(
            format, state_formats, block_size, master_weight_bits, bf16_stochastic_round, seed
        )
        stock = {"maximize": maximize, "fused": fused, "foreach": foreach, "capturable": capturable}
        super().__init__(params, defaults | stock | {"differentiable": differentiable} | options)

    def _update(self, chosen: list[Member]) -> None:
        for member in chosen:
            if member.group["fused"] and not backend_for(member.param.device).is_fused:
                raise RuntimeError(
                    f"There is no fused kernel for {member} on {member.param.device}. Leave out fused=True."
                )
        fused_step(self._rule, self.state, chosen)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if unknown := group["state_formats"].keys() - self._rule.of(group).moments.keys():
            raise ValueError(
                f"state_formats names {sorted(unknown)}, but the state is {list(self._required_keys(group))}."
            )
        for name in ("foreach", "differentiable"):
            if group[name]:
                raise ValueError(f"lowbit's optimizers do not support {name}=True. Leave the option out.")

    def _required_keys(self, group: Group) -> dict[str, bool]:
        return self._rule.of(group).moments

    def _complete(self, state: dict[str, Any]) -> dict[str, Any]:
        return state if self._rule.counts_steps else {"step": 1} | state

    def _encoding_for(self, member: Member, key: str, value: Tensor) -> Encoding | None:
        signed = self._required_keys(member.group).get(key)
        if signed is None or value.numel() < storage.MIN_QUANTIZED_SIZE:
            return None
        return storage.group_encoding(member.group, key, signed)
