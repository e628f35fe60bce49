"""Where a stand-in's values live between steps: in the weight, the gradient or one tensor of state."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.codec import Encoding
from lowbit.formats.dtypes import dtype_name, dtype_named
from lowbit.formats.layout import Layout
from lowbit.kernels.convert import convert
from lowbit.kernels.dispatch import run
from lowbit.kernels.job import Job, Noise, Operand
from lowbit.kernels.masters import exact_values, set_exact_values
from lowbit.kernels.packed import Packed
from lowbit.optim.converted.chunk import is_plain_fp32, round_state
from lowbit.optim.converted.store import ConvertedStore
from lowbit.optim.params import ParamRef, noise_for
from lowbit.optim.state import masters, storage
from lowbit.optim.state.placement import pinned, put_back, state_device
from lowbit.optim.state.spec import MASTER, ROUNDING_STEP, STATE_DTYPES
from lowbit.tensor import QuantizedTensor, access


class Place:
    """One parameter during one step."""

    def __init__(self, store: ConvertedStore, ref: ParamRef, purpose: str, is_trial: bool) -> None:
        """In a trial, nothing is changed in place, so that the step can still be given up."""
        self._purpose, self._is_trial = purpose, is_trial
        self.store, self.ref, self.stored = store, ref, store.optimizer.state[ref.param]
        self.weight, self._roundings = compat.local(ref.param), Counter[str]()
        self.layout, self.device = Layout.of(self.weight.shape), self.weight.device
        self._encodings: dict[Any, Encoding | None] = {}
        grad = compat.local(ref.param.grad)
        self.grad = access.gradient_operand(grad) if grad is not None and grad.layout == torch.strided else None

    @property
    def master(self) -> Tensor | None:
        return masters.shard_of(self.stored.get(MASTER))

    @property
    def is_stochastic(self) -> bool:
        return self.ref.group["bf16_stochastic_round"] or isinstance(self.weight, QuantizedTensor)

    def encoding_for(self, key: Any, numel: int) -> Encoding | None:
        known = key, numel, self.ref.group["state_formats"].get(key)
        if known not in self._encodings:
            self._encodings[known] = self.store.encoding_for(self.ref, key, numel)
        return self._encodings[known]

    def dtype_of(self, key: Any) -> torch.dtype:
        return dtype_named(self.stored.get(STATE_DTYPES, {}).get(key, "float32"))

    def note_dtype(self, key: Any, dtype: torch.dtype) -> None:
        """A class that keeps 16-bit state gets it back in that dtype, however lowbit holds it."""
        dtype = dtype if dtype.itemsize == 2 else torch.float32
        if dtype != self.dtype_of(key):
            self.stored[STATE_DTYPES] = self.stored.get(STATE_DTYPES, {}) | {key: dtype_name(dtype)}

    def next_noise(self, use: str) -> Noise:
        self._roundings[use] += 1
        return noise_for(
            self.ref, int(self.stored.get(ROUNDING_STEP, 0)), self._purpose, use, str(self._roundings[use])
        )

    def read(self, shard: Tensor) -> Tensor:
        """The tensor itself if that is plain, contiguous FP32 on the parameter's device, and otherwise such a copy."""
        if is_plain_fp32(shard) and shard.device == self.device and compat.is_plain_memory(shard):
            return shard.data.clone() if self._is_trial else shard.data
        values = torch.empty(shard.shape, dtype=torch.float32, device=self.device)
        if isinstance(operand := access.gradient_operand(shard), Packed):
            convert(values, operand)
            return values
        return compat.copy_across(values, shard)


class WeightHome:
    def __init__(self, place: Place) -> None:
        self.place = place

    def read(self) -> Tensor:
        place = self.place
        if is_plain_fp32(place.weight):
            return place.read(place.weight)
        return exact_values(place.layout, access.operand_of(place.weight), place.master).view(place.weight.shape)

    def write(self, values: Tensor) -> None:
        place, values = self.place, values.float().reshape(self.place.weight.shape)
        if is_plain_fp32(place.weight):
            place.weight.data.copy_(values)  # if it is the same memory, PyTorch copies nothing
        else:
            noise = place.next_noise("weight") if place.is_stochastic else None
            set_exact_values(place.layout, access.operand_of(place.weight), place.master, values, noise, place.grad)


class GradientHome:
    def __init__(self, place: Place, multiplier: float | None) -> None:
        self.place, self.multiplier, self.shard = place, multiplier, compat.local(place.ref.param.grad)

    @property
    def shows_changes(self) -> bool:
        """Whether what the class does to the gradient is still there after the step, as it is without lowbit."""
        return is_plain_fp32(self.shard) and self.multiplier is None and compat.is_writable(self.shard)

    def read(self) -> Tensor:
        values = self.place.read(self.shard)
        return values if self.multiplier is None else values * self.multiplier

    def write(self, values: Tensor) -> None:
        if compat.is_writable(self.shard) and self.multiplier is None:
            self.shard.copy_(values)
        else:  # a scaled FP16 gradient may not fit its dtype once it is unscaled
            self.shard, self.multiplier = values, None


class StateHome:
    def __init__(self, place: Place, key: Any, model: Tensor, is_stored: bool) -> None:
        """`model` is the stored tensor, or else has its shape and sharding. This does not keep a stand-in alive."""
        self.place, self.key, self.numel = place, key, model.numel()
        self.shape, self.tensor = compat.local(model).shape, model if is_stored else None
        self._wrap = compat.rewrapper(model)
        # Whether it may be a copy of the weights. A tensor that was quantized in an earlier step is none.
        self.is_unexamined = not isinstance(compat.local(place.stored.get(key)), QuantizedTensor)

    @property
    def is_ready(self) -> bool:
        """Whether a kernel can store it as it is held now."""
        encoding = self.place.encoding_for(self.key, self.numel)
        return storage.is_held_as(compat.local(self.tensor), encoding, self._device)

    @property
    def is_settled(self) -> bool:
        """State that was first rounded earlier in this step may yet turn out to be a copy of the weights."""
        return self.is_ready and not (self.is_unexamined and isinstance(compat.local(self.tensor), QuantizedTensor))

    @property
    def operand(self) -> Operand:
        return access.operand_of(compat.local(self.tensor))

    def read(self) -> Tensor:
        return self.place.read(compat.local(self.tensor))

    def write(self, values: Tensor, weight: Tensor | None = None) -> None:
        place, values = self.place, values.float().reshape(self.shape)
        if weight is not None:
            place.store.exempt_if_copy(place.ref, self.key, values, weight)
        if not self.is_ready:
            encoding = place.encoding_for(self.key, self.numel)
            self.tensor = pinned(place.ref, self._wrap(storage.full(encoding, self.shape, self._device)))
        place.stored[self.key] = self.tensor
        if isinstance(target := self.operand, Packed):
            grad = place.grad if place.grad is not None and place.layout == target.layout else values
            run(
                round_state,
                Job(
                    target.layout,
                    {"source": values, "target": target, "grad": grad},
                    (),
                    place.next_noise(f"state {self.key}"),
                ),
            )
        else:
            put_back(target, values)

    @property
    def _device(self) -> torch.device:
        return state_device(self.place.ref) if self.numel == self.place.ref.param.numel() else self.place.device


Home = WeightHome | GradientHome | StateHome
