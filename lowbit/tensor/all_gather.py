"""Lets FSDP2 all-gather a weight's codes and scales, in place of its values.

The pre-hook takes one argument, because FSDP2 rejects anything that is not shaped like the shard if it
takes five. It sends one buffer, because a mesh of one passes on only the first.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.layout import Layout
from lowbit.kernels.packed import Packed
from lowbit.tensor import writes
from lowbit.tensor.payload import Payload
from lowbit.tensor.quantized import QuantizedTensor


def pack_shard(shard: QuantizedTensor, mesh: Any) -> tuple[tuple[Tensor], Any]:
    """A shard is a view of the start of a payload that FSDP2 has padded to the same size on every rank."""
    compat.require_version((2, 6), "Sharding quantized weights")
    writes.watch_optimizers()
    packed = shard._payload.packed
    if shard.storage_offset() or not shard.is_contiguous():
        raise NotImplementedError("Quantized weights are sharded along dimension 0. Leave out shard_placement_fn.")
    message = torch.cat([buffer.flatten().view(torch.uint8) for buffer in packed.buffers])
    return (message,), (packed.encoding, packed.layout, shard.shape[1:], message.numel())


def unpack_gathered(
    shard: QuantizedTensor, outputs: Sequence[Tensor], metadata: Any, dtype: torch.dtype, *, out: Any = None
) -> tuple[QuantizedTensor, tuple[Tensor, ...]] | None:
    encoding, (rows, columns), row_shape, message_size = metadata
    messages = outputs[0].view(-1, message_size)
    # Where blocks span rows, each rank's whole shard is one row of this layout. So nothing is rounded again.
    layout = Layout(len(messages) * rows, columns)
    packed = Packed.zeros(encoding, layout, messages.device) if out is None else out._payload.packed
    # A compiled graph saves the buffers for backward, and would refuse them if refilling them counted as a write.
    targets = [buffer.data.view(torch.uint8).view(len(messages), -1) for buffer in packed.buffers]
    for target, part in zip(targets, messages.split([each.shape[1] for each in targets], dim=1)):
        target.copy_(part)
    messages.untyped_storage().resize_(0)  # FSDP2 would keep this second copy until it reshards
    if grid := shard._payload.grid:
        Payload(packed.map(lambda buffer: buffer.data), grid=grid).share_scales()
    if out is not None:
        return None
    weight = type(shard)(Payload(packed, grid=grid), (layout.numel // math.prod(row_shape), *row_shape), dtype)
    return weight, packed.buffers


def gather_whole(weight: Any) -> Tensor | None:
    """The weight that FSDP2's layers see, from a DTensor. None if it is sharded in another way."""
    shard, placements = compat.local(weight), list(compat.placements(weight) or ())
    cuts = [dim for dim, each in enumerate(placements) if not each.is_replicate()]
    if not cuts:
        return shard.detach()
    if len(cuts) > 1 or not placements[cuts[0]].is_shard(0):
        return None
    group = weight.device_mesh.get_group(cuts[0])
    padded = shard._zeros(
        shard._encoding, (-(-len(weight) // group.size()), *shard.shape[1:]), shard.dtype, shard.device
    )
    if padded._payload.packed.layout == shard._payload.packed.layout:
        padded._payload.packed.copy_(shard._payload.packed)
    else:
        padded[: len(shard)].copy_(shard.detach())
    (message,), metadata = pack_shard(padded, None)
    message = message.to(weight.device_mesh.device_type)
    messages = message.new_empty(group.size() * len(message))
    torch.distributed.all_gather(list(messages.view(group.size(), -1)), message, group)
    whole: Any = unpack_gathered(shard, [messages], metadata, shard.dtype)
    return whole[0][: len(weight)]
