"""The first iteration under `step_in_backward`, whose gradients are held until `step()`.

An update cannot be undone, so this finds out what the loop does with its gradients before any is applied.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import MIN_QUANTIZED_SIZE, gradient_encoding
from lowbit.formats.noise import noise_key
from lowbit.kernels.library.conversions import FLOAT_DTYPES
from lowbit.optim.params import ParamRef
from lowbit.optim.step.host_gradient import HostGradient
from lowbit.tensor import access


class _Held(NamedTuple):
    ref: ParamRef
    gradient: Tensor
    version: int
    norm: Tensor  # a write through `.data` leaves the version as it is


class Rehearsal:
    def __init__(self, shows_gradients: bool) -> None:
        """If the loop is not shown the gradients, it finds none, as in later iterations."""
        self.shows_gradients = shows_gradients
        self._held: dict[int, _Held] = {}

    def holds(self, param: Tensor) -> bool:
        return id(param) in self._held

    def hold(self, ref: ParamRef, has_state: bool) -> None:
        """It takes no more of the device's memory than the state will, and a resumed run loses no bit."""
        param: Any = ref.param
        shard = compat.local(param.grad)
        norm, is_placed = _norm_of(shard), compat.placements(param.grad) == compat.placements(param)
        if type(shard) is Tensor and shard.layout == torch.strided and is_placed and not shard.requires_grad:
            if not shard.is_cpu:
                param.grad = compat.shard_like(param, HostGradient(shard.cpu(), shard.device))
            elif not has_state and shard.dtype in FLOAT_DTYPES and param.numel() >= MIN_QUANTIZED_SIZE:
                rounded = access.new_gradient(shard, gradient_encoding("8bit"), noise_key("rehearsal", ref.position))
                param.grad, norm = compat.shard_like(param, rounded), _norm_of(rounded)
        self._held[id(param)] = _Held(ref, param.grad, compat.version_of(param.grad), norm)
        if not self.shows_gradients:
            param.grad = None

    def were_written(self) -> bool:
        """Whether the loop has written to a gradient, even if that changed nothing, as clipping often does not."""
        return self.were_changed() or any(compat.version_of(x.gradient) != x.version for x in self._held.values())

    def were_changed(self) -> bool:
        return self.shows_gradients and any(
            ref.param.grad is not gradient or not _norm_of(compat.local(gradient)).allclose(norm, 1e-6, 0, True)
            for ref, gradient, _, norm in self._held.values()
            if ref.param.grad is not None
        )

    def release(self) -> Iterator[ParamRef]:
        """Gives each parameter its gradient back, in the order in which they came."""
        for key in list(self._held):
            ref, gradient = self._held.pop(key)[:2]
            param: Any = ref.param
            if not self.shows_gradients and param.grad is None:
                param.grad = gradient
            del gradient
            if isinstance(shard := compat.local(param.grad), HostGradient):
                param.grad = compat.shard_like(param, shard.fetched())
            del shard
            if param.grad is not None:
                yield ref


def _norm_of(shard: Tensor) -> Tensor:
    values = shard.detach().coalesce().values() if shard.is_sparse else shard.detach()
    return torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
