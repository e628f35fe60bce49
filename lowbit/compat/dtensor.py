"""DTensor, the class of FSDP2's sharded parameters. Each function also takes a plain tensor where it can."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


def is_dtensor(tensor: Any) -> bool:
    """Without importing DTensor, which is slow and has moved between releases."""
    return type(tensor).__name__ == "DTensor"


def local(tensor: Any) -> Any:
    """This rank's shard itself. `to_local` would return a new view, and costs as much as a small update."""
    return tensor._local_tensor if type(tensor).__name__ == "DTensor" else tensor


def gathered(tensor: Any) -> Tensor:
    """The whole tensor. A shard that FSDP2 has offloaded travels through the mesh's device, as NCCL needs."""
    if not is_dtensor(tensor):
        return tensor
    if tensor.device.type == (mesh_device := tensor.device_mesh.device_type):
        return tensor.full_tensor()
    return tensor.to(mesh_device).full_tensor().to(tensor.device)


def shards_of(dtensors: Iterable[Any]) -> list[Any]:
    """`local` for many tensors, which must all be DTensors."""
    return list(map(operator.attrgetter("_local_tensor"), dtensors))


def placements(tensor: Any) -> Any:
    return getattr(tensor, "placements", None)


def placed_like(model: Any, tensor: Any) -> Tensor:
    """A DTensor with `model`'s placements. A partial sum gets reduced, and a plain tensor counts as replicated."""
    tensor = tensor if is_dtensor(tensor) else replicated_like(model, tensor)
    return tensor.redistribute(model.device_mesh, model.placements)


def dtensor_like(model: Any, shard: Tensor, shape: torch.Size) -> Tensor:
    """`DTensor.from_local` would pass the shard through autograd, and move it to the mesh's device."""
    spec = model._spec
    strides = torch.empty(shape, device="meta").stride()
    meta = type(spec.tensor_meta)(shape, strides, shard.dtype)
    return type(model)(shard, dataclasses.replace(spec, tensor_meta=meta), requires_grad=False)


def replicated_like(model: Any, tensor: Tensor) -> Tensor:
    return type(model).from_local(tensor, model.device_mesh, run_check=False) if is_dtensor(model) else tensor


def shard_box(tensor: Any) -> tuple[torch.Size, torch.Size]:
    """Where this rank's part of a tensor starts in each dimension, and its shape."""
    if not is_dtensor(tensor):
        return torch.Size([0] * tensor.dim()), tensor.shape
    return torch.Size(_shard_offsets(tensor.shape, tensor.device_mesh, tensor.placements)), local(tensor).shape


@functools.lru_cache(maxsize=4096)
def _shard_offsets(shape: torch.Size, mesh: Any, placements: Any) -> tuple[int, ...]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return tuple(compute_local_shape_and_global_offset(shape, mesh, placements)[1])


def wait_for_offloaded(grad: Any) -> None:
    """Under `CPUOffloadPolicy`, PyTorch 2.6 to 2.11 runs a gradient's hooks while its copy to the host is under way."""
    if is_dtensor(grad) and local(grad).is_cpu:
        stream = torch.get_device_module(grad.device_mesh.device_type).current_stream()
        if hasattr(stream, "synchronize"):  # a CPU's has nothing to wait for
            stream.synchronize()


def rewrapper(model: Tensor) -> Callable[[Tensor], Tensor]:
    """Makes a shard part of a tensor with `model`'s shape and sharding, without keeping `model` alive."""
    if not is_dtensor(model):
        return lambda shard: shard
    blank = dtensor_like(model, torch.empty(0, device="meta"), model.shape)
    return lambda shard: dtensor_like(blank, shard, blank.shape)


def shard_like(model: Tensor, shard: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """`shard` as this rank's part of a tensor that is distributed as `model` is, if it is."""
    return dtensor_like(model, shard, torch.Size(shape or model.shape)) if is_dtensor(model) else shard


def reduce_scatter(output: Tensor, values: Tensor, op: Any, group: Any) -> None:
    """PyTorch 2.13 has renamed it."""
    name = "reduce_scatter_single" if hasattr(torch.distributed, "reduce_scatter_single") else "reduce_scatter_tensor"
    getattr(torch.distributed, name)(output, values, op, group)


def sharded_parameters(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    """`model.parameters()` as an optimizer has them, even while FSDP2 has gathered some for a pass."""
    states = [module._get_fsdp_state() for module in model.modules() if hasattr(type(module), "_get_fsdp_state")]  # type: ignore[operator]
    groups = [
        group for x in states for group in getattr(x, "_fsdp_param_groups", None) or [x._fsdp_param_group] if group
    ]
    shards = {id(getattr(x, "_unsharded_param", None)): x.sharded_param for group in groups for x in group.fsdp_params}
    return [shards.get(id(param), param) for param in model.parameters()]
