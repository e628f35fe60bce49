"""`quantize_` and `dequantize_`, for a model of any library."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from lowbit.formats.schemes import BlockSize, WeightFormat
from lowbit.nn.convert import dequantize_weights, quantize_weights, quantize_weights_like
from lowbit.nn.matmul import check_matmul
from lowbit.pretrained.adapt import adapting
from lowbit.pretrained.load.live_layers import import_layers

Model = TypeVar("Model", bound=nn.Module)

_FORMATS_BY_TORCHAO_NAME = {"nf4": "nf4", "fp4": "fp4", "int4": "int4", "float8": "fp8", "fp8": "fp8"}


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
    chosen = WeightFormat(format, block_size, zero_point, residual_bits)
    check_matmul(matmul)
    if matmul_filter_fn and not matmul:
        raise ValueError("matmul_filter_fn chooses layers for matmul. Pass matmul='int8' or 'fp8' too.")
    target = None if device is None else torch.empty(0, device=device).device
    import_layers(model)
    with adapting(model):
        quantize_weights(model, chosen, filter_fn, seed, preserve_init, target, matmul, matmul_filter_fn)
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
    with adapting(model):
        dequantize_weights(model, exact)
    return model


def _refuse_torchao_config(format: object) -> None:
    """torchao's `quantize_` takes a config where lowbit's takes a format."""
    if type(format).__module__.partition(".")[0] == "torchao":
        name = type(format).__name__
        hints = [word for hint, word in _FORMATS_BY_TORCHAO_NAME.items() if hint in name.lower()]
        raise TypeError(f"{name} is torchao's config. Pass lowbit's format in its place: {[*hints, 'int8'][0]!r}.")


def quantize_like_(reference: nn.Module, model: nn.Module) -> bool:
    """Round a reference model as the trained one is rounded, whoever did that. Returns whether anything changed."""
    with adapting(reference):
        return quantize_weights_like(reference, model)
