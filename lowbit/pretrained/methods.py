"""Replaces a method of one model, or for a while a name in a module, where its library has no hook."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lowbit import compat
from lowbit.notices import warn_once
from lowbit.released_shapes import expect_older_optimizer_state
from lowbit.tensor.transposed import swapped


class Method:
    """Calls `function(model, ...)`. It makes no cycle, which would keep the weights until the next collection."""

    def __init__(self, model: nn.Module, function: Callable[..., Any], twin: nn.Module) -> None:
        self._model, self.function, self._twin = weakref.ref(model), function, twin
        _restore_own_shapes(twin)

    @property
    def __signature__(self) -> inspect.Signature:
        """diffusers' pipelines pass on only the arguments that they find here."""
        own = type(self._twin).save_pretrained if "save" in self.function.__name__ else self.function  # type: ignore[attr-defined]
        return inspect.signature(functools.partial(own, None))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """In `load().method()`, the model is gone by now. Its shallow copy has the same layers."""
        model = self._model()
        return self.function(self._twin if model is None else model, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles of whole models name this class, and the function."""
        return Method, (self._model(), self.function, self._twin)


def _restore_own_shapes(model: nn.Module) -> None:
    """A pickle from format 3 may hold weights as (outputs, inputs). A `Method` is rebuilt after its model's layers."""
    for module in model.modules():
        for name in vars(module).pop("_lowbit_transposed", ()):
            param = module.get_parameter(name)
            param.grad, param.data = None, swapped(param)
            compat.remove_forward_hooks(module, nothing)
            expect_older_optimizer_state()


def nothing(*_: Any) -> None:
    """Stands for the hooks with which such a layer transposed its weights."""


def replace_method(model: nn.Module, name: str, function: Callable[..., Any]) -> None:
    twin = object.__new__(type(model))  # copy.copy would call __init__, on a class of FSDP2
    twin.__dict__ = {key: value for key, value in vars(model).items() if not isinstance(value, Method)}
    vars(model)[name] = Method(model, function, twin)


@contextmanager
def replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    if not hasattr(module, name):
        owner = getattr(module, "__name__", type(module).__name__)
        warn_once(f"lowbit expects {owner}.{name}, which this release lacks. Saving may take more memory.")
    before, was_own = vars(module).get(name), name in vars(module)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before) if was_own else delattr(module, name)
