"""Keeps each gradient in host memory from the moment that it is complete until the step."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.optim.params import ParamRange, param_ranges, param_refs, shard_like
from lowbit.optim.state.placement import fetched

_ATTRIBUTE = "_lowbit_host_gradients"


def host_gradients_of(optimizer: torch.optim.Optimizer) -> HostGradients | None:
    return vars(optimizer).get(_ATTRIBUTE)


class HostGradients:
    """Only the optimizer keeps this alive, so the hooks end with it."""

    _owners: weakref.WeakValueDictionary[int, HostGradients] = weakref.WeakValueDictionary()  # by each parameter's id

    def __init__(self, optimizer: torch.optim.Optimizer, minimal_size: int) -> None:
        self._held: dict[int, Tensor] = {}
        self._is_checked = False
        self._params = {
            id(ref.param): ref.param
            for ref in param_refs(optimizer)
            if ref.param.requires_grad and ref.param.numel() >= minimal_size
        }
        for key, param in self._params.items():
            self._owners[key] = self  # an earlier optimizer's hook would run first, and take every gradient
            hook = param.register_post_accumulate_grad_hook(functools.partial(self._take, weakref.ref(self)))
            weakref.finalize(self, hook.remove)
        vars(optimizer)[_ATTRIBUTE] = self
        compat.let_grad_scaler_through(optimizer, True)  # so that the hook below can tell that there is one
        optimizer.register_step_pre_hook(_refuse_grad_scaler)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy's parameters have no hooks, so it keeps its gradients on the device

    def clear(self) -> None:
        self._held.clear()

    def in_turn(self, optimizer: torch.optim.Optimizer) -> Iterator[list[ParamRange]]:
        """What to step: first all that stayed on the device, then one parameter at a time with its gradient back."""
        if any(ref.param.grad is not None for ref in param_refs(optimizer)):
            yield param_ranges(optimizer)
        for param, group, position in param_refs(optimizer):
            if (shard := self._held.pop(id(param), None)) is not None:
                param.grad = shard_like(param, fetched(shard, param.device))
                yield [ParamRange([param], group, position)]
                param.grad = None

    @staticmethod
    def _take(reference: weakref.ref[HostGradients], param: Tensor) -> None:
        self, grad = reference(), param.grad
        if self is None or self._owners.get(id(param)) is not self or grad is None or grad.layout != torch.strided:
            return
        if not self._is_checked and (wrapper := compat.reducing_wrapper(self._params)):
            raise RuntimeError(
                f"offload_gradients=True would take each rank's gradients before {wrapper} averages them. Leave it out."
            )
        self._is_checked = True
        if id(param) in self._held:
            raise RuntimeError(
                "offload_gradients=True cannot accumulate gradients. Call the optimizer's step() or zero_grad() "
                "after each backward pass, or leave the option out."
            )
        if compat.placements(grad) == compat.placements(param):  # otherwise it has yet to be reduced, in the step
            compat.wait_for_offloaded(grad)
            self._held[id(param)] = compat.local(grad).to("cpu", non_blocking=grad.is_cuda)
            param.grad = None


def _refuse_grad_scaler(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if hasattr(optimizer, "found_inf"):
        raise RuntimeError(
            "GradScaler cannot check the gradients that offload_gradients=True has moved to the host. "
            "Train in BF16 without a scaler, or leave the option out."
        )
