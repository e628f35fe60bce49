"""What has to change in another library's model when its weights become quantized, or plain again."""

import copy
import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.insight.report import bytes_of
from lowbit.nn.convert import dequantize_weights, note_new_weights
from lowbit.nn.matmul import matmul_of
from lowbit.pretrained import peft_merge, resuming, save_pretrained
from lowbit.pretrained.methods import replace_method
from lowbit.tensor import QuantizedWeight
from lowbit.tensor.ops.layers import served


@contextmanager
def adapting(model: nn.Module) -> Iterator[None]:
    """Around a conversion. After an interrupt too, the weights that were converted must still save and load."""
    if any(hasattr(module, compat.ADAPTER_MARK) for module in model.modules()):
        compat.require_library("peft", "adapters")
    untrained = list(_untrained_dora_magnitudes(model))
    try:
        yield
    finally:
        adapt(model)
    for layer, magnitudes in untrained:  # or the adapter would change the model before any training
        magnitudes.data.copy_(_row_norms(layer, magnitudes))


def _untrained_dora_magnitudes(model: nn.Module) -> Iterator[tuple[nn.Module, Tensor]]:
    """With their layer. They are the norms of its base, and its low-rank update is zero."""
    layers: list[Any] = [each for each in model.modules() if getattr(each, "lora_magnitude_vector", None)]
    for layer in layers:
        base = getattr(layer.get_base_layer(), "weight", None)
        if base is None or not base.is_floating_point() or base.is_meta or compat.is_dtensor(base):
            continue
        for adapter, dora in layer.lora_magnitude_vector.items():
            is_new = not layer.get_delta_weight(adapter).any()
            if is_new and dora.weight.allclose(_row_norms(layer, dora.weight), rtol=2**-7):
                yield layer, dora.weight


@torch.no_grad()
def _row_norms(layer: Any, like: Tensor) -> Tensor:
    base = layer.get_base_layer()
    weight = served(base.weight).float()
    weight = weight.T if getattr(layer, "fan_in_fan_out", False) or isinstance(base, nn.Embedding) else weight
    return weight.flatten(1).norm(dim=1).view_as(like).to(like)


def adapt(model: nn.Module) -> None:
    is_quantized = any(isinstance(compat.local(param), QuantizedWeight) for param in model.parameters())
    note_new_weights(model, is_quantized)
    _tell_peft(model, is_quantized)
    _keep_footprint_true(model, is_quantized)
    _keep_config_true(model, is_quantized)
    save_pretrained.take_over(model, is_quantized)
    for module in model.modules():
        peft_merge.watch(module, is_quantized)
    if is_quantized:
        resuming.wrap_libraries()
        _keep_trained_copies_plain(model)
        _unmap_plain_weights(model)


def _keep_config_true(model: nn.Module, is_quantized: bool) -> None:
    """A `LowbitConfig` is saved with the weights, so it has to follow a later `quantize_` or `dequantize_`."""
    modules: list[Any] = list(filter(save_pretrained.is_packed, model.modules()))
    for module in modules:
        config = copy.copy(module.hf_quantizer.quantization_config)  # the original is the user's
        by_module = {name: matmul for name, x in module.named_modules() if (matmul := matmul_of(x))}
        config.matmul_by_module, config.matmul = by_module or None, next(iter(by_module.values()), None)
        module.hf_quantizer.quantization_config = module.config.quantization_config = config
        if not is_quantized:
            module.hf_quantizer.remove_quantization_config(module)


def _tell_peft(model: nn.Module, is_quantized: bool) -> None:
    """`prepare_model_for_kbit_training` casts a model to FP32 and skips checkpointing, unless it knows its quantizer.

    It has no way to register one. This flag, which it reads for HQQ, has that effect and no other.
    """
    if is_quantized and hasattr(model, "gradient_checkpointing_enable"):
        vars(model)["hqq_quantized"] = True
    elif vars(model).get("hqq_quantized") and not is_quantized:
        del vars(model)["hqq_quantized"]


_trained_copies: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # each is a wrapper's `modules_to_save`


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "modules_to_save" and isinstance(child, nn.ModuleDict):
        _trained_copies.add(child)
    elif isinstance(parent, nn.ModuleDict) and parent in _trained_copies and child is not None:
        dequantize_weights(child)
        adapt(child)


@functools.cache
def _watch_new_children() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_new_child)


def _keep_trained_copies_plain(model: nn.Module) -> None:
    """PEFT copies the `modules_to_save` in order to train them."""
    _watch_new_children()
    _trained_copies.update(each for name, each in model.named_modules() if name.endswith(".modules_to_save"))


def _footprint(model: nn.Module, return_buffers: bool = True) -> int:
    """`get_memory_footprint` counts each weight by its dtype. Pickles of whole models name this function."""
    return bytes_of([*model.parameters(), *(model.buffers() if return_buffers else ())])


def _keep_footprint_true(model: nn.Module, is_quantized: bool) -> None:
    for module in (each for each in model.modules() if hasattr(type(each), "get_memory_footprint")):
        vars(module).pop("get_memory_footprint", None)
        if is_quantized:
            replace_method(module, "get_memory_footprint", _footprint)


def _unmap_plain_weights(model: nn.Module) -> None:
    """`from_pretrained` leaves weights in a mapped file, all of which stays mapped for as long as one of them does."""
    is_loaded = any(hasattr(type(each), "from_pretrained") for each in model.modules())
    for tensor in (*model.parameters(), *model.buffers()) if is_loaded else ():
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided
        if is_plain and not tensor.untyped_storage().resizable() and not tensor.is_inference():
            tensor.data = tensor.data.clone()
