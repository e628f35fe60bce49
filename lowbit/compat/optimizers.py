"""The private parts of `torch.optim.Optimizer`, and of its dealings with schedulers and `GradScaler`."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

_Class = TypeVar("_Class", bound=type)
_SCALER_FLAG = "_step_supports_amp_scaling"
# Attributes that PyTorch itself sets on an optimizer.
BOOKKEEPING = ("_step_count", "_opt_called", "_warned_capturable_if_run_uncaptured", _SCALER_FLAG)


def add_to_each(tensors: list[Tensor], amounts: Tensor) -> None:
    """One launch for all, where a loop would make one for each."""
    torch._foreach_add_(tensors, amounts.unbind())


def is_initialised_optimizer(optimizer: Any) -> bool:
    """Wrappers often derive from `Optimizer` without calling its `__init__`."""
    return isinstance(optimizer, torch.optim.Optimizer) and hasattr(optimizer, "_optimizer_step_pre_hooks")


def own_step(cls: Any) -> Callable[..., Any]:
    """The class's `step`, without the wrapper in which PyTorch runs the step hooks."""
    step = cls.step
    while getattr(step, "hooked", False):
        step = step.__wrapped__
    return step


def change_optimizer_class(optimizer: Any, cls: type) -> None:
    optimizer.__class__ = cls
    optimizer._patch_step_function()  # runs the step hooks around the new `step`
    let_grad_scaler_through(optimizer, None)
    if "step" in vars(optimizer):  # a scheduler's wrapper, which is bound to the old class's `step`
        reference = weakref.ref(optimizer)

        @functools.wraps(optimizer.step)
        def step(*args: Any, **kwargs: Any) -> Any:
            live: Any = reference()
            live._opt_called, live._step_count = True, getattr(live, "_step_count", 0) + 1
            return type(live).step(live, *args, **kwargs)

        optimizer.step = step


def let_grad_scaler_through(optimizer: Any, enabled: bool | None) -> bool | None:
    """Whether GradScaler leaves unscaling to `step`, and sets `found_inf` for it. None leaves that to the class.

    Returns the old setting.
    """
    before = vars(optimizer).pop(_SCALER_FLAG, None)
    if enabled is not None:
        setattr(optimizer, _SCALER_FLAG, enabled)
    return before


def asked_by_grad_scaler(answer: Callable[[Any], bool]) -> Callable[[_Class], _Class]:
    """Decorates an optimizer class, whose `answer` at each step is what `let_grad_scaler_through` would set."""

    class Flag:  # unlike a property, it yields to an attribute of the instance
        def __get__(self, optimizer: Any, owner: type | None = None) -> bool:
            return optimizer is not None and answer(optimizer)

    def decorate(cls: _Class) -> _Class:
        setattr(cls, _SCALER_FLAG, Flag())
        return cls

    return decorate


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def step_pre_hooks(optimizer: torch.optim.Optimizer) -> list[Any]:
    return list(optimizer._optimizer_step_pre_hooks.values())
