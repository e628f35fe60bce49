"""State dicts as safetensors files, with quantized weights left packed."""

import json
import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lowbit import compat
from lowbit.checkpoint.records import put_together, take_apart
from lowbit.formats.catalog import FORMAT_VERSION, check_version
from lowbit.tensor import QuantizedTensor


def save_safetensors(state_dict: Mapping[str, Tensor], path: str | os.PathLike[str]) -> None:
    """A quantized `name` is stored as `name.codes` and `name.scales`, and tied tensors are stored once."""
    from safetensors.torch import save_file

    buffers: dict[str, Tensor] = {}
    quantized, ties = {}, {}
    first_names: dict[Any, str] = {}
    for name, tensor in state_dict.items():
        if not isinstance(tensor, Tensor) or compat.is_dtensor(tensor) or tensor.is_meta:
            raise TypeError(
                f"{name!r} is no whole tensor with values. For a sharded model, use full_precision_state_dict."
            )
        memory = tensor.codes if isinstance(tensor, QuantizedTensor) else tensor
        identity = (memory.data_ptr() or name, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
        if first_names.setdefault(identity, name) != name:
            ties[name] = first_names[identity]
            continue
        parts, description = take_apart(tensor)
        if description:
            quantized[name] = description
        buffers |= {f"{name}.{part}" if description else name: buffer for part, buffer in parts.items()}
    header = {"format_version": FORMAT_VERSION, "quantized": quantized, "ties": ties}
    save_file(buffers, os.fspath(path), {"format": "pt", "lowbit": json.dumps(header)})


def load_safetensors(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The state dict that `save_safetensors` wrote, on the CPU. It also reads any plain safetensors file."""
    from safetensors import safe_open

    with safe_open(os.fspath(path), framework="pt") as file:
        header = json.loads((file.metadata() or {}).get("lowbit", "{}"))
        check_version(header.get("format_version", FORMAT_VERSION), os.fspath(path))
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    for name, description in header.get("quantized", {}).items():
        tensors[name] = put_together({part: tensors.pop(f"{name}.{part}") for part in ("codes", "scales")}, description)
    return tensors | {name: tensors[first] for name, first in header.get("ties", {}).items()}
