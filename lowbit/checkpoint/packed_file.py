"""State dicts as safetensors files, with quantized weights left packed."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.checkpoint.drafts import drafting
from lowbit.checkpoint.records import check_savable, put_together, take_apart
from lowbit.formats.catalog import FORMAT_VERSION, check_version
from lowbit.tensor import QuantizedTensor, access, serial


def save_safetensors(state_dict: Mapping[str, Tensor], path: str | os.PathLike[str]) -> None:
    """Write a safetensors file, atomically, with quantized tensors left packed and tied ones stored once.

    Args:
        state_dict: Whole tensors by name. A quantized `name` is stored as `name.codes`, `name.scales` and so on.
        path: The file.

    Example:
        >>> lowbit.save_safetensors(lowbit.quantize_(model, "nf4").state_dict(), "model.safetensors")
    """
    buffers: dict[str, Tensor] = {}
    quantized, ties = {}, {}
    first_names: dict[Any, str] = {}
    for name, tensor in state_dict.items():
        _check_entry(name, tensor)
        if (first := first_names.setdefault(_identity(tensor) or name, name)) != name:
            ties[name] = first
            continue
        parts, description = take_apart(tensor)
        if description:
            quantized[name] = description
            parts = {f"{name}.{part}": buffer for part, buffer in parts.items()}
            if taken := parts.keys() & state_dict.keys():
                raise ValueError(f"{name!r} is stored under {min(taken)!r}, which is another tensor's. Rename one.")
        buffers |= parts if description else {name: parts["values"]}
    # A loader that finds nothing under a weight's name may leave it random. One that finds the wrong shape fails.
    packed_names = [name for name in state_dict if ties.get(name, name) in quantized]
    buffers |= {name: torch.zeros(1, 0, dtype=torch.uint8) for name in packed_names}
    version = serial.version_for(quantized.values())
    header = {"format_version": version, "quantized": quantized, "ties": ties}
    _write(_unshared(buffers), Path(path), {"format": "pt", "lowbit": json.dumps(header)})


def load_safetensors(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Return the state dict that `save_safetensors` wrote, on the CPU.

    Args:
        path: That file, or any plain safetensors file.

    Example:
        >>> lowbit.save_safetensors(lowbit.quantize_(model, "nf4").state_dict(), "model.safetensors")
        >>> lowbit.load_safetensors("model.safetensors")["0.weight"].format
        'nf4'
    """
    from safetensors import safe_open

    with safe_open(os.fspath(path), framework="pt") as file:
        header = (file.metadata() or {}).get("lowbit", "{}")
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    try:
        header = json.loads(header)
        check_version(header.get("format_version", FORMAT_VERSION), os.fspath(path))
        quantized = {
            name: put_together(
                {part: tensors.pop(f"{name}.{part}") for part in serial.buffer_names(description)}, description
            )
            for name, description in header.get("quantized", {}).items()
        }
        for name, tensor in quantized.items():
            serial.check_intact(tensor, f"{name!r} in {path}")
        tensors |= quantized
        return tensors | {name: tensors[first] for name, first in header.get("ties", {}).items()}
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: its metadata does not fit ({error!r}). Restore another copy.") from error


def _check_entry(name: Any, tensor: Any) -> None:
    if not isinstance(name, str) or name == "__metadata__":
        raise TypeError(f"safetensors cannot store a tensor under the name {name!r}. Rename it.")
    if not isinstance(tensor, Tensor) or compat.is_dtensor(tensor) or tensor.is_meta:
        raise TypeError(f"{name!r} is no whole tensor with values. For a sharded model, use full_precision_state_dict.")
    check_savable(tensor, repr(name))


def _identity(tensor: Tensor) -> tuple[Any, ...] | None:
    """Equal for tensors that read the same memory in the same way."""
    memory = access.stored_blocks(tensor).buffers if isinstance(tensor, QuantizedTensor) else (tensor,)
    view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_neg(), tensor.is_conj())
    addresses = [each.data_ptr() for each in memory]
    return (tensor.device, *addresses, *view) if all(addresses) else None


def _unshared(buffers: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that overlap, so all but the first view of a storage are copied."""
    owners: dict[int, str] = {}
    return {
        name: buffer if owners.setdefault(buffer.untyped_storage().data_ptr(), name) == name else buffer.clone()
        for name, buffer in buffers.items()
    }


def _write(buffers: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    from safetensors.torch import save_file

    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path.parent} is no folder. Create it first.")
    with drafting(path.parent) as draft:
        save_file(buffers, os.fspath(draft / path.name), metadata)
