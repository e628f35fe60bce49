"""A quantized weight as one plain tensor of bytes, for files that have room for only one tensor under each name.

A loader that does not know this form finds a tensor of the wrong shape, and so fails.
"""

import json
import math
import struct
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import CODECS, FORMAT_VERSION, check_version
from lowbit.formats.codec import Encoding
from lowbit.formats.dtypes import dtype_name, dtype_named
from lowbit.formats.layout import Layout
from lowbit.kernels.packed import outline
from lowbit.tensor.pickling import MASTER, fields_of, rebuild
from lowbit.tensor.quantized import QuantizedTensor

_MAGIC = b"lowbit"
_VERSION = 2  # of the stored format that added this form
_START = struct.Struct("<6sHI")  # the magic, the format version, and the length of the description
_NOT_DESCRIBED = ("format_version", "requires_grad", "is_parameter")


def describe(tensor: QuantizedTensor) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The buffers, and what `from_description` needs beside them. That fits in JSON."""
    fields = {name: value for name, value in fields_of(tensor).items() if name not in _NOT_DESCRIBED}
    buffers = {name: fields.pop(name) for name in list(fields) if isinstance(fields[name], Tensor)}
    return buffers, fields | ({MASTER: dtype_name(buffers[MASTER].dtype)} if MASTER in buffers else {})


def buffer_names(description: dict[str, Any]) -> list[str]:
    return [*CODECS[description["codec"]].buffer_names, *[MASTER] * (MASTER in description)]


def version_for(descriptions: Iterable[dict[str, Any]]) -> int:
    """A file gets the oldest version that can hold it, so that as many releases as possible can open it."""
    return max(
        (4 if {MASTER, "transposed"} & x.keys() else CODECS[x["codec"]].version for x in descriptions), default=1
    )


def from_description(description: dict[str, Any], buffers: dict[str, Tensor]) -> Any:
    constant = {"format_version": FORMAT_VERSION, "requires_grad": False, "is_parameter": False}
    return rebuild(description | buffers | constant)


def serialize(tensor: QuantizedTensor) -> Tensor:
    buffers, description = describe(tensor)
    data = [buffer.cpu().flatten().view(torch.uint8) for buffer in buffers.values()]
    text = json.dumps(description | {"crc32": _checksum(description, data)}).encode()
    start = _START.pack(_MAGIC, max(_VERSION, version_for([description])), len(text))
    return torch.cat([torch.frombuffer(bytearray(start + text), dtype=torch.uint8), *data])


def _checksum(description: dict[str, Any], data: Iterable[Tensor]) -> int:
    checksum = zlib.crc32(json.dumps(description).encode())
    for part in data:
        checksum = zlib.crc32(part.cpu().numpy().data, checksum)
    return checksum


def check_intact(tensor: Any, subject: str) -> None:
    """What can be checked without a checksum. A NaN scale is how 4-bit weights hold NaN, which is of no more use."""
    if not tensor._payload.packed.has_valid_scales():
        raise ValueError(f"{subject} has scales that are negative or not finite. Load another copy, or an earlier one.")
    if not compat.is_writable(tensor):
        raise ValueError(f"{subject} is damaged: its strides are {tensor.stride()}. Restore it from another copy.")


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
        expected = outline(encoding, layout := Layout(*description["layout"]))
        if MASTER in description:
            expected = [*expected, (MASTER, dtype_named(description[MASTER]), (layout.numel,))]
        parts = stored[_START.size + length :].split([kind.itemsize * math.prod(shape) for _, kind, shape in expected])
        checksum = description.pop("crc32", None)  # version 2 has none
        if checksum not in (None, _checksum(description, parts)):
            raise ValueError("its checksum is wrong")
        buffers = {name: part.clone().view(kind).view(shape) for (name, kind, shape), part in zip(expected, parts)}
    except (KeyError, TypeError, ValueError, RuntimeError, ZeroDivisionError) as error:
        raise ValueError(f"A packed weight is damaged ({error!r}). Restore it from another copy.") from error
    weight = from_description(description | {"dtype": dtype_name(dtype)}, buffers)
    check_intact(weight, "A packed weight")
    if checksum is None and not (weight.is_contiguous() and weight._window.is_region):
        raise ValueError(
            f"A packed weight is damaged: its strides are {weight.stride()}. Restore it from another copy."
        )
    return weight
