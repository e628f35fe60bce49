"""Arithmetic on a weight that has an FP32 master, from outside the optimizer.

Schedule-free's `eval()` and `train()`, Lookahead and hand-written decay all change weights in place. Computed from the
rounded weight, each such change would throw away what the master holds. So it is computed from the master.
"""

from typing import NamedTuple

from torch import Tensor

from lowbit import compat
from lowbit.formats.layout import Layout
from lowbit.kernels.masters import exact_values, set_exact_values
from lowbit.kernels.packed import Packed
from lowbit.tensor.quantized import QuantizedTensor


class MasterPart(NamedTuple):
    """The blocks that a tensor is a view of, and their flat master."""

    tensor: QuantizedTensor
    blocks: Packed
    master: Tensor

    def read(self) -> Tensor:
        return self.tensor._select(self._around())

    def write(self, values: Tensor) -> None:
        if self.tensor._packed is None:
            around = self._around()
            self.tensor._select(around).copy_(values)
            values = around
        set_exact_values(self.blocks.layout, self.blocks, self.master, values.float())

    def _around(self) -> Tensor:
        return exact_values(self.blocks.layout, self.blocks, self.master)


def master_part(tensor: Tensor) -> MasterPart | None:
    if not isinstance(tensor, QuantizedTensor) or tensor._payload.initial is not None or not tensor.numel():
        return None
    packed, region = tensor._payload.packed, tensor._window.region
    master = tensor._payload.master() if tensor._payload.master else None
    if master is None or not (master.is_cpu or master.device == packed.device) or not compat.is_plain_memory(master):
        return None
    part = master.view(-1)[packed.layout.start_of(region) :][: region.layout.numel]
    if tensor._window.offset + compat.extent_of(tensor.shape, tensor.stride()) > len(part):
        return None
    if len(part) < region.layout.numel:  # FSDP2's padding shares the last block, and has no master
        region = region._replace(layout=Layout(1, len(part)))
    return MasterPart(tensor, packed.region(region), part)
