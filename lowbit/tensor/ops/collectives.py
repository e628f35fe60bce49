"""Communication, as DistributedDataParallel and ZeroRedundancyOptimizer use it to make replicas equal."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from lowbit import compat
from lowbit.notices import warn_once
from lowbit.tensor.ops import views
from lowbit.tensor.quantized import QuantizedTensor, plain
from lowbit.tensor.weight import QuantizedWeight
from lowbit.tensor.writes import parts_of_replica


def communicate(op: compat.Op, first: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A peer may hold a plain tensor, so the exact values travel in the tensor's dtype.

    A c10d operator writes its first argument in the background, and its schema does not say so.
    """
    buffers = compat.map_tensors(plain, first)
    result = op(buffers, *compat.map_tensors(plain, args), **kwargs)
    for tensor, buffer in zip(compat.tensors_in(first), compat.tensors_in(buffers)):
        if buffer is not tensor and op.overloadpacket.__name__ != "send":
            (result[-1] if isinstance(result, tuple) else result).wait()
            if (
                buffer.itemsize == 2
                and not buffer.equal(plain(tensor))
                and op.__name__.startswith(("broadcast", "recv"))
            ):
                warn_once(
                    "lowbit rounded a quantized tensor again after it arrived in 16 bits, so it differs slightly "
                    "from the sender's. To make replicas equal, call model.float() before you send its weights."
                )
            tensor.copy_(buffer)
    return result


def split(op: compat.Op, tensor: QuantizedTensor, *args: Any) -> Any:
    """`distribute_tensor` scatters the pieces in a nested list, which PyTorch reads without asking a subclass."""
    return op(plain(tensor), *args) if compat.is_within(compat.Need.PLAIN_PIECES) else views.view(op, tensor, *args)


def _refuse_flattening() -> NoReturn:
    raise TypeError(
        "FullyShardedDataParallel (FSDP1) would flatten lowbit's quantized weights into plain ones. Shard with "
        "torch.distributed.fsdp.fully_shard (FSDP2), or call lowbit.dequantize_(model) first."
    )


compat.on_fsdp1_inspection(QuantizedTensor, _refuse_flattening)
compat.broadcast_in_ddp_as(QuantizedWeight, parts_of_replica)
compat.replicate_by_moving(QuantizedTensor)

HANDLERS: dict[compat.Op, Callable[..., Any]] = {torch.ops.aten.split.Tensor: split}
