"""Makes the tensors of an export, one weight at a time. Under FSDP2 every rank has to ask for all of them."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.checkpoint.plain import full_precision
from lowbit.formats.schemes import Scheme, storage_for
from lowbit.pretrained.export import readers
from lowbit.pretrained.export.packing import Packing
from lowbit.pretrained.export.summary import ExportReport
from lowbit.tensor import QuantizedWeight, access
from lowbit.tensor.all_gather import gather_whole
from lowbit.tensor.matrices import Matrices, as_matrices, as_weight

_LAST_BITS = 1e-6  # a scale that is computed again may differ in its last bit
Piece = tuple[Matrices, tuple[int, ...]]  # with its shape


def plain(tensor: Tensor) -> Tensor:
    """The whole tensor as its layer sees it."""
    if isinstance(compat.local(tensor), QuantizedWeight):
        return _served(tensor, tensor.dtype)
    return compat.gathered(tensor).detach().cpu()


def refuse_nan(values: Tensor, name: str) -> None:
    if values.is_floating_point() and values.numel() and values.amax().isnan():
        raise ValueError(f"{name!r} holds NaN, so nothing was exported. Go back to an earlier checkpoint.")


def whole(weight: Tensor) -> Any:
    return gather_whole(weight) if compat.is_dtensor(weight) else weight.detach()


def _served(weight: Tensor, dtype: torch.dtype) -> Tensor:
    if (gathered := whole(weight)) is not None:
        return gathered.dequantize(dtype).cpu()
    return compat.gathered(compat.shard_like(weight, compat.local(weight).dequantize(dtype))).cpu()


def packed(
    weights: dict[str, Tensor], plan: dict[str, Packing], from_masters: bool, is_as_source: bool, report: ExportReport
) -> Iterator[tuple[str, Piece]]:
    """Layers that a server joins come together."""
    waiting = dict(plan)
    for first in plan:
        siblings = [f"{name}.weight" for name in readers.joined_with(first.removesuffix(".weight"))]
        pieces: dict[str, Piece] = {}
        owners: dict[str, str] = {}
        for name in (name for name in dict.fromkeys([first, *siblings]) if name in waiting):
            own, report.errors[name] = _pieces(name, weights[name], waiting.pop(name), from_masters)
            pieces, owners = pieces | own, owners | dict.fromkeys(own, name)
        for key, (matrices, shape) in pieces.items():
            others = (pieces.get(f"{name}.weight") for name in readers.joined_with(key.removesuffix(".weight")))
            shared, error = _under_one_tensor_scale(matrices, [each[0] for each in others if each], is_as_source)
            report.errors[owners[key]] = max(report.errors[owners[key]], error)
            if plan[owners[key]].is_flipped:
                shared, shape = shared.transposed(), (*shape[:-2], shape[-1], shape[-2])
            yield key, (shared, shape)


def _pieces(name: str, weight: Tensor, packing: Packing, from_master: bool) -> tuple[dict[str, Piece], float]:
    """With their error. They are rounded only if the scheme cannot hold them as they are, and then from a master."""
    shape = tuple((weight.mT if packing.needs_transposing else weight).shape)
    shapes = {
        key: shape if len(packing.pieces) == 1 and not key.endswith(".weight") else (len(rows), shape[-1])
        for key, rows in packing.pieces.items()
    }
    gathered = None if packing.needs_transposing else whole(weight)
    if gathered is not None:
        refuse_nan(gathered.dequantize(torch.bfloat16), name)
        starts = {key: rows.start * shape[-1] for key, rows in packing.pieces.items()}
        found: Any = {
            x: as_matrices(gathered, packing.scheme, _size(packing.scheme, shapes[x]), starts[x]) for x in shapes
        }
        if None not in found.values():
            return {key: (_on_cpu(found[key]), shapes[key]) for key in found}, 0.0
    has_master = from_master and access.master_of(compat.local(weight)) is not None
    values = full_precision(weight, {}) if has_master else _served(weight, torch.float32)
    values = (values.mT.contiguous() if packing.needs_transposing else values).reshape(-1, shape[-1])
    pieces, error = {}, 0.0
    refuse_nan(values, name)
    for key, rows in packing.pieces.items():
        part, size = values[rows.start : rows.stop], _size(packing.scheme, shapes[key])
        part = part.view(size[0] * size[1], size[2]).squeeze(0)
        rounded = access.new_weight(part, storage_for(packing.scheme, part.shape, size), 0, 0, preserve_init=False)
        matrices = as_matrices(rounded, packing.scheme, size)
        assert matrices is not None
        pieces[key], error = (matrices, shapes[key]), max(error, relative_error(rounded.dequantize(), part))
    return pieces, error


def _size(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, int, int]:
    """bitsandbytes' blocks run on from one row into the next."""
    return (
        (1, 1, math.prod(shape))
        if scheme.element in ("nf4", "bnb-fp4")
        else (math.prod(shape[:-2]), shape[-2], shape[-1])
    )


def _on_cpu(matrices: Matrices) -> Matrices:
    return Matrices(*(each.cpu() if isinstance(each, Tensor) else each for each in matrices))  # type: ignore[arg-type]


def relative_error(written: Tensor, source: Tensor) -> float:
    error = float((written - source).norm() / source.norm().clamp_min(torch.finfo().tiny))
    return error if error > _LAST_BITS else 0.0


def _under_one_tensor_scale(own: Matrices, joined: list[Matrices], is_as_source: bool) -> tuple[Matrices, float]:
    """vLLM gives NVFP4 layers that it joins the largest of their scales, so the blocks' scales make up for that.

    That is exact for a power of two, unless a scale becomes subnormal. A source's own unrelated scales stay.
    """
    others = [each.tensor_scales for each in joined if each.scheme == own.scheme and each.tensor_scales is not None]
    if own.tensor_scales is None or not others:
        return own, 0.0
    divides = own.scheme.scale_type == "e4m3-over"
    common = (min if divides else max)(others, key=float)
    ratio = float(common / own.tensor_scales if divides else own.tensor_scales / common)
    if ratio == 1 or (is_as_source and math.frexp(ratio)[0] != 0.5):
        return own, 0.0
    scales = (own.scales.view(torch.float8_e4m3fn).float() * ratio).to(torch.float8_e4m3fn)
    shared = own._replace(scales=scales.view(torch.uint8), tensor_scales=common)
    return shared, relative_error(
        *(as_weight(each, own.size[1:], torch.float32).dequantize() for each in (shared, own))
    )
