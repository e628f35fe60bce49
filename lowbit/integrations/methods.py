"""Replaces a method of one model, or for a while a name in a module, where its library has no hook."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


class Method:
    """Calls `function(model, ...)`. It makes no cycle, which would keep the weights until the next collection."""

    def __init__(self, model: nn.Module, function: Callable[..., Any], twin: nn.Module) -> None:
        self._model, self.function, self._twin = weakref.ref(model), function, twin

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """In `load().method()`, the model is gone by now. Its shallow copy has the same layers."""
        model = self._model()
        return self.function(self._twin if model is None else model, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles of whole models name this class, and the function."""
        return Method, (self._model(), self.function, self._twin)


def replace_method(model: nn.Module, name: str, function: Callable[..., Any]) -> None:
    twin = object.__new__(type(model))  # copy.copy would call __init__, on a class of FSDP2
    twin.__dict__ = {key: value for key, value in vars(model).items() if not isinstance(value, Method)}
    vars(model)[name] = Method(model, function, twin)


@contextmanager
def replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    before, was_own = vars(module).get(name), name in vars(module)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before) if was_own else delattr(module, name)
