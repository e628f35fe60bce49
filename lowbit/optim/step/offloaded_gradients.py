"""Keeps each gradient in host memory from the moment that it is complete until the step."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.gradient_hooks import GradientHooks, weakly
from lowbit.optim.params import ParamRange, param_ranges, param_refs
from lowbit.optim.step.host_gradient import HostGradient

_ATTRIBUTE = "_lowbit_host_gradients"


def host_gradients_of(optimizer: torch.optim.Optimizer) -> HostGradients | None:
    return vars(optimizer).get(_ATTRIBUTE)


class HostGradients:
    """Only the optimizer keeps this alive, so the hooks end with it."""

    def __init__(self, optimizer: torch.optim.Optimizer, minimal_size: int) -> None:
        self._hooks = GradientHooks("offload_gradients=True", weakly(self._take))
        self._hooks.watch(
            x.param for x in param_refs(optimizer) if x.param.requires_grad and x.param.numel() >= minimal_size
        )
        weakref.finalize(self, self._hooks.remove)
        vars(optimizer)[_ATTRIBUTE] = self
        compat.let_grad_scaler_through(optimizer, True)  # so that the hook below can tell that there is one
        optimizer.register_step_pre_hook(_refuse_grad_scaler)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy's parameters have no hooks, so it keeps its gradients on the device

    def in_turn(self, optimizer: torch.optim.Optimizer) -> Iterator[list[ParamRange]]:
        """What to step: first all that stayed on the device, then one parameter at a time with its gradient back."""
        refs = list(param_refs(optimizer))
        held = [(ref, shard) for ref in refs if isinstance(shard := compat.local(ref.param.grad), HostGradient)]
        try:
            for ref, _ in held:
                ref.param.grad = None
            if any(ref.param.grad is not None for ref in refs):
                yield param_ranges(optimizer)
            while held:
                (param, group, position), shard = held[0]
                param.grad = compat.shard_like(param, shard.fetched())
                yield [ParamRange([param], group, position)]
                param.grad = None
                del held[0]
        finally:  # a step that fails loses no gradient
            for ref, shard in held:
                ref.param.grad = compat.shard_like(ref.param, shard)

    def _take(self, param: Tensor) -> None:
        if (grad := param.grad) is None or grad.layout != torch.strided:
            return
        if wrapper := self._hooks.reducing_wrapper():
            raise RuntimeError(
                f"offload_gradients=True would take each rank's gradients before {wrapper} averages them. Leave it out."
            )
        shard = compat.local(grad)
        # One that is placed otherwise has yet to be reduced, in the step.
        if compat.placements(grad) == compat.placements(param) and not isinstance(shard, HostGradient):
            compat.wait_for_offloaded(grad)
            param.grad = compat.shard_like(param, HostGradient(shard.cpu(), shard.device))


def _refuse_grad_scaler(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if hasattr(optimizer, "found_inf"):
        raise RuntimeError(
            "GradScaler cannot check the gradients that offload_gradients=True has moved to the host. "
            "Train in BF16 without a scaler, or leave the option out."
        )
