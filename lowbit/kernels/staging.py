"""Small contiguous copies of operands that a kernel cannot use where they lie."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.layout import Layout, Region
from lowbit.kernels.job import Operand, buffers_of
from lowbit.kernels.packed import Packed


def view_of(operand: Operand, layout: Layout, region: Region, device: torch.device) -> Operand | None:
    """One region of an operand, if a kernel on `device` can use it where it lies."""
    if not all(each.device == device and compat.is_plain_memory(each) for each in buffers_of(operand)):
        return None
    return part_of(operand, layout, region)


def part_of(operand: Operand, layout: Layout, region: Region) -> Operand:
    """A view of one region of a contiguous operand."""
    if isinstance(operand, Packed):
        return operand.region(region)
    return operand.detach().view(-1).narrow(0, layout.start_of(region), region.layout.numel)


def stage(operand: Operand, layout: Layout, region: Region, device: torch.device) -> Operand:
    """A contiguous copy of one region, whatever the operand's strides and device."""
    if isinstance(operand, Packed):
        return operand.region(region).map(lambda part: part.to(device, copy=True).contiguous())
    staged = torch.empty(region.layout.numel, dtype=operand.dtype, device=device)
    for piece, flat in _pieces(operand, layout.start_of(region), staged):
        compat.copy_across(flat, piece)
    return staged


def unstage(operand: Operand, layout: Layout, region: Region, staged: Operand) -> None:
    """Write back what `stage` returned."""
    if isinstance(operand, Packed):
        assert isinstance(staged, Packed)
        operand.region(region).copy_(staged)
    else:
        assert isinstance(staged, Tensor)
        for piece, flat in _pieces(operand, layout.start_of(region), staged):
            compat.copy_across(piece, flat)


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
