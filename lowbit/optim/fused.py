"""The step for optimizers that have a `Rule`: decode, update and encode in one pass over memory."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowbit import compat
from lowbit.formats.catalog import FORMAT_VERSION
from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout
from lowbit.formats.noise import NEAREST, noise_key
from lowbit.kernels.backends import backend_for, use_backend
from lowbit.kernels.dispatch import run
from lowbit.kernels.job import Job, Noise, Operand
from lowbit.kernels.program import PackedSlot, Slot, Trace
from lowbit.optim import storage
from lowbit.optim.base import LowBitOptimizer
from lowbit.optim.member import Member
from lowbit.optim.rule import Group, Rule
from lowbit.tensor import QuantizedTensor


@dataclass(frozen=True)
class StepKernel:
    rule: Rule
    maximize: bool
    stochastic: bool

    def __call__(self, trace: Trace, weight: Slot, grad: Slot, *moments: Slot) -> None:
        updated = self.rule.apply(trace, weight.value, -grad.value if self.maximize else grad.value, *moments)
        weight.update(updated, trace.stochastic() if self.stochastic or isinstance(weight, PackedSlot) else NEAREST)


def fused_step(rule_class: type[Rule], states: dict[Tensor, Any], chosen: list[Member]) -> None:
    for _, same_group in groupby(chosen, lambda member: id(member.group)):
        group_members = list(same_group)
        group = group_members[0].group
        with use_backend("reference" if group.get("fused") is False else None):
            _step_group(rule_class.of(group), group, states, group_members)


def _step_group(rule: Rule, group: Group, states: dict[Tensor, Any], chosen: list[Member]) -> None:
    large = {key: storage.group_encoding(group, signed) for key, signed in rule.moments.items()}
    small = dict.fromkeys(large)
    scalars: dict[int, tuple[float, ...]] = {}
    jobs, counters = [], []
    for param, _, position in chosen:
        state = states[param]
        moments = _moments(state, param, large if param.numel() >= storage.MIN_QUANTIZED_SIZE else small)
        counters.append(state["step"])
        step = int(state["step"].item()) + 1
        if step not in scalars:
            scalars[step] = rule.scalars(group, step)
        noise = Noise(noise_key(group["seed"], position), step)
        jobs.append(
            Job(
                Layout.of(param.shape),
                [getattr(param, "_packed", param), cast(Tensor, param.grad), *moments],
                scalars[step],
                noise,
            )
        )
    run(StepKernel(rule, bool(group["maximize"]), bool(group["bf16_stochastic_round"])), jobs)
    compat.increment(counters)
    compat.bump_versions([member.param for member in chosen])


def _moments(state: dict[str, Any], param: Tensor, encodings: dict[str, Encoding | None]) -> list[Operand]:
    """Create the state, or bring it in line with a parameter that has moved or a format that has changed."""
    if "step" not in state:
        state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
    operands: list[Any] = []
    device = param.device
    for key, encoding in encodings.items():
        value = state.get(key)
        if value is None:
            value = state[key] = storage.zeros(encoding, param.shape, device)
        elif not storage.is_held_as(value, encoding, device):
            value = state[key] = storage.copy_as(value, encoding, device)
        operands.append(value._packed if isinstance(value, QuantizedTensor) else value)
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
        block_size: int | None = None,
        bf16_stochastic_round: bool = True,
        seed: int = 0,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        options = {
            "maximize": maximize,
            "fused": fused,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "state_format": state_format or self._state_format,
            "block_size": block_size,
            "bf16_stochastic_round": bf16_stochastic_round,
            "seed": seed,
            "format_version": FORMAT_VERSION,
        }
        super().__init__(params, defaults | options)

    def _update(self, chosen: list[Member]) -> None:
        for member in chosen:
            if member.group["fused"] and not backend_for(member.param.device).is_fused:
                raise RuntimeError(
                    f"There is no fused kernel for {member} on {member.param.device}. Leave out fused=True."
                )
        fused_step(self._rule, self.state, chosen)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        self._rule.of(group)
        for name in ("foreach", "capturable", "differentiable"):
            if group[name]:
                raise ValueError(f"lowbit's optimizers do not support {name}=True. Leave the option out.")

    def _required_keys(self, group: Group) -> dict[str, bool]:
        return self._rule.of(group).moments

    def _encoding_for(self, member: Member, key: str, value: Tensor) -> Encoding | None:
        signed = self._required_keys(member.group).get(key)
        if signed is None or value.numel() < storage.MIN_QUANTIZED_SIZE:
            return None
        return storage.group_encoding(member.group, signed)
