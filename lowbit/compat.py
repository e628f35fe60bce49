"""Every branch on PyTorch's version and every use of its private API, each with its reason."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Op = torch._ops.OpOverload
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Subclass = TypeVar("_Subclass", bound=Tensor)

TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

# Before 2.4, `.to(device, dtype)` with an unchanged dtype can skip `_to_copy` on a wrapper subclass.
TO_SKIPS_DISPATCH = TORCH_VERSION < (2, 4)

# Without it, every result of every torch function would be rewrapped in the subclass.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def make_wrapper(
    cls: type[_Subclass],
    shape: Sequence[int],
    strides: Sequence[int] | None,
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
) -> _Subclass:
    """A tensor with no memory of its own, whose every operation reaches `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(cls, shape, strides, offset or None, dtype=dtype, device=device)


def allow_unpickling(function: Callable[..., Any]) -> None:
    """Let `torch.load(weights_only=True)` call `function`."""
    if TORCH_VERSION >= (2, 4):
        torch.serialization.add_safe_globals([function])
    else:  # the list exists, but has no public way in
        torch._weights_only_unpickler._get_allowed_globals()[f"{function.__module__}.{function.__name__}"] = function


def outside_compile(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, which would import the compiler at once and take seconds."""
    return cast(_Function, torch._disable_dynamo(function))


def bump_versions(tensors: list[Tensor]) -> None:
    """Tell autograd about writes that it could not see."""
    if TORCH_VERSION >= (2, 5):
        torch.autograd.graph.increment_version(tensors)
    else:  # takes one tensor, and refuses those made in inference mode
        for tensor in tensors:
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)


def increment(counters: list[Tensor]) -> None:
    """One call for all, because a call for each would cost more than a small tensor's whole update."""
    if counters:
        torch._foreach_add_(counters, torch.tensor(1.0), alpha=1.0)


def named_arguments(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {argument.name: value for argument, value in zip(op._schema.arguments, args)} | kwargs


def written_names(op: Op) -> list[str]:
    """The arguments that an operator's schema says it writes."""
    return [each.name for each in op._schema.arguments if each.alias_info is not None and each.alias_info.is_write]


def is_composite(op: Op) -> bool:
    """Whether PyTorch defines the operator by other ones. These reach a subclass only in inference mode."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None]:
    """The device and dtype that these arguments of `Tensor.to` ask for."""
    device, dtype, *_ = torch._C._nn._parse_to(*args[:3], **{k: v for k, v in kwargs.items() if k != "copy"})
    return device, dtype


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to each tensor in nested lists, tuples and dicts."""
    return torch.utils._pytree.tree_map_only(Tensor, function, value)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def is_transparent(cls: type) -> bool:
    """Whether tensors of this class can be treated as plain ones, as those that the compiler traces with can."""
    return cls in (Tensor, torch.nn.Parameter) or cls.__module__.startswith("torch._subclasses")
