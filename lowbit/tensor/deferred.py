"""A weight's FP32 values, decoded only when something reads them.

Savers ask for a model's whole state dict, and then write a part of it, as PEFT does, or one shard at a time.
"""

from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.tensor.quantized import QuantizedTensor

_METADATA = {getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "layout", "ndim", "is_meta")}
_METADATA |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.element_size, Tensor.is_floating_point}


class DeferredValues(Tensor):
    """A CPU tensor that stands for a plain one. Anything but a question about its shape or type gets the plain one."""

    weight: QuantizedTensor
    _memory: Tensor | None
    _is_decoded: bool
    _is_exact: bool

    def __new__(cls, weight: QuantizedTensor, is_exact: bool = False) -> "DeferredValues":
        self = compat.make_wrapper(cls, weight.shape, None, 0, torch.float32, torch.device("cpu"))
        self.weight, self._memory, self._is_decoded, self._is_exact = weight, None, False, is_exact
        return self

    def _reserved(self) -> Tensor:
        """Memory costs nothing until it is written."""
        if self._memory is None:
            self._memory = torch.empty(self.weight.shape, dtype=torch.float32, device="cpu")
        return self._memory

    def _decoded(self) -> Tensor:
        if not self._is_decoded:
            values = self.weight._most_exact() if self._is_exact else self.weight.dequantize(torch.float32)
            compat.copy_across(self._reserved(), values)
            self._is_decoded = True
        return self._reserved()

    def untyped_storage(self) -> Any:
        return (self._reserved() if compat.is_within(compat.Need.STORAGE_NAME) else self._decoded()).untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._decoded().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _METADATA:
            return super().__torch_function__(function, types, args, kwargs)
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = compat.map_tensors(lambda x: x._decoded() if isinstance(x, cls) else x, (args, kwargs or {}))
        return op(*args, **kwargs)
