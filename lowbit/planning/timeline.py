"""Follows the memory of one forward and backward pass on the meta device, where tensors have sizes and no values.

PyTorch's own tracker counts a tensor subclass by the dtype that it reports, and knows nothing of hooks that free
gradients.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.tensor import QuantizedTensor

aten = torch.ops.aten


class Stage(NamedTuple):
    """A part of the pass, which ends when a gradient is complete. Earlier gradients are not in its sizes."""

    start: int
    peak: int
    name: str | None  # of the gradient's parameter. None for the forward pass


class Timeline(NamedTuple):
    stages: list[Stage]

    @property
    def activations(self) -> int:
        """What the forward pass leaves."""
        return self.stages[1].start

    @property
    def largest_transient(self) -> int:
        return max(stage.peak - (stage.start if stage.name else self.activations) for stage in self.stages)


def trace(model: nn.Module, loss: Callable[[], Tensor]) -> Timeline:
    tracker, stages = _Tracker(), []

    def end_stage(name: str | None, param: Tensor | None = None) -> None:
        if param is not None:
            param.grad = None
        stages.append(Stage(tracker.start, tracker.peak, name))
        tracker.start = tracker.peak = tracker.live

    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    hooks = [
        x.register_post_accumulate_grad_hook(lambda x, name=name: end_stage(name, x)) for name, x in trained.items()
    ]
    try:
        with tracker, _fused_attention(), torch.enable_grad():
            total = loss()
            end_stage(None)
            total.backward()
    finally:
        for hook in hooks:
            hook.remove()
    return Timeline(stages)


class _Tracker(compat.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.start = self.peak = self.live = 0
        self._storages: dict[int, Any] = {}  # by id
        self._answers: dict[int, tuple[Tensor, bool]] = {}
        self._results: dict[Any, Any] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        subclass = next((each for each in types if issubclass(each, QuantizedTensor)), None)
        if subclass and op not in (aten.mm.default, aten.addmm.default):
            return NotImplemented  # so that the subclass runs first, and what it allocates is seen here
        if op is compat.ITEM and id(args[0]) in self._answers:
            return self._answers[id(args[0])][1]
        if op in (aten.add_.Tensor, aten.mul_.Tensor, aten.copy_.default) and args[0].is_meta:
            return args[0]  # which saves much time
        if compat.is_view(op) or compat.may_write(op):
            return op(*args, **kwargs or {})
        result = self._run(op, subclass, args, kwargs or {})
        if op in (aten.all.default, aten.any.default):  # models ask so whether their input is of the ordinary kind
            self._answers[id(result)] = result, op is aten.all.default
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if type(tensor) is Tensor and tensor.is_meta:
                self._note(tensor.untyped_storage())
        return result

    def _run(self, op: Any, subclass: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Most operators work out their shapes in Python, which is slow, and all layers ask for the same ones."""
        key = op, _key_of(args), _key_of(list(kwargs.items()))
        if known := self._results.get(key):
            shape, strides, dtype, rise = known
            self.peak = max(self.peak, self.live + rise)
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if op.__name__.startswith("_grouped_mm") and args[0].dtype != torch.bfloat16:  # the meta device has only that
            return op(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
        before, earlier_peak, self.peak = self.live, self.peak, self.live
        with self if subclass else nullcontext():
            result = subclass.__torch_dispatch__(op, [subclass], args, kwargs) if subclass else op(*args, **kwargs)
        if type(result) is Tensor and result.is_meta:
            self._results[key] = result.shape, result.stride(), result.dtype, self.peak - before
        self.peak = max(self.peak, earlier_peak)
        return result

    def _note(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()

        def free(_: Any) -> None:
            del self._storages[key]
            self.live -= size

        if key not in self._storages:
            self._storages[key], self.live = weakref.ref(storage, free), self.live + size
            self.peak = max(self.peak, self.live)


def _key_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, type(value)
    return tuple(map(_key_of, value)) if isinstance(value, list | tuple) else (type(value), value)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = query.new_empty(*query.transpose(-2, -3).shape[:-1], value.shape[-1]).transpose(-2, -3)
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors[:3]))


@contextmanager
def _fused_attention() -> Iterator[None]:
    """The meta device would hold all the attention weights, which the kernels of real devices never do."""
    original = nn.functional.scaled_dot_product_attention

    def attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _Attention.apply(query, key, value) if query.is_meta else original(query, key, value, *args, **kwargs)

    nn.functional.scaled_dot_product_attention = attention
    try:
        yield
    finally:
        nn.functional.scaled_dot_product_attention = original
