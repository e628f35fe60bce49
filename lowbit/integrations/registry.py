"""Tells the layers below what they have to know about other libraries, by name."""

import functools
import weakref

import torch
from torch import Tensor, nn

from lowbit.insight.report import bytes_of
from lowbit.integrations.load.bitsandbytes import import_layers
from lowbit.integrations.methods import replace_method
from lowbit.integrations.saving import take_over
from lowbit.nn.convert import IMPORTERS, OBSERVERS, dequantize_
from lowbit.nn.filters import ADAPTER_MARKS, ADAPTER_NAMES, HEAD_FINDERS, TRANSPOSED_LINEARS

TRANSPOSED_LINEARS.add(("transformers", "Conv1D"))  # GPT-2's
ADAPTER_NAMES.update(["modules_to_save", "lora_A", "lora_B"])  # PEFT's
ADAPTER_MARKS.add("peft_config")


def _output_embeddings(module: nn.Module) -> nn.Module | None:
    find = getattr(type(module), "get_output_embeddings", None)
    try:
        return find and find(module)
    except (NotImplementedError, AttributeError):  # as some models without a head raise
        return None


HEAD_FINDERS.append(_output_embeddings)


def _tell_peft(model: nn.Module, is_quantized: bool) -> None:
    """`prepare_model_for_kbit_training` casts a model to FP32 and skips checkpointing, unless it knows its quantizer.

    It has no way to register one. This flag, which it reads for HQQ, has that effect and no other.
    """
    if is_quantized and hasattr(model, "gradient_checkpointing_enable"):
        vars(model)["hqq_quantized"] = True
    elif vars(model).get("hqq_quantized") and not is_quantized:
        del vars(model)["hqq_quantized"]


OBSERVERS.append(_tell_peft)

_trained_copies: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # each is a wrapper's `modules_to_save`


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "modules_to_save" and isinstance(child, nn.ModuleDict):
        _trained_copies.add(child)
    elif isinstance(parent, nn.ModuleDict) and parent in _trained_copies and child is not None:
        dequantize_(child)


@functools.cache
def _watch_new_children() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_new_child)


def _keep_trained_copies_plain(model: nn.Module, is_quantized: bool) -> None:
    """PEFT copies the `modules_to_save` in order to train them."""
    if is_quantized:
        _watch_new_children()
        _trained_copies.update(each for name, each in model.named_modules() if name.endswith(".modules_to_save"))


OBSERVERS.append(_keep_trained_copies_plain)


def _footprint(model: nn.Module, return_buffers: bool = True) -> int:
    """`get_memory_footprint` counts each weight by its dtype."""
    return bytes_of([*model.parameters(), *(model.buffers() if return_buffers else ())])


def _keep_footprint_true(model: nn.Module, is_quantized: bool) -> None:
    for module in (each for each in model.modules() if hasattr(type(each), "get_memory_footprint")):
        vars(module).pop("get_memory_footprint", None)
        if is_quantized:
            replace_method(module, "get_memory_footprint", _footprint)


OBSERVERS.append(_keep_footprint_true)


def _unmap_plain_weights(model: nn.Module, is_quantized: bool) -> None:
    """`from_pretrained` leaves weights in a mapped file, all of which stays mapped for as long as one of them does."""
    is_loaded = is_quantized and any(hasattr(type(each), "from_pretrained") for each in model.modules())
    for tensor in (*model.parameters(), *model.buffers()) if is_loaded else ():
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided
        if is_plain and not tensor.untyped_storage().resizable() and not tensor.is_inference():
            tensor.data = tensor.data.clone()


OBSERVERS.append(_unmap_plain_weights)
OBSERVERS.append(take_over)
IMPORTERS.append(import_layers)
