"""The layers' operators, which see a weight's served value: products, convolutions and lookups."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.notices import warn_once
from lowbit.tensor.entry import StateDictEntry
from lowbit.tensor.ops.fallback import is_tracked, on_decoded_values, read_only
from lowbit.tensor.quantized import QuantizedTensor
from lowbit.tensor.transposed import in_stored_order
from lowbit.tensor.weight import QuantizedWeight, plain_as_before

aten = torch.ops.aten

_NAMES = re.compile(
    r"(^|_)((add|b|badd|addb)?m[mv]|v?dot|trilinear|linear|conv\w*|embedding|rnn|lstm|gru)($|_)"
    r"|multi_head_attention|transformer_encoder"
)
_ADDS_TO_FIRST = ("add", "badd", "_addmm")


def is_layer(op: compat.Op) -> bool:
    name = op.overloadpacket.__name__
    return bool(_NAMES.search(name)) and not name.startswith(("_convert", "embedding_renorm"))


def on_served_values(op: compat.Op, /, *args: Any, **kwargs: Any) -> Any:
    """What a product is added to is no factor of it, and is exact."""
    kept = int(op.__name__.startswith(_ADDS_TO_FIRST))
    note_layer(*args)
    args = (*args[:kept], *(list(map(served, x)) if type(x) is list else served(x) for x in args[kept:]))
    return on_decoded_values(op, *args, **kwargs) if kept or kwargs else op(*args)


def served(argument: Any) -> Any:
    if not isinstance(argument, QuantizedTensor):
        return argument
    # A convolution chooses its kernel, and its output's memory format, by its weight's.
    return plain_as_before(argument) if argument._payload.plain_strides else in_stored_order(argument).dequantize()


def note_layer(*args: Any) -> None:
    for weight in args:
        if not isinstance(weight, QuantizedTensor):
            continue
        weight._note_use()
        own = weight._payload
        is_idle = not weight.requires_grad and own.has_exact_value and not (own.with_residual and own.has_had_gradient)
        if is_idle and weight.format != "fp32" and is_tracked([each for each in args if isinstance(each, Tensor)]):
            warn_once(
                "lowbit finds a frozen weight that holds a master or a residual, at up to 4 more bytes for each value. "
                "Freeze it first and fill it with load_state_dict, or drop those with quantize_(..., residual_bits=0)."
            )


def has_own_rows(weight: Tensor) -> bool:
    """Whether each index of dimension 0 has blocks of its own, so that it can be decoded alone."""
    packed = weight._packed if isinstance(weight, QuantizedTensor) else None
    if packed is None or packed is not weight._payload.packed or (packed.encoding.transposed and weight.dim() < 3):  # type: ignore[attr-defined]
        return False
    return packed.layout.rows == len(weight) > 1 and not compat.is_traced(packed.codes)


def served_rows(weight: Any, indices: Tensor) -> Tensor:
    """Still quantized."""
    rows = weight._payload.rows_at(indices.flatten(), is_exact=False)
    return type(weight)(rows, (*indices.shape, *weight.shape[1:]), weight.dtype)


def embedding(op: compat.Op, table: Tensor, indices: Tensor, *options: Any) -> Tensor:
    """Decodes only the rows that are looked up."""
    if table.dim() == 2 and has_own_rows(table):
        note_layer(table)
        return served(served_rows(table, indices))
    return on_served_values(op, table, indices, *options)


def rearrange(op: compat.Op, source: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """Layers multiply by `cat(weights)` or `weight.mT.contiguous()`. So such a matrix keeps both kinds of value."""
    weights = source if isinstance(source, list | tuple) else [source]
    are_weights = all(isinstance(each, QuantizedWeight) and not isinstance(each, StateDictEntry) for each in weights)
    if not are_weights or not any(each._payload.has_exact_value for each in weights):
        return read_only(op, source, *args, **kwargs)
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in weights))
    exact = op(compat.map_tensors(lambda x: x._exact().float(), source), *args, **kwargs)  # type: ignore[attr-defined]
    if exact.dim() < 2 or not exact.numel():
        return exact.to(dtype)
    values = op(compat.map_tensors(lambda x: x.dequantize(torch.float32), source), *args, **kwargs)  # type: ignore[call-arg]
    return QuantizedWeight._unrounded(values, dtype, torch.empty_like(values).copy_(exact))


def index(op: compat.Op, weight: Any, indices: list[Tensor | None]) -> Tensor:
    """Fused experts are chosen as `weight[expert_ids]`. Only those are copied."""
    chosen = indices[0] if len(indices) == 1 else None
    if chosen is None or chosen.dtype not in (torch.int32, torch.int64) or not (weight.dim() and has_own_rows(weight)):
        return rearrange(op, weight, indices)
    chosen = torch.where(chosen < 0, chosen + len(weight), chosen).to(weight.device)
    weight._note_use()
    if not weight._payload.has_exact_value and weight.dim() < 3:
        return served(served_rows(weight, chosen)).contiguous()
    rows = weight._payload.rows_at(chosen.flatten(), is_exact=True)
    return type(weight)(rows, (*chosen.shape, *weight.shape[1:]), weight.dtype)


def index_select(op: compat.Op, weight: Tensor, dim: int, chosen: Tensor) -> Tensor:
    if dim == 0 and chosen.dim() == 1 and weight.dim() and has_own_rows(weight):
        return index(aten.index.Tensor, weight, [chosen])
    return rearrange(op, weight, dim, chosen)


HANDLERS: dict[compat.Op, Callable[..., Any]] = {
    aten.embedding.default: embedding,
    aten.index.Tensor: index,
    aten.index_select.default: index_select,
    aten.cat.default: rearrange,
    aten.stack.default: rearrange,
}
