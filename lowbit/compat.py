"""Every branch on PyTorch's version and every use of its private API, each with its reason."""

import ctypes
import dataclasses
import functools
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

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


def unpickling_as(classes: dict[str, type]) -> AbstractContextManager[Any]:
    """Let `torch.load(weights_only=True)` use these classes in place of the ones with these paths."""
    require_version((2, 6), "Reading torchao's files without torchao")
    return torch.serialization.safe_globals([(cls, path) for path, cls in classes.items()])


def require_version(version: tuple[int, int], feature: str) -> None:
    if version > TORCH_VERSION:
        raise RuntimeError(
            f"{feature} needs PyTorch {version[0]}.{version[1]}, and this is {torch.__version__}. Upgrade it."
        )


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


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def reattach_gradient_hooks(param: Tensor) -> None:
    """`Module.to` swaps the inside of a tensor subclass, and leaves its hooks on the old one."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(param, name)) is not None:
            setattr(param, name, hooks)


def increment(counters: list[Tensor]) -> None:
    """One call for all, because a call for each would cost more than a small tensor's whole update."""
    if counters and counters[0].is_cpu:  # a Python number would be wrapped in a tensor once for each
        torch._foreach_add_(counters, torch.tensor(1.0, device="cpu"), alpha=1.0)
    elif counters:
        torch._foreach_add_(counters, 1)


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


def is_traced(tensor: Tensor) -> bool:
    """Whether this only stands for a tensor, while `torch.compile` or `torch.export` records a graph."""
    return type(tensor).__module__.startswith("torch._subclasses") or torch._is_functional_tensor(tensor)


def untraced() -> AbstractContextManager[Any]:
    """Keeps work on shapes out of a graph that is being recorded."""
    return torch.utils._python_dispatch._disable_current_modes()


_DISPATCH_LAYERS = (
    *("lowbit.tensor", "lowbit.compat", "torch._ops", "torch._tensor", "torch._compile", "torch._dynamo"),
    *("torch.utils", "torch.distributed.tensor", "torch.distributed.distributed_c10d", "torch.distributed.c10d_logger"),
)


def called_by(*packages: str, through: tuple[str, ...] = ()) -> bool:
    """Whether the operator in progress was called from one of these packages.

    PyTorch moves weights with the same operators that a model uses to make activations, such as
    `weight.new_zeros`, and offers no hook that tells the two apart.
    """
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(_DISPATCH_LAYERS + through):
        frame = frame.f_back
    return bool(frame) and frame.f_globals.get("__name__", "").startswith(packages)


def get_data(tensor: Tensor) -> Tensor:
    """What `Tensor.data` does, for a subclass that overrides it."""
    return vars(torch._C.TensorBase)["data"].__get__(tensor)


def set_data(tensor: Tensor, value: Tensor) -> None:
    vars(torch._C.TensorBase)["data"].__set__(tensor, value)


def can_swap(param: Tensor) -> bool:
    """The checks of `torch.utils.swap_tensors`, which would otherwise fail halfway through a model."""
    if weakref.getweakrefs(param):
        return False
    if TORCH_VERSION < (2, 4):  # has no way to read the count but to try
        twin = param.detach()
        try:
            torch._C._swap_tensor_impl(param, twin)
        except RuntimeError:
            return False
        torch._C._swap_tensor_impl(param, twin)
        return True
    # A graph that has been run keeps one reference, in the node that accumulates the gradient.
    with torch.inference_mode(False):
        has_gradient = param.requires_grad and not param.is_inference()
        accumulator = torch.autograd.graph.get_gradient_edge(param) if has_gradient else None
    return cast(Any, param)._use_count() == (2 if accumulator else 1)


def swap_in(param: nn.Parameter, values: Tensor) -> None:
    """Give `param` the class and contents of `values`. It keeps its identity, gradient, hooks and attributes."""
    other = nn.Parameter(values, param.requires_grad)
    grad, param.grad = param.grad, None
    own = {name: value for name, value in vars(param).items() if name not in ("_payload", "_region", "_packed")}
    torch.utils.swap_tensors(param, other)
    param.grad = grad
    vars(param).update(own)
    reattach_gradient_hooks(param)


def set_state_dict_hooks(module: nn.Module, on_save: Any, on_load: Any, present: bool) -> None:
    """Add or remove hooks without handles, which a deep copy of the module would not have."""
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key in [key for key, hook in hooks.items() if getattr(hook, "hook", hook) in (on_save, on_load)]:
            del hooks[key]
    if present:  # these are public only from 2.5
        module._register_state_dict_hook(on_save)
        module._register_load_state_dict_pre_hook(on_load, with_module=True)


def is_dtensor(tensor: Any) -> bool:
    """Without importing DTensor, which is slow and has moved between releases."""
    return type(tensor).__name__ == "DTensor"


def local(tensor: Any) -> Any:
    """This rank's shard itself. `to_local` would return a new view, and costs as much as a small update."""
    return tensor._local_tensor if type(tensor).__name__ == "DTensor" else tensor


def placements(tensor: Any) -> Any:
    return getattr(tensor, "placements", None)


def placed_like(model: Any, tensor: Any) -> Tensor:
    """A DTensor with `model`'s placements. A partial sum gets reduced, and a plain tensor counts as replicated."""
    tensor = tensor if is_dtensor(tensor) else replicated_like(model, tensor)
    return tensor.redistribute(model.device_mesh, model.placements)


def dtensor_like(model: Any, shard: Tensor, shape: torch.Size) -> Tensor:
    """`DTensor.from_local` would pass the shard through autograd, and move it to the mesh's device."""
    spec = model._spec
    strides = torch.empty(shape, device="meta").stride()
    meta = type(spec.tensor_meta)(shape, strides, shard.dtype)
    return type(model)(shard, dataclasses.replace(spec, tensor_meta=meta), requires_grad=False)


def replicated_like(model: Any, tensor: Tensor) -> Tensor:
    return type(model).from_local(tensor, model.device_mesh, run_check=False) if is_dtensor(model) else tensor


def shard_box(tensor: Any) -> tuple[torch.Size, torch.Size]:
    """Where this rank's part of a tensor starts in each dimension, and its shape."""
    if not is_dtensor(tensor):
        return torch.Size([0] * tensor.dim()), tensor.shape
    return torch.Size(_shard_offsets(tensor.shape, tensor.device_mesh, tensor.placements)), local(tensor).shape


@functools.lru_cache(maxsize=4096)
def _shard_offsets(shape: torch.Size, mesh: Any, placements: Any) -> tuple[int, ...]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return tuple(compute_local_shape_and_global_offset(shape, mesh, placements)[1])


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


_IMPORTING_PROCESS = os.getpid()


def openmp_parallel() -> Any:
    """`GOMP_parallel` of the OpenMP runtime that PyTorch uses, if it has one. Its threads do not survive a fork."""
    return _find_openmp_parallel() if os.getpid() == _IMPORTING_PROCESS else None


@functools.cache
def _find_openmp_parallel() -> Any:
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    try:
        return signature(("GOMP_parallel", ctypes.CDLL(torch._C.__file__)))
    except (AttributeError, OSError):
        return None
