"""Swaps a model's weights for quantized ones, and back."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.formats.catalog import residual_bits_for
from lowbit.formats.noise import noise_key
from lowbit.formats.schemes import WeightFormat
from lowbit.kernels.library.conversions import FLOAT_DTYPES
from lowbit.nn import filters
from lowbit.nn.matmul import choose_products, choose_recorded_products, matmul_of, set_matmul
from lowbit.nn.printing import update_description
from lowbit.nn.state_dicts import update_hooks
from lowbit.notices import warn_once
from lowbit.tensor import access
from lowbit.tensor.all_gather import gather_whole
from lowbit.tensor.quantized import CONTENT_ATTRIBUTES
from lowbit.tensor.transposed import swapped, transposition_of
from lowbit.tensor.weight import QuantizedWeight, checked_storage, plain_as_before

Filter = Callable[[nn.Module, str], bool]


def quantize_weights(
    model: nn.Module,
    format: WeightFormat,
    filter_fn: Filter | None = None,
    seed: int = 0,
    preserve_init: bool = False,
    target: torch.device | None = None,
    matmul: str | None = None,
    matmul_filter_fn: Filter | None = None,
) -> None:
    """`quantize_`, without what it does for other libraries' models."""
    weights = choose_weights(model, filter_fn or filters.matrices, format.codec.bits)
    if not weights:
        raise ValueError(
            "No weight was chosen. By default these are those of linear layers, convolutions and experts, but not of "
            "embeddings and heads. Pass a filter_fn(module, name) that accepts a module with a matrix."
        )
    storages = {name: checked_storage(format, _as_stored(x), f"Weight {name!r}") for name, x in weights.items()}
    if format.has_default_scales:  # a published weight in this format keeps its own kind of scales
        same = (name for name, x in weights.items() if isinstance(x, QuantizedWeight) and x.format == format.name)
        own = {name: access.storage_of(_as_stored(weights[name])) for name in same}
        storages |= {name: storage for name, storage in own.items() if storage.encoding.codec.keeps_scales}

    def quantized(name: str, weight: nn.Parameter) -> Tensor:
        values, key = _as_stored(weight).detach().to(target), noise_key(seed, name)
        new = access.new_weight(
            values, storages[name], key, format.residual_bits, preserve_init and weight.requires_grad
        )
        return swapped(new) if transposition_of(weight) else new

    if target is not None:
        _check_movable(model, target)
    formats = choose_products(model, weights.values(), matmul, matmul_filter_fn)
    _replace(model, weights, quantized, formats)
    if target is not None:
        model.to(target)
    if filter_fn is None:
        _warn_if_most_is_left_out(model)


def dequantize_weights(model: nn.Module, exact: bool = True) -> None:
    weights = {
        name: param for name, param in model.named_parameters() if isinstance(compat.local(param), QuantizedWeight)
    }
    if any(not isinstance(weight, QuantizedWeight) for weight in weights.values()):
        raise TypeError("A sharded model cannot change its weights' type. Use lowbit.full_precision_state_dict().")
    _replace(model, weights, lambda _, weight: plain_as_before(weight, exact), dict.fromkeys(model.modules()))


@torch.no_grad()
def quantize_weights_like(model: nn.Module, other: nn.Module) -> bool:
    """Give each plain weight the format and the product of the one with its name in `other`.

    Returns whether there was any. A sharded weight cannot change its type, and takes the rounded values.
    """
    found = {compat.name_in_base(name): x for name, x in other.named_parameters()}
    pairs = {name: (x, found.get(compat.name_in_base(name))) for name, x in model.named_parameters()}
    weights = {name: own for name, (own, their) in pairs.items() if _can_be_rounded(own, their)}
    sharded = {name: weights.pop(name) for name in list(weights) if compat.is_dtensor(weights[name])}
    for name, weight in sharded.items():
        values, their = compat.gathered(weight), _whole(pairs[name][1])
        if not their.dequantize(values.dtype).to(values.device).equal(values):
            values = access.in_format_of(their, values).dequantize()
        compat.local(weight).copy_(compat.local(compat.placed_like(weight, values)))
    matmuls = {compat.name_in_base(name): matmul for name, x in other.named_modules() if (matmul := matmul_of(x))}
    products = choose_recorded_products(model, matmuls, "") if weights else {}
    _replace(model, weights, lambda name, x: access.in_format_of(_whole(pairs[name][1]), x), products)
    return bool(weights or sharded)


def _whole(weight: Any) -> Any:
    """With its scales. Where it cannot be gathered so, this rank's shard stands for its format."""
    whole = gather_whole(weight) if compat.is_dtensor(weight) else None
    return compat.local(weight) if whole is None else whole


def _can_be_rounded(weight: Tensor, model: Any) -> bool:
    """FP8 parameters are another library's codes."""
    is_plain = type(compat.local(weight)) in (nn.Parameter, Tensor) and weight.dtype in FLOAT_DTYPES
    return is_plain and isinstance(compat.local(model), QuantizedWeight) and weight.shape == model.shape


def loaded_weight(values: Tensor, name: str, format: WeightFormat | None, options: Mapping[str, Any]) -> Tensor:
    """In `format`, or without one in the codes that `values` has. `options` are named as in `quantize_`."""
    storage = checked_storage(format, values, f"Weight {name!r}") if format else access.storage_of(values)
    bits, key = residual_bits_for(storage.encoding.codec, options.get("residual_bits")), options.get("seed", 0)
    return access.new_weight(values, storage, noise_key(key, name), bits, bool(options.get("preserve_init")))


def _as_stored(weight: Tensor) -> Tensor:
    return swapped(weight) if transposition_of(weight) else weight


def _replace(
    model: nn.Module,
    weights: dict[str, nn.Parameter],
    convert: Callable[[str, nn.Parameter], Tensor],
    products: dict[nn.Module, str | None],
) -> None:
    """One weight at a time, so that the model never exists twice."""
    compat.detach_computed_weights(model)
    with compat.without_weak_references(model):
        _check_swappable(model, weights)
        for name, weight in weights.items():
            with torch.inference_mode(weight.is_inference()):
                values = convert(name, weight)
            if values.is_cpu and weight.is_cpu and weight.is_shared():
                values.share_memory_()
            elif values.is_cpu and weight.is_cpu and torch.cuda.is_initialized() and weight.is_pinned():
                values = values.pin_memory()
            compat.swap_in(weight, values, CONTENT_ATTRIBUTES)
    for module, matmul in products.items():
        set_matmul(module, matmul)


def note_new_weights(model: nn.Module, is_quantized: bool) -> None:
    for row in compat.stale_callers() if is_quantized else ():
        warn_once(
            f"lowbit expects {row.module}.{row.function or '*'}, where {row.reason}. This version has none, so that "
            "may go wrong with quantized weights. Upgrade lowbit, or use the version of that library that it names."
        )
    for module in model.modules():
        update_hooks(module, is_quantized)
        update_description(module)


def choose_weights(model: nn.Module, filter_fn: Filter, bits: int) -> dict[str, nn.Parameter]:
    """For a format with codes of that many bits."""
    with filters.looking_at(model, bits):
        chosen = {
            param
            for module_name, module in model.named_modules()
            if filter_fn(module, module_name)
            for name, param in filters.own_weights(module).items()
            if "bias" not in name and (isinstance(param, nn.UninitializedParameter) or param.dim() >= 2)
        }
    return {name: param for name, param in model.named_parameters() if param in chosen}


def _check_movable(model: nn.Module, target: torch.device) -> None:
    for name, param in model.named_parameters():
        if param.device != target and (param.is_meta or param.grad is not None):
            raise ValueError(
                f"{name!r} is on the meta device or has a gradient, so it cannot move to {target}. "
                "Leave out device, or call zero_grad() first."
            )


def _warn_if_most_is_left_out(model: nn.Module) -> None:
    params = {name: param for name, param in model.named_parameters() if not nn.parameter.is_lazy(param)}
    left_out = {name: param.numel() for name, param in params.items() if not isinstance(param, QuantizedWeight)}
    share = sum(left_out.values()) / max(sum(param.numel() for param in params.values()), 1)
    if share > 0.5:
        largest = max(left_out, key=left_out.__getitem__)
        warn_once(
            f"lowbit.quantize_ leaves embeddings, heads and unknown layers plain by default, which is {share:.0%} of "
            f"this model, such as {largest!r}. Pass a filter_fn to convert more."
        )


def _check_swappable(model: nn.Module, weights: dict[str, nn.Parameter]) -> None:
    def address(tensor: Tensor) -> int:
        return 0 if isinstance(tensor, nn.UninitializedParameter) else tensor.data_ptr()

    users = Counter(address(param) for param in model.parameters())
    for name, weight in weights.items():
        if address(weight) and users[address(weight)] > 1:
            raise ValueError(
                f"Weight {name!r} shares memory with another parameter, and converting would untie them. "
                "Tie them by assigning the parameter itself, as in `b.weight = a.weight`."
            )
        if not compat.can_swap(weight):
            raise RuntimeError(
                f"Weight {name!r} is in use by a view, an autograd graph, DistributedDataParallel or torch.compile. "
                "Convert the model before you wrap or compile it, and delete earlier outputs and losses."
            )
