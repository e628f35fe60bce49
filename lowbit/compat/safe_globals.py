"""What `torch.load(weights_only=True)` may call."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from lowbit.compat.dtensor import is_dtensor
from lowbit.compat.version import TORCH_VERSION, require_version


def allow_unpickling(function: Callable[..., Any]) -> None:
    """Let `torch.load(weights_only=True)` call `function`."""
    if TORCH_VERSION >= (2, 4):
        torch.serialization.add_safe_globals([function])
    else:  # the list exists, but has no public way in
        torch._weights_only_unpickler._get_allowed_globals()[f"{function.__module__}.{function.__name__}"] = function


def unpickling_as(classes: dict[str, type]) -> AbstractContextManager[Any]:
    """Let `torch.load(weights_only=True)` use these classes in place of the ones with these paths."""
    require_version((2, 6), "Reading torchao's files without torchao")
    return torch.serialization.safe_globals([(cls, path) for path, cls in classes.items()])


def notes_on(param: torch.Tensor) -> dict[str, Any]:
    """Attributes that stay with a parameter. Before 2.4, `weights_only` refused one that had any of its own."""
    has_storage = param.layout == torch.strided and not is_dtensor(param)
    return vars(param.untyped_storage() if TORCH_VERSION < (2, 4) and has_storage else param)
