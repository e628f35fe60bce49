"""Where state, masters and residuals live: beside their parameter, or with `offload=True` in host memory.

The step always runs on the parameter's device, so offloading changes no bit of it. `kernels/offloaded.py` streams
pinned state through a CUDA device. Other steps copy a chunk at a time.
"""

from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.kernels.job import Operand, buffers_of
from lowbit.kernels.packed import Packed
from lowbit.optim.options import MINIMAL_OFFLOADED_SIZE
from lowbit.optim.params import Group, ParamRef
from lowbit.optim.state.pinning import pinned_copy
from lowbit.tensor import access

_CPU = torch.device("cpu")


def is_offloaded(group: Group) -> bool:
    return bool(group.get("offload"))  # the groups of a released pickle do not have the key


def state_device(ref: ParamRef) -> torch.device:
    """For tensors that have an element for each of the parameter's."""
    weight = compat.local(ref.param)
    is_large = weight.dim() and ref.param.numel() >= ref.group.get(MINIMAL_OFFLOADED_SIZE, 0)
    return _CPU if is_offloaded(ref.group) and is_large and not weight.is_meta else weight.device


def pinned(ref: ParamRef, value: Any) -> Any:
    """`value`, or a pinned copy if it is offloaded from a CUDA device and not pinned yet."""
    shard = compat.local(value)
    if not (is_offloaded(ref.group) and ref.param.is_cuda and isinstance(shard, Tensor) and shard.is_cpu):
        return value
    is_ready = not shard.dim() or not shard.numel() or shard.is_pinned()
    return value if is_ready else compat.shard_like(value, access.with_buffers(shard, pinned_copy))


def fetched(operand: Any, device: torch.device) -> Any:
    """A tensor or its blocks on `device`. On CUDA the copy is only queued."""
    if isinstance(operand, Packed):
        return operand if operand.device == device else operand.map(lambda buffer: fetched(buffer, device))
    return operand if operand is None else operand.to(device, non_blocking=device.type == "cuda")


def put_back(home: Operand, copy: Operand) -> None:
    """Write a copy that `fetched` made to where it came from."""
    for target, source in zip(buffers_of(home), buffers_of(copy)) if copy is not home else ():
        compat.copy_across(target, source, non_blocking=source.is_cuda and target.is_pinned())


def wait_for_offloaded_state(optimizer: torch.optim.Optimizer) -> None:
    """PyTorch does not know that a device is still writing that host memory, so it would not wait by itself."""
    params = (param for group in optimizer.param_groups if is_offloaded(group) for param in group["params"])
    for device in {param.device for param in params if param.is_cuda}:
        with torch.cuda.device(device):
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize()
