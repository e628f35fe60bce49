"""One run of a kernel function over the elements of one tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lowbit.compat import is_plain_memory
from lowbit.formats.layout import Layout, Region
from lowbit.kernels.packed import Packed

Operand = Tensor | Packed

# Compiled kernels find each job in a table of int64: these items, and then the address of each buffer.
TABLE_HEADER = ("rows", "columns", "key", "step", "origin", "pitch", "scalars")


class Noise(NamedTuple):
    """Selects the rounding noise. Element (row, column) has the index `origin + row * pitch + column`."""

    key: int = 0
    step: int = 0
    origin: int = 0
    pitch: int | None = None  # the row length, unless this is a column shard of a wider tensor

    def within(self, layout: Layout, region: Region) -> Noise:
        pitch = self.pitch or layout.columns
        return self._replace(origin=self.origin + region.row * pitch + region.column, pitch=pitch)


class Job(NamedTuple):
    layout: Layout
    operands: Sequence[Operand]
    scalars: tuple[float, ...] | Tensor = ()  # a tensor is FP32, and on the job's device
    noise: Noise = Noise()

    @property
    def buffers(self) -> list[Tensor]:
        buffers: list[Tensor] = []
        for operand in self.operands:
            buffers += (operand.codes, operand.scales) if isinstance(operand, Packed) else (operand,)
        return buffers

    def addresses(
        self, device: torch.device, is_usable: Callable[[Tensor], bool] = is_plain_memory
    ) -> list[int] | None:
        """Where each buffer lies, if a kernel on `device` can use all of them there."""
        layout, numel = self.layout, self.layout.numel
        found: list[int] = []
        for operand in self.operands:
            if isinstance(operand, Packed):
                fits, is_plain = operand.layout == layout, operand.is_plain_memory
                found += [operand.codes.data_ptr(), operand.scales.data_ptr()] if is_plain else [0]
            else:
                fits = operand.numel() == numel
                found.append(operand.data_ptr() if is_usable(operand) else 0)
            if not fits:
                raise ValueError(f"An operand does not have the {numel} elements of its job.")
            if operand.device != device:
                return None
        return found if all(found) else None

    def table_entry(self, scalars_address: int, addresses: list[int]) -> list[int]:
        key, step, origin, pitch = self.noise
        rows, columns = self.layout
        return [rows, columns, key, step, origin, pitch or columns, scalars_address, *addresses]


Located = tuple[Job, list[int]]  # a job and the addresses of its buffers


def view_of(operand: Operand, layout: Layout, region: Region, device: torch.device) -> Operand | None:
    """One region of an operand that a kernel can use where it lies."""
    if operand.device != device:
        return None
    if isinstance(operand, Packed):
        return operand.region(region) if operand.is_plain_memory else None
    if not is_plain_memory(operand):
        return None
    return operand.detach().view(-1).narrow(0, layout.start_of(region), region.layout.numel)


def stage(operand: Operand, layout: Layout, region: Region, device: torch.device) -> Operand:
    """A contiguous copy of one region, whatever the operand's strides and device."""
    if isinstance(operand, Packed):
        return operand.region(region).map(lambda part: part.to(device, copy=True).contiguous())
    staged = torch.empty(region.layout.numel, dtype=operand.dtype, device=device)
    for piece, flat in _pieces(operand, layout.start_of(region), staged):
        flat.copy_(piece)
    return staged


def unstage(operand: Operand, layout: Layout, region: Region, staged: Operand) -> None:
    """Write back what `stage` returned."""
    if isinstance(operand, Packed):
        assert isinstance(staged, Packed)
        operand.region(region).copy_(staged)
    else:
        assert isinstance(staged, Tensor)
        for piece, flat in _pieces(operand, layout.start_of(region), staged):
            piece.copy_(flat)


def _pieces(tensor: Tensor, start: int, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair views of `tensor` with views of `flat`, which stands for its row-major elements from `start` on."""
    if flat.numel() == tensor.numel():
        yield tensor, flat.view(tensor.shape)
        return
    inner = tensor.numel() // tensor.shape[0]
    while flat.numel():
        index, skipped = divmod(start, inner)
        if skipped or flat.numel() < inner:
            count = min(inner - skipped, flat.numel())
            yield from _pieces(tensor[index], skipped, flat[:count])
        else:
            piece = tensor[index : index + flat.numel() // inner]
            count = piece.numel()
            yield piece, flat[:count].view(piece.shape)
        start, flat = start + count, flat[count:]
