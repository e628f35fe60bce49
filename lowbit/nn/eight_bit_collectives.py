"""Sums over ranks whose terms travel in 8 bits. They use only `all_to_all_single` and an all-gather, of bytes and FP32.

Each term is rounded once, without bias, and the sum is formed in FP32.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout, Region, ceil_div
from lowbit.formats.noise import noise_key
from lowbit.kernels.dispatch import run
from lowbit.kernels.job import Job, Noise
from lowbit.kernels.library.conversions import convert, decode
from lowbit.kernels.packed import Packed
from lowbit.kernels.trace import Slot, Trace

_SAME_IN_EACH_ROW = 1 << 32  # as a pitch, since an index has 32 bits


class Collectives:
    """The noise follows from the values, their place in a block, the rank and `round`.

    So it does not depend on how DDP forms its buckets, which it does differently in the first step after a resume.
    """

    def __init__(self, encoding: Encoding, seed: int) -> None:
        self.encoding, self._seed = encoding, seed
        self.round = 0  # the caller counts these up within a step

    def reduce_scatter(self, values: Tensor, group: Any, factor: float) -> Tensor:
        """This rank's part of the sum times `factor`, in FP32. `values` is flat, with an equal part for each rank."""
        rows, size = values.view(group.size(), -1), self.encoding.block_size
        padding = -rows.shape[1] % size
        sent = self._rounded(torch.nn.functional.pad(rows, (0, padding)) if padding else rows, dist.get_rank())
        received = sent.map(torch.empty_like)
        for target, source in zip(received.buffers, sent.buffers):
            dist.all_to_all_single(target, source, group=group)
        layout = Layout(received.layout.rows // group.size(), size)
        total = values.new_zeros(layout.numel, dtype=torch.float32)
        for rank in range(group.size()):
            term = received.region(Region(rank * layout.rows, 0, layout))
            run(_add_scaled, Job(layout, {"total": total, "term": term}, [factor]))
        return total[: rows.shape[1]]

    def all_reduce(self, values: Tensor, group: Any, factor: float) -> Tensor:
        """All ranks get the same bits, in the dtype of `values`. Each sums a part, and rounds that once more."""
        unit = group.size() * self.encoding.block_size
        padding = ceil_div(len(values), unit) * unit - len(values)
        padded = torch.nn.functional.pad(values, (0, padding)) if padding else values
        own = self._rounded(self.reduce_scatter(padded, group, factor), "sum")
        whole = Packed.zeros(self.encoding, Layout(group.size() * own.layout.rows, own.layout.columns), values.device)
        for target, source in zip(whole.buffers, own.buffers):
            dist.all_gather(list(target.chunk(group.size())), source, group)
        return decode(whole, values.dtype)[: len(values)]

    def _rounded(self, values: Tensor, sender: int | str) -> Packed:
        size = self.encoding.block_size
        packed = Packed.zeros(self.encoding, Layout(values.numel() // size, size), values.device)
        noise = Noise(noise_key(self._seed, "communication", sender), self.round, pitch=_SAME_IN_EACH_ROW)
        convert(packed, values.reshape(packed.layout), noise)
        return packed


def _add_scaled(trace: Trace, total: Slot, term: Slot) -> None:
    total.store(total.value + term.value * trace.scalars.factor)
