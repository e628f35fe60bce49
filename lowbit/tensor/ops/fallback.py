"""Any other operator: decode, run it, and encode whatever its schema says it wrote."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.tensor.masters import master_part
from lowbit.tensor.quantized import QuantizedTensor

aten = torch.ops.aten

# These replace values and accumulate nothing, so rounding to nearest loses the least. `_foreach_` forms count too.
_ASSIGNMENTS = {"zero_", "fill_", "masked_fill_", "index_fill_", "clamp_", "clamp_min_", "clamp_max_", "eye"}
_ASSIGNMENTS |= {"uniform_", "normal_", "bernoulli_"}
# These add up, as the updates of an optimizer or an average do.
_ARITHMETIC = {"add_", "sub_", "mul_", "div_", "neg_", "lerp_", "addcmul_", "addcdiv_", "addmm_", "addr_"}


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
    if not any(isinstance(tensor, QuantizedTensor) for tensor in written):
        return read_only(op, *args, **kwargs)
    if isinstance(args[0], list | tuple) and len(args[0]) > 1 and op.__name__.startswith(("_foreach_", "_fused_")):
        for own_args, own_kwargs in one_at_a_time(op, args, kwargs):
            on_decoded_values(op, *own_args, **own_kwargs)
        return None
    return _update_in_fp32(op, args, kwargs, written)


def widened(tensor: Tensor) -> Tensor:
    """The values in at least FP32, with nothing lost to a 16-bit appearance."""
    dtype = torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype
    return tensor.dequantize(dtype) if isinstance(tensor, QuantizedTensor) else tensor.to(dtype)


def _update_in_fp32(op: compat.Op, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
    originals = {id(tensor): tensor for tensor in compat.tensors_in((args, kwargs))}
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    is_arithmetic = name in _ARITHMETIC
    masters = {key: part for key, tensor in originals.items() if is_arithmetic and (part := master_part(tensor))}
    copies = {key: masters[key].read() if key in masters else widened(tensor) for key, tensor in originals.items()}
    if op.__name__.startswith("_fused_"):  # these assume that all tensors have the same strides, and do not check
        copies = {key: copy.contiguous() for key, copy in copies.items()}
    for tensor in written:
        if isinstance(tensor, QuantizedTensor):
            tensor._before_update()
            if is_arithmetic:
                tensor._warn_if_average()
            if tensor._payload.initial is not None:  # an initialiser must give what it would on the plain weight
                exact = tensor._most_exact()
                copies[id(tensor)] = exact if len(originals) == 1 else widened(exact)
    args, kwargs = compat.map_tensors(lambda tensor: copies[id(tensor)], (args, kwargs))
    result = op(*args, **kwargs)

    for tensor in written:
        if copies[id(tensor)].shape != tensor.shape:
            raise ValueError(f"{op} cannot resize a quantized tensor. Give it one of shape {copies[id(tensor)].shape}.")
    for tensor in written:
        if id(tensor) in masters:
            masters[id(tensor)].write(copies[id(tensor)])
        elif isinstance(tensor, QuantizedTensor):
            tensor._write(copies[id(tensor)], stochastic=name not in _ASSIGNMENTS)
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
