"""Tensor subclasses, version counters, and the memory behind a tensor."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from lowbit.compat.version import TORCH_VERSION

_Subclass = TypeVar("_Subclass", bound=Tensor)
_PLAIN_CLASSES = (Tensor, torch.nn.Parameter)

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


def bump_versions(tensors: list[Tensor]) -> None:
    """Tell autograd about writes that it could not see."""
    if TORCH_VERSION >= (2, 5):
        torch.autograd.graph.increment_version(tensors)
    else:  # takes one tensor, and refuses those made in inference mode
        for tensor in tensors:
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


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


def is_traced(tensor: Tensor) -> bool:
    """Whether this only stands for a tensor, while `torch.compile` or `torch.export` records a graph."""
    return type(tensor).__module__.startswith("torch._subclasses") or torch._is_functional_tensor(tensor)


def get_data(tensor: Tensor) -> Tensor:
    """What `Tensor.data` does, for a subclass that overrides it."""
    return vars(torch._C.TensorBase)["data"].__get__(tensor)


def set_data(tensor: Tensor, value: Tensor) -> None:
    vars(torch._C.TensorBase)["data"].__set__(tensor, value)


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether a subclass decides what the operators do, so that the tensor's memory may mean anything."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_memory(tensor: Tensor) -> bool:
    """False if the storage has been freed or shrunk under the tensor, as FSDP does. Reading it would then crash."""
    if type(tensor) not in _PLAIN_CLASSES or tensor.layout != torch.strided or tensor._is_zerotensor():
        return True
    if not torch._C._has_storage(tensor) or tensor.device.type in ("lazy", "xla", "meta") or not tensor.numel():
        return True
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return last * tensor.itemsize < tensor.untyped_storage().nbytes()


def is_writable(tensor: Tensor) -> bool:
    """Whether each element has memory of its own. Those of an expanded tensor do not."""
    if tensor.layout != torch.strided or not tensor.numel():
        return True
    is_expanded = any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride()))
    return not is_expanded and not tensor._is_zerotensor() and has_memory(tensor)


def is_plain_memory(tensor: Tensor) -> bool:
    """Whether the bytes at the tensor's address are its values, in row-major order.

    PyTorch negates and conjugates lazily, by setting a bit, and autograd makes zeros that have no memory.
    """
    is_lazy = tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()
    return type(tensor) in _PLAIN_CLASSES and not is_lazy and tensor.is_contiguous()
