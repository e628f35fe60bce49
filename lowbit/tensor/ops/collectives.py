"""Communication, as DistributedDataParallel and ZeroRedundancyOptimizer use it to make replicas equal."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from lowbit import compat
from lowbit.notices import warn_once
from lowbit.tensor.ops import views
from lowbit.tensor.ops.fallback import on_decoded_values
from lowbit.tensor.quantized import QuantizedTensor, plain
from lowbit.tensor.weight import QuantizedWeight


def communicate(op: compat.Op, first: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A peer may hold a plain tensor, so values travel in the apparent dtype.

    A c10d operator writes its first argument in the background, and its schema does not say so.
    """
    decode = _exact if _is_exact_transfer() else _exact_as_it_appears
    buffers = compat.map_tensors(decode, first)
    result = op(buffers, *compat.map_tensors(plain, args), **kwargs)
    name = op.overloadpacket.__name__
    for tensor, buffer in zip(compat.tensors_in(first), compat.tensors_in(buffers)):
        if isinstance(tensor, QuantizedTensor) and name != "send":
            (result[-1] if isinstance(result, tuple) else result).wait()
            if not torch.equal(buffer, decode(tensor)):
                tensor._assign(buffer)
                if name in ("broadcast_", "recv_") and buffer.itemsize == 2:
                    warn_once(
                        "lowbit rounded a quantized tensor again after it arrived in 16 bits, so it differs slightly "
                        "from the sender's. To make replicas equal, call model.float() before you send its weights."
                    )
    return result


def concatenate(op: compat.Op, tensors: list[Tensor], *args: Any) -> Tensor:
    """DDP joins weights to broadcast them, and copies the result back. That must lose nothing."""
    if _is_exact_transfer():
        return op([_exact(tensor).float() for tensor in tensors], *args)
    if all(tensor.dim() == 1 for tensor in tensors):  # a copy, as `parameters_to_vector` makes. Layers join matrices
        return op(list(map(_exact_as_it_appears, tensors)), *args)
    return on_decoded_values(op, tensors, *args)


def gather(op: compat.Op, tensor: QuantizedTensor, *args: Any) -> Tensor:
    """DTensor pads and gathers with these. A full state dict gets FP32 values, which give the same codes back."""
    if not (isinstance(tensor, QuantizedWeight) and tensor.dtype == torch.float32 and _is_exact_transfer()):
        return op(plain(tensor), *args)
    is_served = compat.is_within(compat.Need.SERVED_TRANSFER) and not compat.is_within(compat.Need.EXACT_STATE_DICT)
    # A master travels with the optimizer's state. It comes here too if new shards would cut its weight's blocks.
    is_exact = tensor._has_spanning_blocks or not tensor._payload.is_full_width
    return op(_exact(tensor) if is_exact and not is_served else tensor.dequantize(torch.float32), *args)


def split(op: compat.Op, tensor: QuantizedTensor, *args: Any) -> Any:
    """`distribute_tensor` scatters the pieces in a nested list, which PyTorch reads without asking a subclass."""
    is_scattered = compat.is_within(compat.Need.PLAIN_PIECES)
    return op(_exact_as_it_appears(tensor), *args) if is_scattered else views.view(op, tensor, *args)


def _exact(tensor: Tensor) -> Tensor:
    return tensor._most_exact().float() if isinstance(tensor, QuantizedTensor) else tensor


def _exact_as_it_appears(tensor: Tensor) -> Tensor:
    return tensor._most_exact().to(tensor.dtype) if isinstance(tensor, QuantizedTensor) else tensor


def _is_exact_transfer() -> bool:
    return compat.is_within(compat.Need.EXACT_TRANSFER)


def _refuse_flattening() -> NoReturn:
    raise TypeError(
        "FullyShardedDataParallel (FSDP1) would flatten lowbit's quantized weights into plain ones. Shard with "
        "torch.distributed.fsdp.fully_shard (FSDP2), or call lowbit.dequantize_(model) first."
    )


compat.on_fsdp1_inspection(QuantizedTensor, _refuse_flattening)

HANDLERS: dict[compat.Op, Callable[..., Any]] = {
    torch.ops.aten.cat.default: concatenate,
    torch.ops.aten.split.Tensor: split,
    torch.ops.aten.constant_pad_nd.default: gather,
}
if torch.distributed.is_available():
    HANDLERS[compat.functional_all_gather()] = gather
