"""Hooks that run when a parameter's gradient is complete. Quantizing, stepping and offloading all use these."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from lowbit import compat
from lowbit.notices import warn_once


class GradientHooks:
    """Calls `on_gradient(param)`. A parameter has one hook for each `feature`, and the newest takes it over.

    Python's garbage collector cannot see through a tensor's hooks. So this holds no parameter, and an `on_gradient`
    whose object does must be made `weakly`.
    """

    def __init__(self, feature: str, on_gradient: Callable[[Tensor], Any]) -> None:
        self.feature, self.on_gradient = feature, on_gradient
        self._handles: dict[int, Any] = {}  # by each parameter's id, here and in the next
        self._sizes: dict[int, int] = {}
        self._is_checked, self._graphs = False, compat.CompiledGraphs()

    @staticmethod
    def of(feature: str, param: Tensor) -> GradientHooks | None:
        hooks = (each.hooks for each in compat.gradient_hooks(param) if isinstance(each, _Hook))
        return next((each for each in hooks if each.feature == feature), None)

    def watch(self, params: Iterable[Tensor], takes_over: bool = True) -> None:
        """Call it again after the parameters may have been replaced."""
        for param in params:
            earlier = self.of(self.feature, param)
            if earlier is None or (earlier is not self and takes_over):
                if earlier is not None:
                    earlier._handles.pop(id(param)).remove()
                self._handles[id(param)] = param.register_post_accumulate_grad_hook(_Hook(self))
                self._sizes[id(param)], self._is_checked = param.numel(), False
            compat.reattach_gradient_hooks(param)  # a DTensor that was moved has lost them

    def remove(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()

    def reducing_wrapper(self) -> str | None:
        """The class of a wrapper, such as DDP, that averages the gradients only after the hooks have run."""
        wrappers = [] if self._is_checked else compat.reducing_wrappers(self._sizes)
        self._is_checked = not wrappers
        return type(wrappers[0]).__name__ if wrappers else None

    def warn_if_compiled_whole(self) -> None:
        if self._graphs.hold_most_of(self._sizes):
            warn_once(
                f"torch.compile of the whole model computes all gradients before lowbit gets any, so {self.feature} "
                "does not lower the peak. Compile each block on its own."
            )


class _Hook(NamedTuple):
    hooks: GradientHooks

    def __call__(self, param: Tensor) -> None:
        with compat.without_subclass_functions():  # or each read of a weight's attribute would call Python
            self.hooks.on_gradient(param)


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """A function that calls the method for as long as its object lives, and then returns None."""
    reference = weakref.WeakMethod(method)
    return lambda *args: live(*args) if (live := reference()) else None
