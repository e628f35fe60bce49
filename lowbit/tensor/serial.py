"""A quantized weight as one plain tensor of bytes, for files that have room for only one tensor under each name.

A loader that does not know this form finds a tensor of the wrong shape, and so fails.
"""

import json
import math
import struct
from typing import Any

import torch
from torch import Tensor

from lowbit.formats.catalog import CODECS, FORMAT_VERSION, check_version
from lowbit.formats.codec import Encoding
from lowbit.formats.dtypes import dtype_name
from lowbit.formats.layout import Layout
from lowbit.kernels.packed import outline
from lowbit.tensor.quantized import QuantizedTensor, rebuild

_MAGIC = b"lowbit"
_VERSION = 2  # of the stored format that added this form
_START = struct.Struct("<6sHI")  # the magic, the format version, and the length of the description
_DESCRIBED = ("kind", "codec", "block_size", "layout", "noise", "shape", "strides", "offset", "dtype", "residual_bits")


def describe(tensor: QuantizedTensor) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The buffers, and what `from_description` needs beside them. That fits in JSON."""
    fields = tensor._fields()
    buffers = {name: fields[name] for name in CODECS[fields["codec"]].buffer_names}
    return buffers, {name: fields[name] for name in _DESCRIBED if name in fields}


def from_description(description: dict[str, Any], buffers: dict[str, Tensor]) -> Any:
    constant = {"format_version": FORMAT_VERSION, "requires_grad": False, "is_parameter": False}
    return rebuild(description | buffers | constant)


def serialize(tensor: QuantizedTensor) -> Tensor:
    buffers, description = describe(tensor)
    text = json.dumps(description).encode()
    start = _START.pack(_MAGIC, max(_VERSION, CODECS[description["codec"]].version), len(text))
    header = torch.frombuffer(bytearray(start + text), dtype=torch.uint8)
    return torch.cat([header, *(buffer.cpu().flatten().view(torch.uint8) for buffer in buffers.values())])


def is_serialized(value: Any) -> bool:
    is_bytes = isinstance(value, Tensor) and value.dtype == torch.uint8 and value.dim() == 1 and not value.is_meta
    return is_bytes and bytes(value[: len(_MAGIC)].tolist()) == _MAGIC


def deserialize(stored: Tensor, dtype: torch.dtype) -> QuantizedTensor:
    """The result appears as `dtype`. It has its own memory, since `stored` may be a mapped file."""
    _, version, length = _START.unpack(bytes(stored[: _START.size].tolist()).ljust(_START.size, b"\0"))
    check_version(version, "A packed weight")
    try:
        description = json.loads(bytes(stored[_START.size :][:length].tolist()))
        encoding = Encoding(CODECS[description["codec"]], description["block_size"])
        expected = outline(encoding, Layout(*description["layout"]))
        parts = stored[_START.size + length :].split([kind.itemsize * math.prod(shape) for _, kind, shape in expected])
        buffers = {name: part.clone().view(kind).view(shape) for (name, kind, shape), part in zip(expected, parts)}
    except (KeyError, TypeError, ValueError, RuntimeError, ZeroDivisionError) as error:
        raise ValueError(f"A packed weight is damaged ({error!r}). Restore it from another copy.") from error
    return from_description(description | {"dtype": dtype_name(dtype)}, buffers)
