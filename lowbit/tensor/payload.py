"""What a quantized tensor shares with its views, as ordinary tensors share a storage."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from lowbit.formats.layout import Region
from lowbit.kernels.job import Noise
from lowbit.kernels.packed import Packed


@dataclass(eq=False)
class Payload:
    """The bytes, and the position in their stream of rounding noise."""

    packed: Packed
    noise_key: int = 0
    roundings: int = 0

    def next_noise(self, region: Region) -> Noise:
        self.roundings += 1
        return Noise(self.noise_key, self.roundings % (1 << 31)).within(self.packed.layout, region)

    def copy_of(self, region: Region, copy: Callable[[Tensor], Tensor]) -> Payload:
        return replace(self, packed=self.packed.region(region).map(copy))

    def continue_noise_of(self, other: Payload) -> None:
        self.noise_key, self.roundings = other.noise_key, other.roundings
