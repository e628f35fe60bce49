"""Keeps a frozen base small when PEFT rewrites it, and brings it back exactly when PEFT unmerges.

Like any other write, a merge gives a frozen weight an FP32 master. So after each layer, this rounds the weight again.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.notices import warn_once
from lowbit.tensor import QuantizedWeight, access

_REWRITE_BASE = ("merge", "unmerge", "update_layer")  # the last runs PiSSA's start and the like
_WATCH = "_lowbit_watch"  # an attribute of each such layer
_wrapped: set[type] = set()


@dataclass
class _Merged:
    """A weight into which one layer has merged, or several if it is tied."""

    earlier: Tensor  # on the CPU
    checksum: Tensor  # of the merged values. If anything else writes to them, `earlier` is of no use
    layers: int = 0


_merged: weakref.WeakValueDictionary[int, _Merged] = weakref.WeakValueDictionary()  # by the parameter's id


class _Watch:
    """Wraps a class's methods, also as a pickle of its layer is opened. PEFT has no hook for them."""

    def __init__(self, cls: type, merged: dict[str, _Merged]) -> None:
        self.cls, self.merged = cls, merged
        for name in (each for each in _REWRITE_BASE if hasattr(cls, each) and cls not in _wrapped):
            setattr(cls, name, _keeping_base_small(getattr(cls, name)))
        _wrapped.add(cls)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles of whole models name this class, and `_Merged`."""
        return _Watch, (self.cls, self.merged)


def watch(layer: nn.Module, is_quantized: bool = True) -> None:
    """It ignores any layer that is not PEFT's."""
    if not is_quantized:
        vars(layer).pop(_WATCH, None)
    elif isinstance(layer, getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTunerLayer", ())):
        vars(layer).setdefault(_WATCH, _Watch(type(layer), {}))


def _keeping_base_small(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not (own := vars(layer).pop(_WATCH, None)):  # or it is a call from another of these methods
            return method(layer, *args, **kwargs)
        try:
            weights, was_merged = _base_weights(layer), layer.merged
            before = {name: _shard(param).clone() for name, param in weights.items()}
            result = method(layer, *args, **kwargs)
        finally:
            vars(layer)[_WATCH] = own
        for name, param in ((name, x) for name, x in _base_weights(layer).items() if name in before):
            record = own.merged.pop(name, None) if was_merged else _merged.get(id(param))
            if record is None or not record.checksum.equal(_checksum(before[name])):
                record = _Merged(before[name].cpu(), torch.empty(0)) if layer.merged and not was_merged else None
            _settle(_shard(param), before[name], record, layer.merged - was_merged)
            if record and layer.merged:
                own.merged[name] = _merged[id(param)] = record
        return result

    return wrapper


def _settle(weight: QuantizedWeight, before: QuantizedWeight, record: _Merged | None, more_layers: int) -> None:
    if record:
        record.layers += more_layers
    if record and not record.layers:
        if access.master_of(record.earlier) is None:
            access.take_master(weight)
        weight.copy_(record.earlier)
    elif access.master_of(weight) is not None and not _checksum(weight).equal(_checksum(before)):
        warn_once(
            "lowbit rounds quantized weights again when an adapter is merged into them, which adds noise. Use "
            "lowbit.merge_adapter, call lowbit.dequantize_(model) first, or keep the adapter apart."
        )
        _round_again(weight, before)
    if record:
        record.checksum = _checksum(weight)


def _round_again(weight: QuantizedWeight, before: QuantizedWeight) -> None:
    """Stochastically, since rounding to nearest would erase the adapter. Only a master that was there before stays."""
    exact = access.take_master(weight)
    if access.master_of(before) is None:
        weight.copy_(before)
        access.round_into(weight, exact)
        return
    weight.copy_(access.served_alias(before, before.dtype))  # what the adapter was trained on
    access.round_into(weight, before.dequantize(torch.float32) + (exact - access.exact_values(before)))
    access.give_master(weight, exact)


def _base_weights(layer: Any) -> dict[str, nn.Parameter]:
    params = layer.get_base_layer().named_parameters(recurse=False)
    return {name: x for name, x in params if isinstance(compat.local(x), QuantizedWeight) and not x.is_meta}


def _shard(param: Tensor) -> Any:
    return compat.local(param.detach())


def _checksum(weight: QuantizedWeight) -> Tensor:
    """Sums of integers, which are the same on any device."""
    return access.exact_values(weight).float().view(torch.int32).sum(-1).cpu()


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    weights = child.parameters() if name == "base_layer" and child is not None else ()
    if any(isinstance(compat.local(each), QuantizedWeight) for each in weights):
        watch(parent)


nn.modules.module.register_module_module_registration_hook(_on_new_child)
