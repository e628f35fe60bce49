"""A tensor as plain buffers and a JSON description. Checkpoints and safetensors files share this form."""

from typing import Any

from torch import Tensor

from lowbit.formats.catalog import FORMAT_VERSION
from lowbit.tensor import QuantizedTensor, rebuild


def take_apart(tensor: Tensor) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """The buffers, on the CPU, and for a quantized tensor what else `put_together` needs."""
    tensor = tensor.detach()
    if not isinstance(tensor, QuantizedTensor):
        return {"values": tensor.cpu().resolve_conj().contiguous()}, None
    fields = tensor._fields()
    buffers = {name: fields.pop(name).cpu().contiguous() for name in ("codes", "scales")}
    kept = ("kind", "codec", "block_size", "layout", "noise", "shape", "strides", "offset", "dtype")
    return buffers, {name: fields[name] for name in kept}


def put_together(buffers: dict[str, Tensor], description: dict[str, Any] | None) -> Tensor:
    if description is None:
        return buffers["values"]
    constant = {"format_version": FORMAT_VERSION, "requires_grad": False, "is_parameter": False}
    return rebuild(description | buffers | constant)
