"""Any other operator: decode, run it, and encode whatever its schema says it wrote."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import TRAINED_BITS
from lowbit.tensor.quantized import QuantizedTensor

aten = torch.ops.aten

# These replace values and accumulate nothing, so rounding to nearest loses the least. `_foreach_` forms count too.
_ASSIGNMENTS = {"zero_", "fill_", "eye", "uniform_", "normal_", "bernoulli_"}
# These replace some values. They may follow every step and move a block's scale, so the others need unbiased rounding.
_EDITS = {"masked_fill_", "index_fill_", "clamp_", "clamp_min_", "clamp_max_"}
# Averages and slow weights are made with these.
_BLENDS = {"add_", "sub_", "lerp_"}
# These add up over many steps, with `out=` too. Others get a residual only for a weight that has had a gradient.
_SUMS = ("add", "sub", "lerp", "_fused_")


def name_of(op: compat.Op) -> str:
    return op.overloadpacket.__name__.removeprefix("_foreach_")


def is_tracked(tensors: list[Tensor]) -> bool:
    """Whether autograd records an operation on them, as it does in a layer."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def note_copies(tensors: list[Tensor]) -> None:
    """A frozen weight that is copied from a trainable one or blended with it, as a teacher is, counts as its copy."""
    weights = [each for each in tensors if isinstance(each, QuantizedTensor)]
    for weight in weights:
        weight._note_gradient()
    if weights and weights[0] is tensors[0] and any(each._payload.is_trainable for each in weights[1:]):
        weights[0]._payload.is_copy |= not weights[0]._payload.is_trainable


def read_only(op: compat.Op, /, *args: Any, **kwargs: Any) -> Any:
    return op(*map(_decoded, args), **{name: _decoded(value) for name, value in kwargs.items()})


def _decoded(argument: Any) -> Any:
    if isinstance(argument, QuantizedTensor):
        return argument.dequantize()
    return list(map(_decoded, argument)) if type(argument) in (list, tuple) else argument


def on_decoded_values(op: compat.Op, /, *args: Any, **kwargs: Any) -> Any:
    if op is aten.erfinv_.default:
        raise NotImplementedError(
            "erfinv_ (in trunc_normal_) would blow up rounded values. Initialise a plain tensor, and copy_() it."
        )
    written = compat.tensors_in(compat.written_arguments(op, args, kwargs))
    if not any(isinstance(tensor, QuantizedTensor) for tensor in written) and not _blends_weights(op, args):
        return read_only(op, *args, **kwargs)
    if isinstance(args[0], list | tuple) and len(args[0]) > 1 and op.__name__.startswith(("_foreach_", "_fused_")):
        for own_args, own_kwargs in one_at_a_time(op, args, kwargs):
            on_decoded_values(op, *own_args, **own_kwargs)
        return None
    return _update_in_fp32(op, args, kwargs, written)


def _blends_weights(op: compat.Op, args: Any) -> bool:
    tensors = compat.tensors_in(args) if name_of(op) in _BLENDS else []
    return any(isinstance(x, QuantizedTensor) and x._payload.knows_more for x in tensors) and not is_tracked(tensors)


def widened(tensor: Tensor) -> Tensor:
    """The exact values in at least FP32, with nothing lost to a 16-bit appearance."""
    dtype = torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype
    return (tensor._most_exact() if isinstance(tensor, QuantizedTensor) else tensor).to(dtype)


def _is_stochastic(name: str, tensor: QuantizedTensor) -> bool:
    is_fine = tensor._payload.exact.encoding.codec.bits >= TRAINED_BITS
    return is_fine if name in _EDITS else name not in _ASSIGNMENTS


def _update_in_fp32(op: compat.Op, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
    originals, name = {id(tensor): tensor for tensor in compat.tensors_in((args, kwargs))}, name_of(op)
    first_sums = set()
    if name in _BLENDS:
        note_copies(list(originals.values()))
    for tensor in written:
        if isinstance(tensor, QuantizedTensor):
            is_replacing = name in _ASSIGNMENTS or name in _EDITS
            accumulates = name.startswith(_SUMS) or (tensor._payload.has_had_gradient and not is_replacing)
            if tensor._before_update(accumulates, blends=name in _BLENDS):
                first_sums.add(id(tensor))
    copies = {key: widened(tensor) for key, tensor in originals.items()}
    if op.__name__.startswith("_fused_"):  # these assume that all tensors have the same strides, and do not check
        copies = {key: copy.contiguous() for key, copy in copies.items()}
    if (
        len(originals) == 1
        and isinstance(first := written[0], QuantizedTensor)
        and first._payload.unrounded is not None
    ):
        copies[id(first)] = first._most_exact()  # an initialiser must give what it would on the plain weight
    args, kwargs = compat.map_tensors(lambda tensor: copies[id(tensor)], (args, kwargs))
    result = op(*args, **kwargs)

    for tensor in written:
        if copies[id(tensor)].shape != tensor.shape:
            raise ValueError(f"{op} cannot resize a quantized tensor. Give it one of shape {copies[id(tensor)].shape}.")
    for tensor in written:
        if isinstance(tensor, QuantizedTensor) and id(tensor) in first_sums:
            tensor._write_first_sum(copies[id(tensor)])
        elif isinstance(tensor, QuantizedTensor):
            if name in _ASSIGNMENTS and tensor._window.fills_region:
                tensor._payload.forget_scales(tensor._window.region)
            tensor._write(copies[id(tensor)], _is_stochastic(name, tensor))
        elif copies[id(tensor)] is not tensor:
            tensor.copy_(copies[id(tensor)])
    if result is None:  # autograd counts no write by an operator that returns nothing
        compat.bump_versions(written)
    original_of = {id(copy): originals[key] for key, copy in copies.items()}
    return compat.map_tensors(lambda tensor: original_of.get(id(tensor), tensor), result)


def one_at_a_time(op: compat.Op, args: Any, kwargs: Any) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    """Split the arguments of an operator on lists, so that only one tensor of each list is ever decoded."""
    count = next(len(each) for each in args if isinstance(each, list | tuple))
    names = compat.named_arguments(op, args, {})

    def item(name: str, value: Any, index: int) -> Any:
        has_one_each = name == "scalars" or (isinstance(value, list | tuple) and len(value) == count)
        return value[index : index + 1] if has_one_each else value

    for index in range(count):
        own_args = [item(name, value, index) for name, value in names.items()]
        yield own_args, {name: item(name, value, index) for name, value in kwargs.items()}
