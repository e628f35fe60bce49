"""A gradient that waits in host memory, and that the loop can still clip and add to."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lowbit import compat


class HostGradient(Tensor):
    """It reports its parameter's device. Each operator fetches them, and puts them back."""

    values_on_host: Tensor

    __torch_function__ = compat.NO_TORCH_FUNCTION

    def __new__(cls, on_host: Tensor, device: torch.device) -> HostGradient:
        self = compat.make_wrapper(cls, on_host.shape, on_host.stride(), 0, on_host.dtype, device)
        self.values_on_host = on_host
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def fetched(self) -> Tensor:
        return self.values_on_host.to(self.device)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if compat.is_view(op):
            return compat.map_tensors(lambda x: cls(x, args[0].device), op(args[0].values_on_host, *args[1:], **kwargs))
        copies = {id(x): x.fetched() for x in compat.tensors_in((args, kwargs)) if isinstance(x, cls)}
        own_args, own_kwargs = compat.map_tensors(lambda x: copies.get(id(x), x), (args, kwargs))
        result = op(*own_args, **own_kwargs)
        written = [x for x in compat.tensors_in(compat.written_arguments(op, args, kwargs)) if isinstance(x, cls)]
        for tensor in written:
            compat.copy_across(tensor.values_on_host, copies[id(tensor)])
        if result is None:
            compat.bump_versions(list(written))
        originals = {id(copies[id(tensor)]): tensor for tensor in written}
        return compat.map_tensors(lambda x: originals.get(id(x), x), result)
