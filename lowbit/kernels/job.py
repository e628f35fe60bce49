"""One run of a kernel function over the elements of one tensor, and how compiled kernels are told about it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.layout import Layout, Region
from lowbit.kernels.packed import Packed
from lowbit.kernels.program import KernelFunction, Program, Storage, record

Operand = Tensor | Packed


class Noise(NamedTuple):
    """Selects the rounding noise. Element (row, column) has the index `origin + row * pitch + column`."""

    key: int = 0
    step: int = 0
    origin: int = 0
    pitch: int | None = None  # the row length, unless this is a column shard of a wider tensor

    def within(self, layout: Layout, region: Region) -> Noise:
        pitch = self.pitch or layout.columns
        return self._replace(origin=self.origin + region.row * pitch + region.column, pitch=pitch)


class Header(NamedTuple):
    """A compiled kernel finds its job in an entry of int64s: these, and then the address of each buffer."""

    rows: int
    columns: int
    key: int
    step: int
    origin: int
    pitch: int
    scalars_at: int  # where the job's scalars start among those of its launch


def entry_items(program: Program) -> list[str]:
    """The name of each item of an entry."""
    return [*Header._fields, *map(address_item, program.buffers)]


def address_item(buffer: str) -> str:
    return f"address of {buffer}"


class Job(NamedTuple):
    layout: Layout
    operands: Mapping[str, Operand]  # the first decides the device
    scalars: Sequence[float] | Tensor = ()  # from `Program.ordered`. A tensor is FP32, and on the job's device
    noise: Noise = Noise()
    is_offloaded: bool = False  # pinned operands may be written late, so the caller must wait before it reads them

    @property
    def device(self) -> torch.device:
        return next(iter(self.operands.values())).device

    @property
    def buffers(self) -> list[Tensor]:
        """In the order of `Program.buffers`."""
        return [buffer for operand in self.operands.values() for buffer in buffers_of(operand)]

    @property
    def storages(self) -> dict[str, Storage]:
        return {name: x.encoding if isinstance(x, Packed) else x.dtype for name, x in self.operands.items()}

    def in_stored_order(self) -> Job:
        """If the quantized operands store their matrices transposed, the plain ones are read in that order too."""
        packed = [each for each in self.operands.values() if isinstance(each, Packed)]
        if not packed or not (matrix := packed[0].encoding.transposed):
            return self
        assert all(each.encoding.transposed == matrix for each in packed)
        operands = {
            name: x.relabelled(None) if isinstance(x, Packed) else x.detach().reshape(-1, *matrix).mT
            for name, x in self.operands.items()
        }
        return self._replace(layout=packed[0].layout, operands=operands)

    def program(self, function: KernelFunction) -> Program:
        return record(function, **self.storages)

    def check(self, program: Program) -> None:
        """Kernels trust their addresses, and PyTorch's own copies trust a storage's size. So check both first."""
        for name, operand in self.operands.items():
            if not (
                operand.layout == self.layout if isinstance(operand, Packed) else operand.numel() == self.layout.numel
            ):
                raise ValueError(f"{name!r} does not have the {self.layout.numel} elements of its tensor. Replace it.")
            for buffer in buffers_of(operand):
                if not compat.has_memory(buffer):
                    raise RuntimeError(
                        f"The memory of {name!r} has been freed or shrunk, as FSDP does to a gathered weight when it "
                        "reshards. Use the tensor only while it holds its values."
                    )
                if name in program.written_operands and not compat.is_writable(buffer):
                    raise RuntimeError(f"The elements of {name!r} share memory, so it cannot be written. Clone it.")

    def addresses(self, is_usable: Callable[[Tensor], bool] = compat.is_plain_memory) -> list[int] | None:
        """Where each buffer lies, if a kernel can use all of them there."""
        buffers = self.buffers
        device = buffers[0].device
        if all(each.device == device and is_usable(each) for each in buffers):
            return [buffer.data_ptr() for buffer in buffers]
        return None

    def checked_addresses(self) -> list[int] | None:
        """`check` and `addresses` in less time, for the usual job. It gives None for any other."""
        addresses, layout, device = list[int](), self.layout, self.device
        for operand in self.operands.values():
            if isinstance(operand, Packed):
                own = operand.layout == layout and operand.addresses()
            else:
                own = operand.numel() == layout.rows * layout.columns and compat.plain_addresses((operand,))
            if not own or operand.device != device:
                return None
            addresses += own
        return addresses

    def entry(self, addresses: Sequence[int], scalars_at: int = 0) -> list[int]:
        """A `Header`, and the addresses."""
        (rows, columns), (key, step, origin, pitch) = self.layout, self.noise
        return [rows, columns, key, step, origin, pitch or columns, scalars_at, *addresses]


def buffers_of(operand: Operand) -> Sequence[Tensor]:
    return operand.buffers if isinstance(operand, Packed) else (operand,)
