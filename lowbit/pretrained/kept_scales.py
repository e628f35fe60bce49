"""Keeps the scales of trained weights in a published format, beside a file that has their plain values.

A scale that changed in training cannot be found again from those values. The plain file still decides what loads:
a packed weight stands in only for the very values that it was saved with.
"""

import functools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.checkpoint.packed_file import load_safetensors, save_safetensors
from lowbit.checkpoint.run_parts import Run
from lowbit.nn.state_dicts import substituting
from lowbit.pretrained.exact_weights import FOLDER
from lowbit.tensor import QuantizedWeight, access


def keeps_scales(weight: Any) -> bool:
    return isinstance(weight, QuantizedWeight) and access.storage_of(weight).encoding.codec.keeps_scales


def is_needed(weight: Any) -> bool:
    """A weight that has always been frozen still has the scales that it starts a run with."""
    if not keeps_scales(weight) or weight.is_meta:
        return False
    return weight.requires_grad or access.has_residual(weight) or access.master_of(weight) is not None


def save(model: nn.Module, root: Path, index: int = 0) -> None:
    """`index` tells the models of one checkpoint apart."""
    state: dict[str, Tensor] = {}
    for name, weight in Run(model, None).entries.items():
        if is_needed(weight):
            entry = access.as_entry(weight)
            has_master = access.master_of(entry) is not None  # the plain values are that master
            state[name] = access.served_alias(entry, entry.dtype) if has_master else entry
            state[f"{name}.crc32"] = torch.tensor(_checksum(access.exact_values(entry).to(entry.dtype)))
            state[f"{name}.has_master"] = torch.tensor(has_master)
    if state:
        (root / FOLDER).mkdir(exist_ok=True)
        save_safetensors(state, _file_of(root, index))


@contextmanager
def loading(model: nn.Module, root: Path, index: int = 0) -> Iterator[None]:
    """Around the code that gives the plain values to `load_state_dict`."""
    is_used = _file_of(root, index).exists() and any(isinstance(x, QuantizedWeight) for x in model.parameters())
    state = load_safetensors(_file_of(root, index)) if is_used else {}
    weights = Run(model, None).entries if is_used else {}
    names = [name for name in weights if name in state and isinstance(weights[name], QuantizedWeight)]
    with substituting({weights[name]: functools.partial(_packed, state, name) for name in names}):
        yield


def _packed(state: dict[str, Any], name: str, values: Tensor) -> Tensor:
    packed = state[name]
    if values.shape != packed.shape or _checksum(values) != state[f"{name}.crc32"]:
        return values
    if state[f"{name}.has_master"]:
        access.give_master(packed := access.served_alias(packed, packed.dtype), values)
    return packed


def _checksum(values: Tensor) -> int:
    return zlib.crc32(values.detach().cpu().contiguous().view(torch.uint8).numpy().data)


def _file_of(root: Path, index: int) -> Path:
    return root / FOLDER / f"packed_{index}.safetensors"
