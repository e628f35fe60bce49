"""An optimizer's parameters, and their places in it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.layout import Layout
from lowbit.formats.noise import noise_key
from lowbit.kernels.job import Noise
from lowbit.kernels.library.conversions import FLOAT_DTYPES
from lowbit.tensor import QuantizedTensor, access

Group = dict[str, Any]

_FIRST_STEPS = "_lowbit_first_steps"  # an attribute of a parameter: how many optimizers have begun to step it


class ParamRef(NamedTuple):
    """A parameter and its place in the optimizer, which names it in errors and keys its rounding noise."""

    param: Tensor
    group: Group
    position: int

    def __str__(self) -> str:
        names = zip(self.group.get("param_names", ()), self.group["params"])
        name = next((repr(name) for name, param in names if param is self.param), self.position)
        return f"parameter {name} of shape {tuple(self.param.shape)}"


class ParamRange(NamedTuple):
    """Consecutive parameters of one group. A step takes these, because a `ParamRef` for each would cost too much."""

    params: list[Tensor]
    group: Group
    start: int  # the position of the first

    def refs(self) -> list[ParamRef]:
        return [ParamRef(param, self.group, position) for position, param in enumerate(self.params, self.start)]


def param_ranges(optimizer: torch.optim.Optimizer) -> list[ParamRange]:
    ranges, start = [], 0
    for group in optimizer.param_groups:
        ranges.append(ParamRange(group["params"], group, start))
        start += len(group["params"])
    return ranges


def param_refs(optimizer: torch.optim.Optimizer) -> list[ParamRef]:
    return [ref for each in param_ranges(optimizer) for ref in each.refs()]


@contextmanager
def restrict_params(
    optimizer: torch.optim.Optimizer, groups: list[Group], params: list[list[Tensor]]
) -> Iterator[None]:
    """Let the optimizer see only these groups, with these parameters. Counters that it keeps in the groups stay."""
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


def note_first_step(param: Tensor) -> None:
    notes = compat.notes_on(param)
    notes[_FIRST_STEPS] = notes.get(_FIRST_STEPS, 0) + 1


def renew_seed(group: Group) -> None:
    """A new optimizer counts from step 1 again. With the last one's seed and gradients, it would round the same way."""
    if earlier := max((compat.notes_on(param).get(_FIRST_STEPS, 0) for param in group["params"]), default=0):
        group["seed"] = noise_key(group["seed"], earlier)


def noise_for(ref: ParamRef, step: int = 0, *purpose: str) -> Noise:
    """Each element gets the noise of its place in the whole parameter, however that is sharded."""
    param, group, position = ref
    key = noise_key(group["seed"], position, *purpose)
    if not compat.is_dtensor(param) or param.dim() == 0:
        return Noise(key, step)
    origin = sum(start * math.prod(param.shape[dim + 1 :]) for dim, start in enumerate(compat.shard_box(param)[0]))
    layout = Layout.of(compat.local(param).shape)
    return Noise(key, step, origin, math.prod(param.shape[1:]) if layout.rows > 1 else None)


def check_parameter(ref: ParamRef, takes_sparse: bool) -> None:
    param, grad = ref.param, ref.param.grad
    if param.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"lowbit updates float32, bfloat16 and float16 tensors, but {ref} is {param.dtype}. "
            "Convert it, or give it to a stock optimizer."
        )
    if param.layout != torch.strided or (grad is not None and grad.layout != torch.strided and not takes_sparse):
        raise TypeError(
            f"lowbit needs dense tensors, but {ref} or its gradient is sparse. "
            "Build the layer with sparse=False, or convert torch.optim.SparseAdam with quantize_optimizer_."
        )
    if grad is not None and (grad.shape != param.shape or grad.dtype not in FLOAT_DTYPES):
        raise TypeError(
            f"The gradient of {ref} is {grad.dtype} {tuple(grad.shape)}. "
            "Give it the parameter's shape, and a float dtype of 16 or 32 bits."
        )
    weight = compat.local(param)
    if grad is not None and not (access.has_memory(weight) and access.has_memory(compat.local(grad))):
        raise RuntimeError(
            f"The memory of {ref} or of its gradient has been freed or shrunk, as FSDP does to a gathered weight "
            "when it reshards. Step the parameter only while it holds its values."
        )
    if weight is not param:
        compat.require_version((2, 6), "Training sharded parameters")
    is_view = isinstance(weight, QuantizedTensor) and access.blocks_of(weight) is None
    if is_view and (weight is param or weight.storage_offset()):
        raise TypeError(f"{ref} is a view of a quantized tensor. Quantize it on its own, with lowbit.quantize().")
    if weight is not param and grad is not None and compat.placements(grad) != compat.placements(param):
        param.grad = compat.placed_like(param, grad)
