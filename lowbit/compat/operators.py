"""What PyTorch knows about its own operators, and its tracing of them."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from torch.utils import _python_dispatch

Op = torch._ops.OpOverload
TorchDispatchMode: Any = _python_dispatch.TorchDispatchMode
ITEM = torch.ops.aten._local_scalar_dense.default  # what `.item()` and `bool()` come down to
_Function = TypeVar("_Function", bound=Callable[..., Any])

# These update running statistics, and their schemas do not say so.
_BATCH_NORMS: tuple[str, ...] = (
    "native_batch_norm",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "batch_norm_update_stats",
)
_BATCH_NORMS += ("batch_norm_gather_stats", "batch_norm_gather_stats_with_counts")
# These return views, and their schemas do not say so.
_UNDECLARED_VIEWS = ("unsafe_split", "unsafe_split_with_sizes", "_unsafe_view")


def named_arguments(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {argument.name: value for argument, value in zip(op._schema.arguments, args)} | kwargs


def may_write(op: Op) -> bool:
    return op._schema.is_mutable or op.overloadpacket.__name__ in _BATCH_NORMS


def written_arguments(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that this call writes."""
    names = [each.name for each in op._schema.arguments if each.alias_info is not None and each.alias_info.is_write]
    arguments = named_arguments(op, args, kwargs)
    if op.overloadpacket.__name__ in _BATCH_NORMS and arguments.get("training", True):
        names += ["running_mean", "running_var"]
    return [arguments.get(name) for name in names]


def is_view(op: Op) -> bool:
    return op.is_view or (op.overloadpacket.__name__ in _UNDECLARED_VIEWS and not op._schema.is_mutable)


def is_composite(op: Op) -> bool:
    """Whether PyTorch defines the operator by other ones. These reach a subclass only in inference mode."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def untraced() -> AbstractContextManager[Any]:
    """Keeps work on shapes out of a graph that is being recorded."""
    return torch.utils._python_dispatch._disable_current_modes()


def outside_compile(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, which would import the compiler at once and take seconds."""
    return cast(_Function, torch._disable_dynamo(function))


def never_compiled(function: _Function) -> _Function:
    """Like `outside_compile`, but free of cost for each call where PyTorch can mark the code itself."""
    frames: Any = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):  # before 2.7
        return outside_compile(function)
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_transformed() -> bool:
    """Whether `torch.func`, forward-mode AD or `torch.jit.trace` is at work."""
    has_tangents = torch.autograd.forward_ad._current_level >= 0
    return has_tangents or torch._C._are_functorch_transforms_active() or bool(torch._C._get_tracing_state())


has_dispatch_mode = torch._C._len_torch_dispatch_stack


@functools.cache
def without_own_dispatch(function: Any) -> Any:
    """A copy of one of PyTorch's Python functions that ignores its arguments' `__torch_function__`.

    Turning the protocol off instead would hold for all the code that the function calls.
    """
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """What autocast would turn the operands of this tensor's product into, if it is on."""
    if not (torch._C._is_any_autocast_enabled() or tensor.is_mps):
        return None
    probe = tensor.new_empty(0, 0, dtype=torch.float32)
    return None if (dtype := (probe @ probe).dtype) == torch.float32 else dtype
