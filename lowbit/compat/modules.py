"""Changing a module's parameters and hooks in place."""

import weakref
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from lowbit.compat.version import TORCH_VERSION


def reattach_gradient_hooks(param: Tensor) -> None:
    """`Module.to` swaps the inside of a tensor subclass, and leaves its hooks on the old one."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(param, name)) is not None:
            setattr(param, name, hooks)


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


def swap_in(param: nn.Parameter, values: Tensor, class_attributes: Collection[str]) -> None:
    """Give `param` the class and contents of `values`. It keeps its identity, gradient, hooks and attributes.

    `class_attributes` are those that belong to the contents, and so do not stay.
    """
    with torch.inference_mode(values.is_inference()):
        other = nn.Parameter(values, param.requires_grad)
    if hasattr(param, "grad_dtype") and param.grad_dtype != param.dtype:  # from PyTorch 2.10
        other.grad_dtype = param.grad_dtype
    own = {name: value for name, value in vars(param).items() if name not in (*class_attributes, "_is_param")}
    grad, param.grad = param.grad, None
    torch.utils.swap_tensors(param, other)
    param.grad = grad
    vars(param).update(own)
    reattach_gradient_hooks(param)


def detach_computed_weights(model: nn.Module) -> None:
    """Pruning and the legacy weight norm keep their last result, whose graph holds the parameters. A hook renews it."""
    for module in (each for each in model.modules() if each._forward_pre_hooks):
        computed = {name: x for name, x in vars(module).items() if isinstance(x, Tensor) and not x.is_leaf}
        vars(module).update({name: tensor.detach() for name, tensor in computed.items()})


@contextmanager
def without_weak_references(model: nn.Module) -> Iterator[None]:
    """Recurrent layers keep weak references to their weights, and a tensor that has one cannot be swapped."""
    layers = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    for layer in layers:
        layer._flat_weight_refs = []
    try:
        yield
    finally:
        for layer in layers:
            layer._init_flat_weights()


def set_state_dict_hooks(module: nn.Module, on_save: Any, on_load: Any, present: bool) -> None:
    """Add or remove hooks without handles, which a deep copy of the module would not have."""
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key in [key for key, hook in hooks.items() if getattr(hook, "hook", hook) in (on_save, on_load)]:
            del hooks[key]
    if present:  # these are public only from 2.5
        module._register_state_dict_hook(on_save)
        module._register_load_state_dict_pre_hook(on_load, with_module=True)


def has_state_dict_hook(module: nn.Module, on_save: Any) -> bool:
    return on_save in module._state_dict_hooks.values()


def remove_forward_hooks(module: nn.Module, function: Any) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook is function]:
            del hooks[key]


def remove_forward_pre_hooks(module: nn.Module) -> None:
    module._forward_pre_hooks.clear()


def is_compiled(module: nn.Module) -> bool:
    """Whether this is the wrapper that `torch.compile` puts around a module."""
    return "_orig_mod" in module._modules


def without_compile_prefix(key: str) -> str:
    return key.replace("_orig_mod.", "")


def metadata_of(state_dict: Any) -> Any:
    """The modules' versions, which travel as an attribute of a state dict."""
    return getattr(state_dict, "_metadata", None)


def with_metadata(items: Iterable[tuple[str, Any]], metadata: Any) -> dict[str, Any]:
    state_dict: Any = OrderedDict(items)
    state_dict._metadata = metadata
    return state_dict
