"""The tensor that a class is shown in place of a weight, a gradient or its state."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lowbit import compat
from lowbit.tracing.tape import Buffer, Reference


def _on_its_memory(name: str) -> Callable[..., Any]:
    """For a method that goes around the operators. Its caller may write to that memory at any time in this step."""

    def method(self: Proxy, *args: Any, **kwargs: Any) -> Any:
        if self.buffer.recorder:
            self.buffer.recorder.pin(self.buffer, f"it calls {name}")
        return getattr(self.materialised(), name)(*args, **kwargs)

    return method


class Proxy(Tensor):
    """A shape, strides and an offset over a buffer."""

    handler_for: ClassVar[Callable[[compat.Op], Callable[..., Any]]]
    _reference: Reference
    buffer: Buffer
    is_whole: bool  # it is all of its buffer, in the same shape

    __torch_function__ = compat.NO_TORCH_FUNCTION

    def __new__(
        cls,
        buffer: Buffer,
        device: torch.device,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        offset: int = 0,
    ) -> Proxy:
        self = compat.make_wrapper(cls, buffer.shape if shape is None else shape, strides, offset, buffer.dtype, device)
        is_whole = shape is None or (shape == buffer.shape and self.is_contiguous())
        vars(self).update(_reference=buffer.reference(), buffer=buffer, is_whole=is_whole)
        return self

    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    @compat.never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return Proxy.handler_for(op)(op, args, kwargs or {})

    @property
    def fills_buffer(self) -> bool:
        return self.is_whole or (self.is_contiguous() and self.numel() == torch.Size(self.buffer.shape).numel())

    def alias(self) -> Proxy:
        if self.is_whole:
            return Proxy(self.buffer, self.device)
        return Proxy(self.buffer, self.device, self.shape, self.stride(), int(self.storage_offset()))

    def materialised(self) -> Tensor:
        """A plain tensor that shares this one's memory, for as long as its parameter has FP32 copies."""
        buffer = self.buffer
        real = buffer.recorder.fetch(buffer) if buffer.recorder else buffer.fetch()
        if self.is_whole:
            return real
        return real.as_strided(self.shape, self.stride(), real.storage_offset() + self.storage_offset())

    @property
    def data(self) -> Tensor:
        return self.alias()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Proxy):
            real = value.detach().contiguous()
            value = Proxy(Buffer(self.buffer.recorder, real.shape, real.dtype, real=real), real.device)
        compat.set_data(self, value)
        vars(self).update(_reference=value._reference, buffer=value.buffer, is_whole=value.is_whole)

    data_ptr, untyped_storage, storage, numpy, __dlpack__ = map(
        _on_its_memory, ["data_ptr", "untyped_storage", "storage", "numpy", "__dlpack__"]
    )

    def tolist(self) -> Any:
        return self.materialised().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.materialised())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.materialised().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.deepcopy(self).__reduce_ex__(protocol)


class ParameterProxy(Proxy):
    """Classes read and set attributes of their parameters, such as `use_muon`. Those are the real one's.

    In a set or a dict it counts as the real one too.
    """

    def __hash__(self) -> int:
        return hash(vars(self)["param"])

    def __eq__(self, other: Any) -> Any:
        return other is vars(self)["param"] or super().__eq__(other)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["param"], name) if "param" in vars(self) else object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(Proxy, name):
            super().__setattr__(name, value)
        else:
            setattr(vars(self)["param"], name, value)


class PlainTensors(TorchFunctionMode):
    """For calls that a plain tensor answers alone, though they are given a proxy."""

    _SETTER = compat.DATA_SETTER

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            function in (Tensor.__eq__, Tensor.eq)
            and isinstance(args[1], ParameterProxy)
            and vars(args[1])["param"] is args[0]
        ):
            return True
        # PyTorch accepts `plain.data = wrapper`, and crashes on the next use.
        if function == self._SETTER and isinstance(args[1], Proxy) and not isinstance(args[0], Proxy):
            args = args[0], args[1].materialised().clone()
        return function(*args, **(kwargs or {}))
