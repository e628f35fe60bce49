"""The bytes of a quantized tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lowbit.compat import is_plain_memory
from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout, Region, ceil_div


@dataclass(frozen=True, eq=False)
class Packed:
    """Codes as uint8 (rows, bytes per row), and scales as FP32 (rows, blocks per row, scales per block).

    Of two 4-bit codes the first is the low half of the byte, and each row starts a new byte.
    """

    encoding: Encoding
    layout: Layout
    codes: Tensor
    scales: Tensor

    def __post_init__(self) -> None:
        # Kernels work on raw addresses, so nothing else may ever reach them.
        expected = zip(("codes", "scales"), (torch.uint8, torch.float32), _shapes(self.encoding, self.layout))
        for name, dtype, shape in expected:
            found = getattr(self, name)
            if found.dtype != dtype or found.shape != shape:
                raise ValueError(f"its {name} are {found.dtype} {tuple(found.shape)}, and should be {dtype} {shape}")
        if self.codes.device != self.scales.device:
            raise ValueError(f"its codes are on {self.codes.device} and its scales on {self.scales.device}")

    @staticmethod
    def zeros(encoding: Encoding, layout: Layout, device: torch.device | str) -> Packed:
        codes, scales = _shapes(encoding, layout)
        return Packed(
            encoding,
            layout,
            torch.zeros(codes, dtype=torch.uint8, device=device),
            torch.zeros(scales, dtype=torch.float32, device=device),
        )

    @functools.cached_property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.numel() + 4 * self.scales.numel()

    def has_valid_scales(self) -> bool:
        if self.scales.is_meta:
            return True
        scales = self.scales.cpu()
        return bool(
            (scales.isfinite() & (scales >= self.encoding.codec.lowest_scale) & (scales <= scales[..., -1:])).all()
        )

    @functools.cached_property
    def is_plain_memory(self) -> bool:
        return is_plain_memory(self.codes) and is_plain_memory(self.scales)

    def map(self, function: Callable[[Tensor], Tensor]) -> Packed:
        return Packed(self.encoding, self.layout, function(self.codes), function(self.scales))

    def copy_(self, source: Packed) -> None:
        self.codes.copy_(source.codes)
        self.scales.copy_(source.scales)

    def region(self, region: Region) -> Packed:
        """A view of some blocks."""
        if region.layout == self.layout:
            return self
        (rows, row_bytes), (_, blocks, _) = _shapes(self.encoding, region.layout)
        byte = region.column * self.encoding.codec.bits // 8
        block = region.column // self.encoding.block_size
        codes = self.codes[region.row : region.row + rows, byte : byte + row_bytes]
        scales = self.scales[region.row : region.row + rows, block : block + blocks]
        return Packed(self.encoding, region.layout, codes, scales)


def _shapes(encoding: Encoding, layout: Layout) -> tuple[tuple[int, int], tuple[int, int, int]]:
    codec, block_size = encoding
    rows, columns = layout
    return (rows, ceil_div(columns * codec.bits, 8)), (rows, ceil_div(columns, block_size), codec.scale_count)
