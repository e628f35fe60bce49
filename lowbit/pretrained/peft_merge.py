"""Keeps a frozen base small when PEFT rewrites it, and brings it back exactly when PEFT unmerges.

Like any other write, a merge gives a frozen weight an FP32 master. So after each layer, this rounds the weight again.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lowbit import compat
from lowbit.notices import warn_once
from lowbit.tensor import QuantizedWeight, access

_REWRITE_BASE = ("merge", "unmerge", "update_layer")  # the last runs PiSSA's start and the like
_UNMERGED = "_lowbit_unmerged"  # on a merged layer, by name: the earlier weight, and the merged one's `_row_sums`
_wrapped: set[type] = set()


def watch(layer: nn.Module) -> None:
    """If it is one of PEFT's, wrap its class's methods. PEFT has no hook for them."""
    base = getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTunerLayer", ())
    if isinstance(layer, base) and (cls := type(layer)) not in _wrapped:
        _wrapped.add(cls)
        for name in (each for each in _REWRITE_BASE if hasattr(cls, each)):
            setattr(cls, name, _keeping_base_small(getattr(cls, name)))


def _keeping_base_small(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(layer: Any, *args: Any, **kwargs: Any) -> Any:
        before = {name: x.clone() for name, x in _base_weights(layer).items() if access.master_of(x) is None}
        was_merged, kept = layer.merged, vars(layer).get(_UNMERGED, {})
        # Something else may have written to a merged weight. Then the earlier one is of no use.
        unmerged = {
            name: x for name, (x, sums) in kept.items() if name in before and _row_sums(before[name]).equal(sums)
        }
        result = method(layer, *args, **kwargs)
        vars(layer).pop(_UNMERGED, None)
        for name, weight in ((name, x) for name, x in _base_weights(layer).items() if name in before):
            if name in unmerged and not layer.merged:
                access.take_master(weight)
                weight.copy_(unmerged[name])
            elif access.master_of(weight) is not None:
                _round_again(weight, before[name])
            if layer.merged and (name in unmerged or not was_merged):
                earlier = unmerged.get(name, before[name]).cpu()
                vars(layer).setdefault(_UNMERGED, {})[name] = earlier, _row_sums(weight)
        return result

    return wrapper


def _base_weights(layer: Any) -> dict[str, QuantizedWeight]:
    shards = {name: compat.local(x.detach()) for name, x in layer.get_base_layer().named_parameters(recurse=False)}
    return {name: x for name, x in shards.items() if isinstance(x, QuantizedWeight) and not x.is_meta}


def _row_sums(weight: Any) -> Tensor:
    return access.exact_values(weight).sum(-1).cpu()


def _round_again(weight: QuantizedWeight, before: Tensor) -> None:
    """Stochastically, since rounding to nearest would erase the adapter."""
    warn_once(
        "lowbit rounds quantized weights again when an adapter is merged into them, which adds noise. Use "
        "lowbit.merge_adapter, call lowbit.dequantize_(model) first, or keep the adapter apart."
    )
    values = access.take_master(weight)
    weight.copy_(before)
    access.round_into(weight, values)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    weights = child.parameters() if name == "base_layer" and child is not None else ()
    if any(isinstance(compat.local(each), QuantizedWeight) for each in weights):
        watch(parent)


nn.modules.module.register_module_module_registration_hook(_on_new_child)
