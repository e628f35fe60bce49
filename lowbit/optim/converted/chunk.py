"""A parameter, or a chunk of one, as plain FP32 tensors that any optimizer's own `step` can work on."""

import copy
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.optim.params import ParamRef
from lowbit.optim.state import storage
from lowbit.optim.state.param_state import ParamState, is_plain_fp32
from lowbit.optim.state.placement import state_device
from lowbit.optim.state.spec import OWN_KEYS
from lowbit.tensor import QuantizedTensor


class Fp32Chunk:
    """`param` and `state` are for the optimizer. `commit` rounds what it made of them back into place.

    With a region they are flat. Without one they have the parameter's shape and sharding.
    """

    def __init__(self, source: ParamState, before: dict[str, Any], multiplier: float | Tensor | None) -> None:
        """`before` is the state as it was when the step began, so that each chunk starts from the same counters."""
        self.source, self.ref, self.before, param = source, source.ref, before, source.ref.param
        # Stock fused steps assume that weight, gradient and state have the same strides, and do not check.
        is_row_major = compat.is_plain_memory(source.weight) and _is_row_major(param.grad)
        self._is_in_place = is_plain_fp32(source.weight) and is_row_major and multiplier is None
        self._version = compat.version_of(param)
        self.param: Any = param if self._is_in_place and not source.region else self._shown(param, source.read_weight())
        if self.param is not param:
            grad: Any = param.grad
            grad = grad.float() if source.grad is None else self._shown(grad, source.read(compat.local(grad)))
            if multiplier is not None:
                grad = grad * (multiplier.to(source.device) if isinstance(multiplier, Tensor) else multiplier)
            self.param.requires_grad_(param.requires_grad).grad = grad
        if source.grad is not None:
            source.grad = compat.local(self.param.grad)
        self.state = {key: self._decoded(value) for key, value in before.items() if key not in OWN_KEYS}
        self.was_rounded = any(isinstance(compat.local(value), QuantizedTensor) for value in before.values())

    def commit(self) -> dict[str, Any]:
        """Write the weight and the per-element state, and return the rest of the state."""
        source, rest = self.source, {}
        if not self._is_in_place:
            check_untouched(self.ref, self._version)
        for key, value in self.state.items():
            if not self._is_per_element(value):
                rest[key] = value
                continue
            model = self.ref.param if source.region else value
            is_at_hand = not source.region and state_device(self.ref) == source.device
            if is_at_hand and source.encoding_for(key, model.numel()) is None:
                source.stored[key] = value
                continue
            if not source.is_held_right(key, source.stored.get(key), model.numel()):
                source.stored[key] = compat.shard_like(
                    model, source.new_state(key, compat.local(model).shape, model.numel())
                )
            source.write_state(key, compat.local(value))
        if not self._is_in_place:
            source.write_weight(compat.local(self.param).detach())
        return rest

    def _shown(self, model: Tensor, values: Tensor) -> Tensor:
        return values if self.source.region else compat.shard_like(model, values)

    def _is_per_element(self, value: Any) -> bool:
        if not storage.is_dense_float(value) or value.dim() == 0:
            return False
        return value.shape == self.param.shape if self.source.region else value.numel() == self.param.numel()

    def _decoded(self, value: Any) -> Any:
        shard, param = compat.local(value), self.ref.param
        if self.source.region is None:
            is_elsewhere = storage.is_dense_float(value) and value.dim() and shard.device != self.source.device
            is_read = isinstance(shard, QuantizedTensor) or (is_elsewhere and value.numel() == param.numel())
            return compat.shard_like(value, self.source.read(shard)) if is_read else value
        if isinstance(value, Tensor):
            return self.source.read(shard) if value.shape == param.shape else value.clone()
        return copy.deepcopy(value)


def check_untouched(ref: ParamRef, version: int) -> None:
    """For a parameter in whose place the class was shown another tensor."""
    if compat.version_of(ref.param) != version:
        raise RuntimeError(
            f"The optimizer changed {ref} through a reference of its own, not through param_groups, "
            "so it cannot be converted. If it wraps another optimizer, convert that one."
        )


def _is_row_major(tensor: Any) -> bool:
    return tensor.layout != torch.strided or compat.local(tensor).is_contiguous()


def can_be_chunked(param: Tensor, stored: dict[str, Any]) -> bool:
    tensors = [compat.local(each) for each in (param, param.grad, *stored.values()) if isinstance(each, Tensor)]
    are_dense = all(each.layout == torch.strided and each.is_contiguous() for each in tensors)
    return param.dim() > 0 and tensors[0].numel() > 0 and are_dense
