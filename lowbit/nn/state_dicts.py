"""The hooks through which a module that owns a quantized weight saves and loads it."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.tensor import QuantizedWeight, access, serial
from lowbit.tensor.deferred import DeferredValues

_is_in_own_dtype = ContextVar("lowbit_is_in_own_dtype", default=False)


@contextmanager
def saving_in_own_dtype() -> Iterator[None]:
    """Savers that need plain weights get what the layers see, in the model's dtype."""
    token = _is_in_own_dtype.set(True)
    try:
        yield
    finally:
        _is_in_own_dtype.reset(token)


class _WeakValues(weakref.WeakValueDictionary):
    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()  # it is an attribute of a state dict, which may be pickled


def update_hooks(module: nn.Module, is_quantized: bool) -> None:
    """In a quantized model, each module with a matrix has the hooks. A file may have one packed that is plain here."""
    params = module.parameters(recurse=False)
    is_needed = is_quantized and any(not nn.parameter.is_lazy(param) and param.dim() >= 2 for param in params)
    compat.set_state_dict_hooks(module, _decode_for_hugging_face, _round_incoming_weights, is_needed)


def _own_parameters(module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """A parametrization that is added later moves a weight into a child, which has no hooks."""
    parametrizations = getattr(module, "parametrizations", None)
    moved = parametrizations.named_parameters("parametrizations") if isinstance(parametrizations, nn.Module) else ()
    return [*module.named_parameters(recurse=False), *moved]


def _decode_for_hugging_face(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Some savers can write only plain tensors. Released pickles of whole models name this function and the next."""
    needs = compat.needs_of_caller()
    for name, weight in _own_parameters(module) if compat.Need.WIDE_STATE_DICT in needs else ():
        if isinstance(shard := compat.local(weight), QuantizedWeight):
            state[prefix + name] = compat.shard_like(weight, access.appearing_as(shard, torch.float32))
    if compat.Need.PLAIN_STATE_DICT not in needs or compat.Need.QUANTIZED_STATE_DICT in needs:
        return
    # Weak, so that a saver frees each weight that it has written and removed.
    decoded = getattr(state, "__dict__", {}).setdefault("_decoded_weights", _WeakValues())
    for name, weight in _own_parameters(module):
        if isinstance(weight, QuantizedWeight) and state.get(prefix + name, weight) is not weight:  # no `keep_vars`
            values = decoded.get(id(weight))  # ties are recognised by their shared memory
            state[prefix + name] = decoded[id(weight)] = _for_saver(weight, needs) if values is None else values


def _for_saver(weight: QuantizedWeight, needs: set[compat.Need]) -> Tensor:
    """Only FP32 values give the same codes back when they are loaded."""
    is_apparent = compat.Need.APPARENT_STATE_DICT in needs
    if weight.is_meta:
        return weight.dequantize(weight.dtype if is_apparent else torch.float32)
    if is_apparent:
        return access.most_exact(weight).to(weight.dtype).cpu()
    if _is_in_own_dtype.get():
        return DeferredValues(weight, weight.dtype)
    return DeferredValues(weight, is_exact=compat.Need.EXACT_STATE_DICT in needs)


def _round_incoming_weights(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    # Left alone, `copy_` could take the values for an update, and `assign=True` would put plain weights in.
    is_assigned = metadata.get("assign_to_params_buffers")
    for name, param in _own_parameters(module):
        value = state.get(prefix + name)
        if serial.is_serialized(value):  # the Trainer resumes by loading a packed folder's tensors as they are
            value = state[prefix + name] = serial.deserialize(cast(Tensor, value), param.dtype)
        fits = isinstance(value, Tensor) and value.shape == param.shape
        if (
            fits
            and isinstance(compat.local(param), QuantizedWeight)
            and compat.placements(value) == compat.placements(param)
        ):
            shard = _in_format_of(compat.local(param), compat.local(value))
            rounded = compat.dtensor_like(param, shard, param.shape) if compat.is_dtensor(param) else shard
            state[prefix + name] = _shared(param, rounded) if is_assigned else rounded


def _in_format_of(weight: QuantizedWeight, value: Tensor) -> Tensor:
    return value if access.takes_as_it_is(weight, value) else access.in_format_of(weight, value)


def _shared(replaced: Tensor, value: Tensor) -> Tensor:
    """One new parameter for all modules that had the same old one, so that `assign=True` keeps ties."""
    earlier = vars(replaced).get("_replacement")
    if earlier is None or earlier.device != value.device or not (value.is_meta or earlier.equal(value)):
        vars(replaced)["_replacement"] = nn.Parameter(value)
    return vars(replaced)["_replacement"]
