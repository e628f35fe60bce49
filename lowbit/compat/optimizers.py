"""The private parts of `torch.optim.Optimizer`, and of its dealings with schedulers and `GradScaler`."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor


def increment(counters: list[Tensor]) -> None:
    """One call for all, because a call for each would cost more than a small tensor's whole update."""
    if counters and counters[0].is_cpu:  # a Python number would be wrapped in a tensor once for each
        torch._foreach_add_(counters, torch.tensor(1.0, device="cpu"), alpha=1.0)
    elif counters:
        torch._foreach_add_(counters, 1)


def change_optimizer_class(optimizer: Any, cls: type) -> None:
    optimizer.__class__ = cls
    optimizer._patch_step_function()  # runs the step hooks around the new `step`
    let_grad_scaler_through(optimizer, False)
    if "step" in vars(optimizer):  # a scheduler's wrapper, which is bound to the old class's `step`
        reference = weakref.ref(optimizer)

        @functools.wraps(optimizer.step)
        def step(*args: Any, **kwargs: Any) -> Any:
            live: Any = reference()
            live._opt_called, live._step_count = True, getattr(live, "_step_count", 0) + 1
            return type(live).step(live, *args, **kwargs)

        optimizer.step = step


def let_grad_scaler_through(optimizer: Any, enabled: bool) -> bool:
    """Whether GradScaler leaves unscaling to `step`, and sets `found_inf` for it. Returns the old setting."""
    before = getattr(optimizer, "_step_supports_amp_scaling", False)
    optimizer._step_supports_amp_scaling = enabled
    return before


def step_pre_hooks(optimizer: torch.optim.Optimizer) -> list[Any]:
    return list(optimizer._optimizer_step_pre_hooks.values())
