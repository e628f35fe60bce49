"""Tensor subclasses, version counters, and the memory behind a tensor."""

import functools
import itertools
import operator
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from lowbit.compat.version import TORCH_VERSION

_Subclass = TypeVar("_Subclass", bound=Tensor)
_PLAIN_CLASSES = (Tensor, torch.nn.Parameter)
_ALWAYS_FUNCTIONAL = ("lazy", "xla")  # devices whose tensors PyTorch wraps as it does those that it traces
_VIRTUAL = (*_ALWAYS_FUNCTIONAL, "meta")  # devices whose tensors have no memory of their own

_LIBRARY = torch.library.Library("aten", "IMPL")

# Before 2.4, `.to(device, dtype)` with an unchanged dtype can skip `_to_copy` on a wrapper subclass.
TO_SKIPS_DISPATCH = TORCH_VERSION < (2, 4)

# Without it, every result of every torch function would be rewrapped in the subclass.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
without_subclass_functions = torch._C.DisableTorchFunctionSubclass

# What a `TorchFunctionMode` sees of `tensor.data = ...`.
DATA_SETTER = vars(torch._C.TensorBase)["data"].__set__


def skipping_subclass_functions(function: Callable[..., None]) -> Callable[..., None]:
    """For code that reads the attributes of many weights. Each read would otherwise call `__torch_function__`."""

    @functools.wraps(function)
    def call(*args: Any) -> None:
        with without_subclass_functions():
            function(*args)

    return call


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


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None, bool]:
    """The device, dtype and `non_blocking` that these arguments of `Tensor.to` ask for."""
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(
        *args[:3], **{k: v for k, v in kwargs.items() if k != "copy"}
    )
    return device, dtype, non_blocking


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to each tensor in nested lists, tuples and dicts."""
    return torch.utils._pytree.tree_map_only(Tensor, function, value)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def is_transparent(cls: type) -> bool:
    """Whether tensors of this class can be treated as plain ones, as those that the compiler traces with can."""
    return cls in (*_PLAIN_CLASSES, MarkedTensor) or cls.__module__.startswith("torch._subclasses")


def is_traced(tensor: Tensor) -> bool:
    """Whether this only stands for a tensor, while `torch.compile` or `torch.export` records a graph."""
    is_functional = torch._is_functional_tensor(tensor) and tensor.device.type not in _ALWAYS_FUNCTIONAL
    return is_functional or type(tensor).__module__.startswith("torch._subclasses")


def get_data(tensor: Tensor) -> Tensor:
    """What `Tensor.data` does, for a subclass that overrides it."""
    return vars(torch._C.TensorBase)["data"].__get__(tensor)


def set_data(tensor: Tensor, value: Tensor) -> None:
    vars(torch._C.TensorBase)["data"].__set__(tensor, value)


def check_data_assignments(check: Callable[[Tensor, Tensor], None]) -> None:
    """Call `check(tensor, value)` before `tensor.data = value`, if either is a subclass with its own operators.

    PyTorch would give a plain tensor a wrapper's null pointer. It first asks this operator whether the two are alike.
    """
    key = torch._C.DispatchKey.PythonTLSSnapshot  # only such subclasses have it

    def are_alike(tensor: Tensor, value: Tensor) -> bool:
        check(tensor, value)
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)), torch._C._DisableTorchDispatch():
            return torch._has_compatible_shallow_copy_type(tensor, value)

    _LIBRARY.impl("_has_compatible_shallow_copy_type", are_alike, key.name)


def as_parameter_becomes(other: type) -> Callable[[Any], Any]:
    """Decorates a tensor subclass, whose instances take another class as `nn.Parameter` marks them."""

    def mark(tensor: Tensor, value: bool) -> None:
        tensor.__class__ = other
        vars(tensor)["_is_param"] = value

    def decorate(cls: Any) -> Any:
        cls._is_param = property(lambda _: False, mark)
        return cls

    return decorate


_KEEPS_MARK = re.compile(r"r?(add|sub|mul|div|truediv)|lerp|to|cpu|cuda|float|type_as|clone|detach|contiguous")


@as_parameter_becomes(torch.nn.Parameter)
class MarkedTensor(Tensor):
    """An ordinary tensor, whose class passes on to its sums, multiples and copies. A pickle or a parameter has none."""

    @classmethod
    def of(cls, value: Any) -> Any:
        """It marks only a plain, dense matrix of floats."""
        is_matrix = type(value) is Tensor and value.dim() >= 2 and value.layout == torch.strided
        return value.as_subclass(cls) if is_matrix and value.is_floating_point() else value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_functions():
            result = func(*args, **kwargs or {})
            is_new = not any(result is each for each in (*args, *(kwargs or {}).values()))
            return cls.of(result) if is_new and _KEEPS_MARK.fullmatch(func.__name__.strip("_")) else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.detach().clone().requires_grad_(self.requires_grad)


class _Absent:
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        raise AttributeError


ABSENT: Any = _Absent()  # as a class's attribute, it hides an inherited one from `hasattr`


def is_in_autocast() -> bool:
    """`is_autocast_enabled` is false inside the operators that autocast calls."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether a subclass decides what the operators do, so that the tensor's memory may mean anything."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_memory(tensor: Tensor) -> bool:
    """False if the storage has been freed or shrunk under the tensor, as FSDP does. Reading it would then crash."""
    if type(tensor) not in _PLAIN_CLASSES or tensor.layout != torch.strided or tensor._is_zerotensor():
        return True
    if (
        not torch._C._has_storage(tensor)
        or not tensor.numel()
        or (not tensor.is_cpu and tensor.device.type in _VIRTUAL)
    ):
        return True
    extent = tensor.numel() if tensor.is_contiguous() else extent_of(tensor.shape, tensor.stride())
    storage = tensor.untyped_storage()
    return (int(tensor.storage_offset()) + extent) * tensor.itemsize <= storage.nbytes() and storage.data_ptr() != 0


def extent_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many of a storage's elements lie from a tensor's first to its last."""
    return sum((size - 1) * stride for size, stride in zip(shape, strides)) + 1 if all(shape) else 0


def is_writable(tensor: Tensor) -> bool:
    """Whether each element has memory of its own. Those of an expanded tensor do not."""
    if tensor.layout != torch.strided or not tensor.numel():
        return True
    strides = tensor.stride()
    is_expanded = 0 in strides and any(size > 1 and not stride for size, stride in zip(tensor.shape, strides))
    return not is_expanded and not tensor._is_zerotensor()


def is_plain_memory(tensor: Tensor) -> bool:
    """Whether the bytes at the tensor's address are its values, in row-major order.

    PyTorch negates and conjugates lazily, by setting a bit, and autograd makes zeros that have no memory.
    """
    is_lazy = tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()
    return type(tensor) in _PLAIN_CLASSES and not is_lazy and tensor.is_contiguous()


def plain_addresses(tensors: Sequence[Tensor]) -> list[int] | None:
    """The address of each real or integer tensor, if all are `is_plain_memory` and `has_memory`."""
    addresses = []
    for tensor in tensors:
        if (
            type(tensor) not in _PLAIN_CLASSES
            or not tensor.is_contiguous()
            or tensor.is_neg()
            or torch._is_functional_tensor(tensor)
        ):
            return None
        if not 0 < tensor.storage_offset() * tensor.itemsize + tensor.nbytes <= tensor.untyped_storage().nbytes():
            return None
        addresses.append(tensor.data_ptr())
    return addresses


def all_fit(tensors: Sequence[Tensor], sizes: Sequence[int]) -> bool:
    """`has_memory` for many contiguous tensors of one dtype, given their sizes in bytes."""
    starts = map(operator.mul, map(Tensor.storage_offset, tensors), itertools.repeat(tensors[0].itemsize))
    stored = map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
    return all(map(operator.le, map(operator.add, starts, sizes), stored))


def metadata_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test that other tensors have these ones' classes, dtypes, devices, shapes, strides and lazy bits.

    It is the one that `torch.compile` uses. It keeps no tensor alive.
    """
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def sparse_bytes(tensor: Tensor) -> int:
    """The public accessors refuse a sparse tensor that is not coalesced, as most gradients are."""
    return tensor._indices().nbytes + tensor._values().nbytes


def allowing_views(device: torch.device) -> AbstractContextManager[Any]:
    """Lazy and XLA tensors make views through functionalization, which is off inside `__torch_dispatch__`."""
    if device.type not in _ALWAYS_FUNCTIONAL:
        return nullcontext()
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False)


def copy_across(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """`copy_` between any two devices. Lazy and XLA tensors refuse to be copied into another device's."""
    is_refused = not source.is_cpu and source.device != target.device and source.device.type in _ALWAYS_FUNCTIONAL
    return target.copy_(source.to(target.device) if is_refused else source, non_blocking=non_blocking)


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured on this device."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


is_a_view = Tensor._is_view
