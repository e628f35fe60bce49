"""What a quantized tensor shares with its views, as ordinary tensors share a storage."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lowbit.formats.layout import Region
from lowbit.kernels.job import Noise
from lowbit.kernels.packed import Packed


@dataclass(eq=False)
class Payload:
    """The bytes, the position in their stream of rounding noise, and with `preserve_init` the unrounded values."""

    packed: Packed
    noise_key: int = 0
    roundings: int = 0
    initial: Tensor | None = None  # flat, and never on an accelerator
    has_had_gradient: bool = False  # tracked only while there are initial values
    plain_strides: tuple[int, ...] | None = None  # those of the weight before it was quantized, unless row-major
    master: weakref.ref[Tensor] | None = None  # an optimizer's FP32 master, which outside arithmetic must update too
    is_trainable: bool = False  # it has been seen through a tensor that requires a gradient
    is_shadow: bool = False  # a copy of trainable weights that has had no gradient itself, as an EMA is

    def keep_initial_values(self, dtype: torch.dtype) -> None:
        device = "meta" if self.packed.device.type == "meta" else "cpu"
        self.initial = torch.zeros(self.packed.layout.numel, dtype=dtype, device=device)

    def initial_in(self, region: Region) -> Tensor:
        assert self.initial is not None
        return self.initial.narrow(0, self.packed.layout.start_of(region), region.layout.numel)

    def next_noise(self, region: Region) -> Noise:
        self.roundings += 1
        return Noise(self.noise_key, self.roundings % (1 << 31)).within(self.packed.layout, region)

    def copy_of(self, region: Region, copy: Callable[[Tensor], Tensor]) -> Payload:
        twin = replace(self, packed=self.packed.region(region).map(copy), master=None)
        if self.initial is not None:
            twin.keep_initial_values(self.initial.dtype)
            twin.initial_in(Region(0, 0, region.layout)).copy_(self.initial_in(region))
        return twin

    def note_copy_of(self, other: Payload) -> None:
        self.is_shadow = other.is_trainable or other.is_shadow

    def continue_noise_of(self, other: Payload) -> None:
        self.noise_key, self.roundings = other.noise_key, other.roundings
