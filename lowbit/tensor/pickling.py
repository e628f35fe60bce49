"""A quantized tensor as a dict of plain values. Every kind of file stores that dict."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import CODECS, check_version, residual_bits_for
from lowbit.formats.codec import Encoding
from lowbit.formats.dtypes import dtype_name, dtype_named
from lowbit.formats.layout import Layout, are_counts, check_block_size
from lowbit.formats.residual import ResidualCodec
from lowbit.formats.schemes import Grid
from lowbit.kernels.library.residuals import without_residual
from lowbit.kernels.packed import Packed
from lowbit.tensor.payload import Payload

CLASSES: dict[str, Any] = {}  # the subclasses of `QuantizedTensor`, by the kind that files name
MASTER, ENTRY = "unrounded", "is_entry"  # keys. The second also names its class
WEIGHT_HOOKS: list[Callable[[], None]] = []  # called for each weight that comes from a file


def fields_of(tensor: Any) -> dict[str, Any]:
    payload, packed = tensor._payload, tensor._payload.exact
    (codec, block_size, transposed), master = packed.encoding, payload.master
    if master is not None and (payload.master_is_new or len(master) < packed.layout.numel):
        master = payload.exact_in(payload.whole)
    is_usual = payload.residual_bits == residual_bits_for(payload.packed.encoding.codec)
    return {
        "format_version": max(codec.version, 3 * (master is not None), 4 * bool(transposed)),
        "kind": tensor._kind,
        "codec": codec.name,
        "block_size": block_size,
        **({"transposed": transposed} if transposed else {}),
        **({"grid": tuple(payload.grid)} if payload.grid else {}),
        "layout": tuple(packed.layout),
        **packed.named_buffers,
        **({} if master is None else {MASTER: master}),
        **({} if is_usual else {"residual_bits": payload.residual_bits}),
        "noise": (payload.noise_key, payload.roundings),
        "shape": tuple(tensor.shape),
        "strides": tensor.stride(),
        "offset": tensor.storage_offset(),
        "dtype": dtype_name(tensor.dtype),
        "requires_grad": tensor.requires_grad,
        "is_parameter": isinstance(tensor, torch.nn.Parameter),
    }


def rebuild(fields: dict[str, Any]) -> Tensor:
    """Unpickle a quantized tensor. Files name this function, so its path is part of the stored format."""
    check_version(fields.get("format_version"), "A saved quantized tensor")
    try:
        for name in fields.keys() & {"layout", "noise", "shape", "strides", "offset", "grid", "transposed"}:
            if not are_counts([fields[name]] if name == "offset" else fields[name]):
                raise ValueError(f"its {name} is {fields[name]!r}")
        cls = CLASSES[ENTRY if fields.get(ENTRY) else fields["kind"]]
        payload, dtype = _payload_of(fields), dtype_named(fields["dtype"])
        if payload.packed.encoding.codec not in cls._codecs or not dtype.is_floating_point:
            raise ValueError(f"no {cls._kind} is in {fields['codec']} and appears as {dtype}")
        tensor = cls(payload, fields["shape"], dtype, fields["strides"], fields["offset"])
        for hook in WEIGHT_HOOKS if issubclass(cls, CLASSES["weight"]) else ():
            hook()
        if fields["is_parameter"]:
            return torch.nn.Parameter(tensor, fields["requires_grad"])
        return tensor.requires_grad_(fields["requires_grad"])
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError, ZeroDivisionError) as error:
        raise ValueError(f"A saved quantized tensor is damaged: {error}. Restore it from another copy.") from error


def _payload_of(fields: dict[str, Any]) -> Payload:
    check_block_size(fields["block_size"])
    codec, layout, transposed = CODECS[fields["codec"]], Layout(*fields["layout"]), None
    if "transposed" in fields:
        rows, columns = fields["transposed"]
        if layout.numel % (rows * columns):
            raise ValueError(f"its {layout.numel} values are no whole matrices of {rows} by {columns}")
        transposed = rows, columns
    packed = Packed(
        Encoding(codec, fields["block_size"], transposed), layout, *map(fields.__getitem__, codec.buffer_names)
    )
    served, (key, roundings) = without_residual(packed), fields["noise"]
    payload = Payload(served, key, roundings, residual_bits_for(served.encoding.codec, fields.get("residual_bits")))
    if "grid" in fields:
        payload.grid, payload.scales_need_sync = Grid(*fields["grid"]), True
    if isinstance(codec, ResidualCodec):
        payload.residual_bits, payload.with_residual = codec.residual_bits, packed
    if (master := fields.get(MASTER)) is not None:
        if master.shape != (layout.numel,) or not master.is_floating_point():
            raise ValueError(f"its master is {master.dtype} {tuple(master.shape)}")
        payload.set_master(master)
    return payload


rebuild.__module__ = "lowbit.tensor"
compat.allow_unpickling(rebuild)
