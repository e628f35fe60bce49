"""Communication, as DistributedDataParallel and ZeroRedundancyOptimizer use it to make replicas equal."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.tensor.ops.fallback import on_decoded_values
from lowbit.tensor.quantized import QuantizedTensor, plain


def communicate(op: compat.Op, written: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A c10d operator writes its first argument later, and its schema does not say so."""
    # When a state dict is broadcast, the other ranks receive into plain tensors of the apparent dtype.
    is_exact = op.__name__.startswith("broadcast_") and not compat.called_by("torch.distributed._state_dict_utils")
    decode = _exact if is_exact else plain
    buffers = compat.map_tensors(decode, written)
    result = op(buffers, *compat.map_tensors(plain, args), **kwargs)
    for tensor, buffer in zip(compat.tensors_in(written), compat.tensors_in(buffers)):
        if isinstance(tensor, QuantizedTensor):
            (result[-1] if isinstance(result, tuple) else result).wait()
            if not torch.equal(buffer, decode(tensor)):
                tensor._write(buffer, stochastic=False)
    return result


def concatenate(op: compat.Op, tensors: list[Tensor], *args: Any) -> Tensor:
    """DDP joins weights to broadcast them, and copies the result back. That must lose nothing."""
    if compat.called_by("torch.distributed.utils"):
        return op([_exact(tensor).float() for tensor in tensors], *args)
    return on_decoded_values(op, tensors, *args)


def _exact(tensor: Tensor) -> Tensor:
    return tensor._most_exact().float() if isinstance(tensor, QuantizedTensor) else tensor


HANDLERS: dict[compat.Op, Callable[..., Any]] = {torch.ops.aten.cat.default: concatenate}
