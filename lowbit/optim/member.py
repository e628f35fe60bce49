"""A parameter as an optimizer sees it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.layout import Layout, Region
from lowbit.formats.noise import noise_key
from lowbit.kernels.convert import FLOAT_DTYPES
from lowbit.kernels.job import Noise, Operand
from lowbit.optim.rule import Group
from lowbit.tensor import QuantizedTensor


class Member(NamedTuple):
    """A parameter and its place in the optimizer, which names it in errors and keys its rounding noise."""

    param: Tensor
    group: Group
    position: int

    def __str__(self) -> str:
        names = zip(self.group.get("param_names", ()), self.group["params"])
        name = next((repr(name) for name, param in names if param is self.param), self.position)
        return f"parameter {name} of shape {tuple(self.param.shape)}"


def members(optimizer: torch.optim.Optimizer) -> Iterator[Member]:
    position = 0
    for group in optimizer.param_groups:
        for param in group["params"]:
            yield Member(param, group, position)
            position += 1


@contextmanager
def showing(optimizer: torch.optim.Optimizer, groups: list[Group], params: list[list[Tensor]]) -> Iterator[None]:
    """Let the optimizer see only these groups, with these parameters. Counters that it keeps in them stay."""
    all_groups, all_params = optimizer.param_groups, [group["params"] for group in groups]
    try:
        optimizer.param_groups = groups
        for group, shown in zip(groups, params):
            group["params"] = shown
        yield
    finally:
        optimizer.param_groups = all_groups
        for group, own in zip(groups, all_params):
            group["params"] = own


def weight_operand(param: Tensor) -> Operand:
    """This rank's part of a parameter, as kernels take it."""
    weight = compat.local(param)
    if not isinstance(weight, QuantizedTensor):
        return weight
    # After the last element of a shard there is only padding, which may share its block.
    return weight._packed or weight._payload.packed.region(Region(0, 0, Layout.of(weight.shape)))


def shard_like(model: Tensor, shard: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """`shard` as this rank's part of a tensor that is distributed as `model` is, if it is."""
    return compat.dtensor_like(model, shard, torch.Size(shape or model.shape)) if compat.is_dtensor(model) else shard


def noise_for(member: Member, step: int = 0, *purpose: str) -> Noise:
    """Each element gets the noise of its place in the whole parameter, however that is sharded."""
    param, group, position = member
    key = noise_key(group["seed"], position, *purpose)
    if not compat.is_dtensor(param) or param.dim() == 0:
        return Noise(key, step)
    origin = sum(start * math.prod(param.shape[dim + 1 :]) for dim, start in enumerate(compat.shard_box(param)[0]))
    layout = Layout.of(compat.local(param).shape)
    return Noise(key, step, origin, math.prod(param.shape[1:]) if layout.rows > 1 else None)


def check_parameter(member: Member, takes_sparse: bool) -> None:
    param, grad = member.param, member.param.grad
    if param.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"lowbit updates float32, bfloat16 and float16 tensors, but {member} is {param.dtype}. "
            "Convert it, or give it to a stock optimizer."
        )
    if param.layout != torch.strided or (grad is not None and grad.layout != torch.strided and not takes_sparse):
        raise TypeError(
            f"lowbit needs dense tensors, but {member} or its gradient is sparse. "
            "Build the layer with sparse=False, or convert torch.optim.SparseAdam with quantize_optimizer_."
        )
    if grad is not None and (grad.shape != param.shape or grad.dtype not in FLOAT_DTYPES):
        raise TypeError(
            f"The gradient of {member} is {grad.dtype} {tuple(grad.shape)}. "
            "Give it the parameter's shape, and a float dtype of 16 or 32 bits."
        )
    if type(param) is torch.nn.Parameter:
        return
    weight = compat.local(param)
    if weight is not param:
        compat.require_version((2, 6), "Training sharded parameters")
    if isinstance(weight, QuantizedTensor) and weight._packed is None and (weight is param or weight.storage_offset()):
        raise TypeError(f"{member} is a view of a quantized tensor. Quantize it on its own, with lowbit.quantize().")
    if weight is not param and grad is not None and compat.placements(grad) != compat.placements(param):
        param.grad = compat.placed_like(param, grad)
