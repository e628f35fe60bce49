"""Swaps a model's weights for quantized ones, and back."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.formats.catalog import residual_bits_for
from lowbit.formats.noise import noise_key
from lowbit.formats.schemes import BlockSize, WeightFormat
from lowbit.nn import filters
from lowbit.nn.matmul import check_matmul, choose_products, set_matmul
from lowbit.nn.printing import update_description
from lowbit.nn.state_dicts import update_hooks
from lowbit.notices import warn_once
from lowbit.tensor import access
from lowbit.tensor.quantized import CONTENT_ATTRIBUTES
from lowbit.tensor.transposed import swapped, transposition_of
from lowbit.tensor.weight import QuantizedWeight, checked_storage, plain_as_before

Model = TypeVar("Model", bound=nn.Module)

_FORMATS_BY_TORCHAO_NAME = {"nf4": "nf4", "fp4": "fp4", "int4": "int4", "float8": "fp8", "fp8": "fp8"}

# Each is called with a module, and whether there are quantized weights in it, after they have changed.
OBSERVERS: list[Callable[[nn.Module, bool], None]] = []
# Each turns the layers that another library has quantized into lowbit's.
IMPORTERS: list[Callable[[nn.Module], None]] = []


def quantize_(
    model: Model,
    format: str,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
    *,
    block_size: BlockSize = None,
    zero_point: bool = False,
    residual_bits: int | None = None,
    preserve_init: bool = False,
    seed: int = 0,
    device: torch.device | str | int | None = None,
    matmul: str | None = None,
    matmul_filter_fn: Callable[[nn.Module, str], bool] | None = None,
) -> Model:
    """Store a model's weights in low bit, in place, and return the model.

    Each parameter stays the same object, so ties hold and an existing optimizer follows.

    Args:
        model: The module, before it is sharded, wrapped or compiled.
        format: "int12", "int8", "fp8", "mxfp8", "int4", "mxfp4", "nvfp4", "nf4", "fp4" or "bnb-fp4".
        filter_fn: `filter_fn(module, name)` chooses modules, by default `lowbit.filters.matrices`. Their own
            parameters of two or more dimensions are converted, biases excepted.
        block_size: How many weights share a scale: a power of two from 16 to 4096. int4, int8 and fp8 also take
            "row", "tensor", or a tile such as (128, 128).
        zero_point: Give int4 or int8 a zero point beside each scale.
        residual_bits: 0, 4 or 8 more bits for each weight, in which small updates add up. None makes 12 in all.
            Layers do not see them, and a weight gets them only at its first update.
        preserve_init: Keep the unrounded values on the CPU, until an optimizer takes them as its master weights.
        seed: Selects the noise with which stock optimizers' updates are rounded.
        device: Move the model there. Each chosen weight goes alone, so the device never holds them all in full.
        matmul: "int8" or "fp8" runs the chosen linear layers' products on 8-bit operands.
        matmul_filter_fn: Chooses among those layers. The others keep the ordinary product.

    Example:
        >>> lowbit.quantize_(model, "int8")[0].weight.format
        'int8'
    """
    _refuse_torchao_config(format)
    chosen = WeightFormat(format, block_size, zero_point)
    bits = residual_bits_for(chosen.codec, residual_bits)
    check_matmul(matmul)
    if matmul_filter_fn and not matmul:
        raise ValueError("matmul_filter_fn chooses layers for matmul. Pass matmul='int8' or 'fp8' too.")
    target = None if device is None else torch.empty(0, device=device).device
    for importer in IMPORTERS:
        importer(model)
    weights = choose_weights(model, filter_fn or filters.matrices, chosen.codec.bits)
    if not weights:
        raise ValueError(
            "No weight was chosen. By default these are those of linear layers, convolutions and experts, but not of "
            "embeddings and heads. Pass a filter_fn(module, name) that accepts a module with a matrix."
        )
    storages = {name: checked_storage(chosen, _as_stored(x), f"Weight {name!r}") for name, x in weights.items()}
    if block_size is None and not zero_point:  # a published weight in this format keeps its own kind of scales
        same = (name for name, x in weights.items() if isinstance(x, QuantizedWeight) and x.format == format)
        own = {name: access.storage_of(_as_stored(weights[name])) for name in same}
        storages |= {name: storage for name, storage in own.items() if storage.encoding.codec.keeps_scales}

    def quantized(name: str, weight: nn.Parameter) -> Tensor:
        values, key = _as_stored(weight).detach().to(target), noise_key(seed, name)
        new = access.new_weight(values, storages[name], key, bits, preserve_init and weight.requires_grad)
        return swapped(new) if transposition_of(weight) else new

    if target is not None:
        _check_movable(model, target)
    formats = choose_products(model, weights.values(), matmul, matmul_filter_fn)
    _replace(model, weights, quantized, formats)
    if target is not None:
        model.to(target)
    if filter_fn is None:
        _warn_if_most_is_left_out(model)
    return model


def dequantize_(model: Model, *, exact: bool = True) -> Model:
    """Make every quantized weight a plain parameter again, in place, and return the model.

    Args:
        model: A module that is not sharded.
        exact: Keep all that the weights have learned, from their residuals or masters. False gives the values that
            the layers saw, so that the model's outputs stay as they are.

    Example:
        >>> type(lowbit.dequantize_(lowbit.quantize_(model, "int8"))[0].weight).__name__
        'Parameter'
    """
    weights = {
        name: param for name, param in model.named_parameters() if isinstance(compat.local(param), QuantizedWeight)
    }
    if any(not isinstance(weight, QuantizedWeight) for weight in weights.values()):
        raise TypeError("A sharded model cannot change its weights' type. Use lowbit.full_precision_state_dict().")
    _replace(model, weights, lambda _, weight: plain_as_before(weight, exact), dict.fromkeys(model.modules()))
    return model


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
        try:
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
        finally:  # after an interrupt, the weights that were converted must still save and load
            note_new_weights(model)


def note_new_weights(model: nn.Module) -> None:
    is_quantized = any(isinstance(param, QuantizedWeight) for param in model.parameters())
    for row in compat.stale_callers() if is_quantized else ():
        warn_once(
            f"lowbit expects {row.module}.{row.function or '*'}, where {row.reason}. This version has none, so that "
            "may go wrong with quantized weights. Upgrade lowbit, or use the version of that library that it names."
        )
    for module in model.modules():
        update_hooks(module, is_quantized)
        update_description(module)
    for observer in OBSERVERS:
        observer(model, is_quantized)


def choose_weights(model: nn.Module, filter_fn: Callable[[nn.Module, str], bool], bits: int) -> dict[str, nn.Parameter]:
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


def _refuse_torchao_config(format: object) -> None:
    """torchao's `quantize_` takes a config where lowbit's takes a format."""
    if type(format).__module__.partition(".")[0] == "torchao":
        name = type(format).__name__
        hints = [word for hint, word in _FORMATS_BY_TORCHAO_NAME.items() if hint in name.lower()]
        raise TypeError(f"{name} is torchao's config. Pass lowbit's format in its place: {[*hints, 'int8'][0]!r}.")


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
