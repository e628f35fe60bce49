"""Reads files that hold torchao's optimizer state, without torchao."""

import os
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.optim.peers.foreign_state import TORCHAO_CLASSES, decode_torchao, is_torchao

_PACKAGES = ("torchao.optim", "torchao.prototype.low_bit_optim")


class _Attributes(Tensor):
    """Stands for one of torchao's classes, and only receives its attributes."""

    __torch_function__ = compat.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return NotImplemented


def load_torchao_file(path: str | os.PathLike[str]) -> Any:
    """Like `torch.load(path, map_location="cpu", weights_only=True)`, with torchao's state decoded to FP32.

    Args:
        path: A file that `torch.save` wrote. torchao need not be installed.

    Example:
        >>> optimizer = lowbit.optim.AdamW8bit(model.parameters())
        >>> torch.save(optimizer.state_dict(), "optimizer.pt")  # or one of torchao's
        >>> optimizer.load_state_dict(lowbit.load_torchao_file("optimizer.pt"))
    """
    stand_ins = {
        f"{package}.{module}.{name}": type(name, (_Attributes,), {})
        for name, module in TORCHAO_CLASSES.items()
        for package in _PACKAGES
    }
    with compat.unpickling_as(stand_ins):
        loaded = torch.load(path, map_location="cpu", weights_only=True)
    return compat.map_tensors(lambda tensor: decode_torchao(tensor) if is_torchao(tensor) else tensor, loaded)
