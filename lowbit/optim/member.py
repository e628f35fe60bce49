"""A parameter as an optimizer sees it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lowbit.kernels.convert import FLOAT_DTYPES
from lowbit.optim.rule import Group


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


def check_parameter(member: Member) -> None:
    param, grad = member.param, member.param.grad
    if param.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"lowbit updates float32, bfloat16 and float16 tensors, but {member} is {param.dtype}. "
            "Convert it, or give it to a stock optimizer."
        )
    if param.layout != torch.strided or (grad is not None and grad.layout != torch.strided):
        raise TypeError(
            f"lowbit needs dense tensors, but {member} or its gradient is sparse. "
            "Build the layer with sparse=False, or give it to torch.optim.SparseAdam."
        )
    if grad is not None and (grad.shape != param.shape or grad.dtype not in FLOAT_DTYPES):
        raise TypeError(
            f"The gradient of {member} is {grad.dtype} {tuple(grad.shape)}. "
            "Give it the parameter's shape, and a float dtype of 16 or 32 bits."
        )
