"""Steps each parameter as soon as its gradient is complete, so that the gradients never all exist at once."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.optim.base import LowBitOptimizer
from lowbit.optim.member import Member, members, showing
from lowbit.optim.treatments import check_supported, own_step, treatment_of


def step_in_backward(optimizer: torch.optim.Optimizer) -> StepInBackward:
    """Update each parameter during `backward()`, and free its gradient. The training loop can stay as it is.

    Gradient clipping by the global norm would find no gradients, and do nothing.
    """
    if any(getattr(hook, "__self__", None).__class__ is StepInBackward for hook in compat.step_pre_hooks(optimizer)):
        raise RuntimeError("This optimizer already steps in backward. Call remove() on the earlier handle.")
    check_supported(optimizer, {})
    is_low_bit = isinstance(optimizer, LowBitOptimizer)
    granularity = optimizer.defaults.get("granularity") if is_low_bit else treatment_of(type(optimizer)).granularity
    if granularity == "all":
        raise TypeError(
            f"{type(optimizer).__name__} may need all gradients at once, or count its calls. If it treats each "
            "parameter on its own, say so first with quantize_optimizer_(..., granularity='parameter')."
        )
    return StepInBackward(optimizer)


class StepInBackward:
    """The handle that `step_in_backward` returns."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._is_accumulating = self._is_checked = False
        self._stepped: set[int] = set()
        self._stepped_twice: Member | None = None
        self._members: dict[int, Member] = {}
        self._hooks: dict[int, Any] = {}
        self._scaler_flag = compat.let_grad_scaler_through(optimizer, True)
        self._optimizer_hooks = [
            optimizer.register_step_pre_hook(self._end_iteration),
            optimizer.register_step_post_hook(self._free_gradients),
            optimizer.register_load_state_dict_post_hook(lambda _: self._watch_parameters()),
        ]
        self._watch_parameters()

    @contextmanager
    def accumulate(self) -> Iterator[None]:
        """Backward passes in here only add to the gradients. The next one outside, or `step()`, applies them."""
        before, self._is_accumulating = self._is_accumulating, True
        try:
            yield
        finally:
            self._is_accumulating = before

    def remove(self) -> None:
        for hook in [*self._hooks.values(), *self._optimizer_hooks]:
            hook.remove()
        compat.let_grad_scaler_through(self._optimizer, self._scaler_flag)

    def _watch_parameters(self) -> None:
        """Loading replaces the groups. Parameters that join or thaw are stepped by `step()` until this finds them."""
        self._members = {id(member.param): member for member in members(self._optimizer)}
        for key, member in self._members.items():
            if member.param.requires_grad and key not in self._hooks:
                self._hooks[key] = member.param.register_post_accumulate_grad_hook(self._step)
            compat.reattach_gradient_hooks(member.param)

    def _free_gradients(self, *_: Any) -> None:
        for member in self._members.values():
            member.param.grad = None

    def _step(self, param: Tensor) -> None:
        if self._is_accumulating or param.grad is None:
            return
        if not self._is_checked:
            self._refuse_ddp()
            self._is_checked = True
        member, optimizer = self._members[id(param)], self._optimizer
        if id(param) in self._stepped:
            self._stepped_twice = member
        self._stepped.add(id(param))
        if isinstance(optimizer, LowBitOptimizer):
            optimizer._step_members([member])
        else:
            with showing(optimizer, [member.group], [[param]]):
                own_step(type(optimizer))(optimizer)
        param.grad = None

    def _end_iteration(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        twice, self._stepped_twice = self._stepped_twice, None
        self._stepped.clear()
        if hasattr(optimizer, "found_inf"):
            raise RuntimeError(
                "GradScaler cannot work with step_in_backward: the scaled gradients have already been applied. "
                "Train in BF16 without a scaler, and restart from the last checkpoint."
            )
        if twice:
            raise RuntimeError(
                f"step_in_backward updated {twice} more than once since the last step(). Run all but the last "
                "backward pass under `with handle.accumulate():`, and checkpoint with use_reentrant=False."
            )
        self._watch_parameters()

    def _refuse_ddp(self) -> None:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return
        # A parameter does not know that it has been wrapped.
        wrappers = [
            each for each in gc.get_objects() if issubclass(type(each), torch.nn.parallel.DistributedDataParallel)
        ]
        if any(id(param) in self._members for wrapper in wrappers for param in wrapper.parameters()):
            raise RuntimeError(
                "step_in_backward would apply each rank's gradients before DistributedDataParallel averages them. "
                "Use fully_shard, or remove the handle."
            )
