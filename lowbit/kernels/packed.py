"""The bytes of a quantized tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout, Region, ceil_div


class Packed:
    """A tensor for each buffer that the codec declares.

    Codes are uint8 (rows, bytes per row). Narrower codes fill a byte from its lowest bits up, and each row
    starts a new byte. Scales are (rows, blocks per row, scales per block).
    """

    __slots__ = ("_addresses", "buffers", "codes", "device", "encoding", "form", "layout", "scales")

    def __init__(self, encoding: Encoding, layout: Layout, *buffers: Tensor) -> None:
        self.device = buffers[0].device
        self._addresses: list[int] | None = None
        # Kernels work on raw addresses, so nothing else may ever reach them.
        for (name, dtype, shape), found in zip(outline(encoding, layout), buffers, strict=True):
            if found.dtype != dtype or found.shape != shape:
                raise ValueError(f"its {name} are {found.dtype} {tuple(found.shape)}, and should be {dtype} {shape}")
            if found.device != self.device and not (name == "residual" and found.is_cpu):  # it may be offloaded
                raise ValueError(f"its codes are on {self.device} and its {name} on {found.device}")
        self.encoding, self.layout, self.buffers = encoding, layout, buffers
        self.codes, self.scales = buffers[:2]
        self.form = _interned((encoding, layout))  # a step compares this for every tensor, so equal ones are identical

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A copy looks at its own buffers, which DCP's stager has moved to another device."""
        return Packed, (self.encoding, self.layout, *self.buffers)

    @staticmethod
    def zeros(encoding: Encoding, layout: Layout, device: torch.device | str) -> Packed:
        buffers = (torch.zeros(shape, dtype=dtype, device=device) for _, dtype, shape in outline(encoding, layout))
        return Packed(encoding, layout, *buffers)

    def addresses(self) -> list[int] | None:
        """Where the buffers lie, if a kernel can use them there. Only those that have moved are checked again."""
        if self._addresses is None or self._addresses != list(map(Tensor.data_ptr, self.buffers)):
            self._addresses = compat.plain_addresses(self.buffers) if self.buffers[-1].device == self.device else None
        return self._addresses

    @property
    def nbytes(self) -> int:
        return sum(buffer.numel() * buffer.itemsize for buffer in self.buffers)

    @property
    def named_buffers(self) -> dict[str, Tensor]:
        return dict(zip(self.encoding.codec.buffer_names, self.buffers))

    def has_valid_scales(self) -> bool:
        if self.scales.is_meta:
            return True
        if self.encoding.codec.lowest_scale == -math.inf:
            return all(each.isfinite().all() for each in self.buffers if each.is_floating_point())
        if self.scales.dtype == torch.uint8:  # 255 is NaN
            others = self.named_buffers.get("tensor_scales", self.scales)
            return bool((self.scales != 255).all() & (others.isfinite() & (others >= 0)).all())
        scales = self.scales.cpu()
        return bool(
            (scales.isfinite() & (scales >= self.encoding.codec.lowest_scale) & (scales <= scales[..., -1:])).all()
        )

    def map(self, function: Callable[[Tensor], Tensor]) -> Packed:
        return Packed(self.encoding, self.layout, *map(function, self.buffers))

    def relabelled(self, transposed: tuple[int, int] | None) -> Packed:
        """The same buffers. With None, they stand for the matrices in the order in which they are stored."""
        if transposed == self.encoding.transposed:
            return self
        return Packed(self.encoding._replace(transposed=transposed), self.layout, *self.buffers)

    def copy_(self, source: Packed, non_blocking: bool = False) -> None:
        for own, other in zip(self.buffers, source.buffers):
            compat.copy_across(own, other, non_blocking)

    def region(self, region: Region) -> Packed:
        """A view of some blocks."""
        if region.layout == self.layout:
            return self
        before, sizes = (outline(self.encoding, each) for each in (Layout(region.row, region.column), region.layout))
        parts = (
            buffer[start[0] : start[0] + size[0], start[1] : start[1] + size[1]]
            for buffer, (*_, start), (*_, size) in zip(self.buffers, before, sizes)
        )
        return Packed(self.encoding, region.layout, *parts)


@functools.lru_cache(maxsize=4096)
def _interned(form: tuple[Encoding, Layout]) -> tuple[Encoding, Layout]:
    return form


@functools.lru_cache(maxsize=4096)
def outline(encoding: Encoding, layout: Layout) -> list[tuple[str, torch.dtype, tuple[int, ...]]]:
    """The name, dtype and shape of each buffer."""
    rows, columns = layout
    return [
        (name, dtype, (rows, ceil_div(columns, span or encoding.block_size), per_block))
        if per_block
        else (name, dtype, (rows, ceil_div(columns * bits, 8 * dtype.itemsize)))
        for name, dtype, bits, per_block, span in encoding.codec.buffers
    ]
