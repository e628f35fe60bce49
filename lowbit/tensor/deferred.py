"""A weight's values, decoded only when something reads them.

Savers ask for a model's whole state dict, and then write a part of it, as PEFT does, or one shard at a time.
"""

from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.tensor.quantized import QuantizedTensor

_METADATA = {getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "layout", "ndim", "is_meta")}
_METADATA |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.element_size, Tensor.is_floating_point}
# Savers cut fused experts apart with these.
_PARTS = {getattr(x, name) for x in (torch, Tensor) for name in ("chunk", "split", "unbind", "squeeze", "transpose")}


class DeferredValues(Tensor):
    """A CPU tensor that stands for a plain one. Anything but a question about its shape or type gets the plain one."""

    weight: QuantizedTensor
    _memory: Tensor | None
    _is_decoded: bool
    _is_exact: bool

    def __new__(cls, weight: Any, dtype: torch.dtype = torch.float32, is_exact: bool = False) -> "DeferredValues":
        self = compat.make_wrapper(cls, weight.shape, None, 0, dtype, torch.device("cpu"))
        self.weight, self._memory, self._is_decoded, self._is_exact = weight, None, False, is_exact
        return self

    def decode(self) -> Tensor:
        """The plain values, which it does not keep."""
        if self._is_decoded:
            return self._reserved()
        return self.weight._most_exact().to(self.dtype) if self._is_exact else self.weight.dequantize(self.dtype)

    def _reserved(self) -> Tensor:
        """Memory costs nothing until it is written."""
        if self._memory is None:
            self._memory = torch.empty(self.weight.shape, dtype=self.dtype, device="cpu")
        return self._memory

    def _decoded(self) -> Tensor:
        if not self._is_decoded:
            compat.copy_across(self._reserved(), self.decode())
            self._is_decoded = True
        return self._reserved()

    def _like(self, weight: Tensor) -> "DeferredValues":
        return DeferredValues(weight, self.dtype, self._is_exact)

    def untyped_storage(self) -> Any:
        return (self._reserved() if compat.is_within(compat.Need.STORAGE_NAME) else self._decoded()).untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._decoded().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _METADATA:
            return super().__torch_function__(function, types, args, kwargs)
        if function is Tensor.contiguous and len(args) == 1 and not kwargs:
            return args[0]
        if function in _PARTS and args and not args[0]._is_decoded:
            return compat.map_tensors(args[0]._like, function(args[0].weight.detach(), *args[1:], **(kwargs or {})))
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = compat.map_tensors(lambda x: x._decoded() if isinstance(x, cls) else x, (args, kwargs or {}))
        return op(*args, **kwargs)
