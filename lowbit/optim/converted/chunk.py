"""A parameter, or a chunk of one, as plain FP32 tensors that any optimizer's own `step` can work on."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout, Region
from lowbit.kernels.convert import decode
from lowbit.kernels.dispatch import run
from lowbit.kernels.job import Job, Noise, Operand
from lowbit.kernels.masters import exact_values, set_exact_values
from lowbit.kernels.packed import Packed
from lowbit.kernels.trace import Slot, Trace
from lowbit.optim.params import ParamRef, noise_for, shard_like
from lowbit.optim.state import masters, storage
from lowbit.optim.state.placement import fetched, pinned, put_back, state_device
from lowbit.optim.state.spec import MASTER, OWN_KEYS, ROUNDING_STEP
from lowbit.tensor import QuantizedTensor, access


class Fp32Chunk:
    """`param` and `state` are for the optimizer. `commit` rounds what it made of them back into place.

    A `region` makes them flat views of that chunk. Without one they have the parameter's shape and sharding.
    """

    def __init__(
        self, ref: ParamRef, stored: dict[str, Any], multiplier: float | Tensor | None, region: Region | None = None
    ) -> None:
        self.ref, self.stored, self._region = ref, stored, region
        param, shard = ref.param, compat.local(ref.param)
        self._shard_layout = Layout.of(shard.shape)
        self._layout = region.layout if region else self._shard_layout
        self._step = int(stored[ROUNDING_STEP])
        self._weight = self._cut(access.operand_of(shard))
        self._device = shard.device
        self._stored_master = self._cut(masters.shard_of(stored[MASTER])) if MASTER in stored else None
        self._master = fetched(self._stored_master, self._device)

        # Stock fused steps assume that weight, gradient and state have the same strides, and do not check.
        self._is_in_place = (
            is_plain_fp32(shard) and _is_row_major(param) and _is_row_major(param.grad) and multiplier is None
        )
        self._version = compat.version_of(param)
        if self._is_in_place:
            self.param: Any = self._weight if region else param
        else:
            exact = exact_values(self._layout, self._weight, self._master)
            self.param = exact if region else shard_like(param, exact.view(shard.shape))
        if self.param is not param:
            grad = self._fp32_gradient()
            if multiplier is not None:
                grad = grad * (multiplier.to(self._device) if isinstance(multiplier, Tensor) else multiplier)
            self.param.requires_grad_(param.requires_grad).grad = grad
        grad = compat.local(self.param.grad)
        self._grad = grad if grad.layout == torch.strided else None
        self.state = {key: self._decoded(value) for key, value in stored.items() if key not in OWN_KEYS}
        self.was_rounded = any(isinstance(compat.local(value), QuantizedTensor) for value in stored.values())

    def commit(self, stored: dict[str, Any], encoding_of: Callable[[str, int], Encoding | None]) -> dict[str, Any]:
        """Write the weight and the per-element state, and return the rest of the state."""
        if not self._is_in_place:
            check_untouched(self.ref, self._version)
        rest = {}
        for key, value in self.state.items():
            if not self._is_per_element(value):
                rest[key] = value
                continue
            model = self.ref.param if self._region else value
            encoding, shard = encoding_of(key, model.numel()), compat.local(model)
            home = state_device(self.ref)
            if encoding is None and self._region is None and home == self._device:
                stored[key] = value
                continue
            if not storage.is_held_as(compat.local(stored.get(key)), encoding, home):
                stored[key] = pinned(self.ref, shard_like(model, storage.full(encoding, shard.shape, home)))
            target = self._cut(access.operand_of(compat.local(stored[key])))
            if isinstance(target, Packed):
                self._encode(target, compat.local(value).float(), key)
            else:  # if it is the same memory, PyTorch copies nothing
                put_back(target, compat.local(value))
        if not self._is_in_place:
            is_stochastic = self.ref.group["bf16_stochastic_round"] or isinstance(self._weight, Packed)
            noise, exact = self._noise("weight") if is_stochastic else None, compat.local(self.param).detach()
            set_exact_values(self._layout, self._weight, self._master, exact, noise, self._grad)
            if self._stored_master is not None:
                put_back(self._stored_master, self._master)
        return rest

    def _fp32_gradient(self) -> Any:
        grad: Any = self.ref.param.grad
        if self._region is None:
            if isinstance(shard := compat.local(grad), QuantizedTensor):
                grad = shard_like(grad, shard.dequantize(torch.float32))
            return (grad if _is_row_major(grad) else grad.contiguous()).float()
        part = self._cut(access.gradient_operand(compat.local(grad)))
        return decode(part, torch.float32) if isinstance(part, Packed) else part.float()

    def _encode(self, target: Packed, values: Tensor, key: str) -> None:
        grad = self._grad if self._grad is not None and self._grad.numel() == values.numel() else values
        near = target if target.device == self._device else Packed.zeros(target.encoding, target.layout, self._device)
        run(round_state, Job(near.layout, {"target": near, "source": values, "grad": grad}, noise=self._noise(key)))
        put_back(target, near)

    def _is_per_element(self, value: Any) -> bool:
        if not storage.is_dense_float(value) or value.dim() == 0:
            return False
        return value.shape == self.param.shape if self._region else value.numel() == self.param.numel()

    def _decoded(self, value: Any) -> Any:
        shard = compat.local(value)
        if self._region is None:
            if isinstance(shard, QuantizedTensor):
                blocks = fetched(access.operand_of(shard), self._device)
                return shard_like(value, decode(blocks, torch.float32).view(shard.shape))
            is_elsewhere = storage.is_dense_float(value) and value.dim() and shard.device != self._device
            is_offloaded = is_elsewhere and value.numel() == self.ref.param.numel()
            return shard_like(value, fetched(shard, self._device)) if is_offloaded else value
        if not isinstance(value, Tensor) or value.shape != self.ref.param.shape:
            # Each chunk starts from the same counters.
            return value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
        part = fetched(self._cut(access.operand_of(shard)), self._device)
        return decode(part, torch.float32) if isinstance(part, Packed) else part

    def _cut(self, operand: Operand) -> Operand:
        if self._region is None:
            return operand
        if isinstance(operand, Packed):
            return operand.region(self._region)
        return operand.detach().view(-1).narrow(0, self._shard_layout.start_of(self._region), self._layout.numel)

    def _noise(self, purpose: str) -> Noise:
        noise = noise_for(self.ref, self._step, purpose)
        return noise.within(self._shard_layout, self._region) if self._region else noise


def check_untouched(ref: ParamRef, version: int) -> None:
    """For a parameter in whose place the class was shown another tensor."""
    if compat.version_of(ref.param) != version:
        raise RuntimeError(
            f"The optimizer changed {ref} through a reference of its own, not through param_groups, "
            "so it cannot be converted. If it wraps another optimizer, convert that one."
        )


def round_state(trace: Trace, target: Slot, source: Slot, grad: Slot) -> None:
    trace.noise.mix_in(grad.value)
    target.store(source.value, trace.stochastic())


def is_plain_fp32(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and not isinstance(weight, QuantizedTensor)


def _is_row_major(tensor: Any) -> bool:
    return tensor.layout != torch.strided or compat.local(tensor).is_contiguous()


def can_be_chunked(param: Tensor, stored: dict[str, Any]) -> bool:
    tensors = [compat.local(each) for each in (param, param.grad, *stored.values()) if isinstance(each, Tensor)]
    return (
        param.dim() > 0
        and tensors[0].numel() > 0
        and all(t.layout == torch.strided and t.is_contiguous() for t in tensors)
    )
