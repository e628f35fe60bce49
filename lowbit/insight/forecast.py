"""What an optimizer's first step will allocate, as tensors on the meta device."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.optim.params import ParamRef
from lowbit.optim.state import masters, storage
from lowbit.optim.state.spec import MASTER
from lowbit.optim.state.store import LowBitStore, StateStore

_META = torch.device("meta")


def state_to_come(store: StateStore, ref: ParamRef, known: dict[Any, Any]) -> dict[str, Tensor] | None:
    """This rank's part. None if only running the class could tell. `known` remembers one optimizer's answers."""
    weight, is_low_bit = compat.local(ref.param), isinstance(store, LowBitStore)
    cls = getattr(store, "original", type(store.optimizer))
    if cls.__module__.startswith("torch.optim"):
        if (kind := (id(ref.group), weight.shape, weight.dtype)) not in known:
            known[kind] = _state_of_stock_class(cls, ref, torch.float32 if is_low_bit else weight.dtype)
        state = dict(known[kind])
    elif store.declared_for(ref) or not hasattr(store, "original") and is_low_bit:
        state = {key: torch.empty(weight.shape, device=_META) for key in store.declared_for(ref)}
    else:
        return None
    if isinstance(store, LowBitStore):
        for key in [key for key, value in state.items() if value.shape == weight.shape]:
            state[key] = storage.full(store.encoding_for(ref, key, ref.param.numel()), weight.shape, _META)
        if dtype := masters.master_dtype(ref):
            state[MASTER] = torch.empty(weight.shape, dtype=dtype, device=_META)
    return state


def _state_of_stock_class(cls: Any, ref: ParamRef, dtype: torch.dtype) -> dict[str, Tensor]:
    twin = torch.empty(compat.local(ref.param).shape, dtype=dtype, device=_META)
    twin.grad = torch.empty_like(twin)
    group = ref.group | {"params": [twin], "fused": None, "foreach": False, "capturable": False}
    optimizer = cls.__new__(cls)
    vars(optimizer).update(defaults=group, state=defaultdict(dict), param_groups=[group])
    with suppress(Exception):  # a step that needs values fails only after it has made its state
        compat.own_step(cls)(optimizer)
    return {key: value for key, value in optimizer.state[twin].items() if isinstance(value, Tensor) and value.dim()}
