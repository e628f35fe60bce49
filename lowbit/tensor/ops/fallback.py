"""Any other operator: decode the exact values, run it, and encode whatever its schema says it wrote."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import TRAINED_BITS
from lowbit.tensor import writes
from lowbit.tensor.quantized import QuantizedTensor, plain, widened

aten = torch.ops.aten

# These replace values and accumulate nothing, so rounding to nearest loses the least. `_foreach_` forms count too.
_ASSIGNMENTS = {"zero_", "fill_", "eye", "uniform_", "normal_", "bernoulli_"}
# These replace some values. They may follow every step and move a block's scale, so the others need unbiased rounding.
_EDITS = {"masked_fill_", "index_fill_", "clamp_", "clamp_min_", "clamp_max_"}


def name_of(op: compat.Op) -> str:
    return op.overloadpacket.__name__.removeprefix("_foreach_")


def is_tracked(tensors: list[Tensor]) -> bool:
    """Whether autograd records an operation on them, as it does in a layer."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def read_only(op: compat.Op, /, *args: Any, **kwargs: Any) -> Any:
    return op(*map(_decoded, args), **{name: _decoded(value) for name, value in kwargs.items()})


def _decoded(argument: Any) -> Any:
    if isinstance(argument, QuantizedTensor):
        argument._note_use()
        return plain(argument)
    return list(map(_decoded, argument)) if type(argument) in (list, tuple) else argument


def on_decoded_values(op: compat.Op, /, *args: Any, **kwargs: Any) -> Any:
    if op is aten.erfinv_.default:
        raise NotImplementedError(
            "erfinv_ (in trunc_normal_) would blow up rounded values. Initialise a plain tensor, and copy_() it."
        )
    written = compat.tensors_in(compat.written_arguments(op, args, kwargs)) if compat.may_write(op) else []
    if not any(isinstance(tensor, QuantizedTensor) for tensor in written) and not (written and _reads_exact(args)):
        return read_only(op, *args, **kwargs)
    if isinstance(args[0], list | tuple) and len(args[0]) > 1 and op.__name__.startswith(("_foreach_", "_fused_")):
        for own_args, own_kwargs in one_at_a_time(op, args, kwargs):
            on_decoded_values(op, *own_args, **own_kwargs)
        return None
    return _update_in_fp32(op, args, kwargs, written)


def _reads_exact(args: Any) -> bool:
    """Then an FP32 target, such as a plain average, must get more than a weight's 16-bit appearance."""
    return any(isinstance(x, QuantizedTensor) and x._payload.has_exact_value for x in compat.tensors_in(args))


def _update_in_fp32(op: compat.Op, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
    originals, name = {id(tensor): tensor for tensor in compat.tensors_in((args, kwargs))}, name_of(op)
    for tensor in written:
        if isinstance(tensor, QuantizedTensor) and name not in _ASSIGNMENTS:
            tensor._note_use()
            writes.before_update(tensor._payload)
    copies = {key: widened(tensor) for key, tensor in originals.items()}
    if op.__name__.startswith("_fused_"):  # these assume that all tensors have the same strides, and do not check
        copies = {key: copy.contiguous() for key, copy in copies.items()}
    if len(originals) == 1 and isinstance(first := written[0], QuantizedTensor) and first._payload.master is not None:
        copies[id(first)] = first._exact()  # with preserve_init, an initialiser gives what it would on the plain weight
    args, kwargs = compat.map_tensors(lambda tensor: copies[id(tensor)], (args, kwargs))
    result = op(*args, **kwargs)

    for tensor in written:
        if copies[id(tensor)].shape != tensor.shape:
            raise ValueError(f"{op} cannot resize a quantized tensor. Give it one of shape {copies[id(tensor)].shape}.")
    for tensor in written:
        if isinstance(tensor, QuantizedTensor) and name in _ASSIGNMENTS:
            if tensor._window.fills_region:
                tensor._payload.forget_scales(tensor._window.region)
            tensor._write(copies[id(tensor)], stochastic=False)
        elif isinstance(tensor, QuantizedTensor):
            is_fine = tensor._payload.exact.encoding.codec.bits >= TRAINED_BITS
            tensor._update(copies[id(tensor)], stochastic=is_fine or name not in _EDITS)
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
