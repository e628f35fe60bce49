"""Turns the layers of a live bitsandbytes model into `nn.Linear`, with the same codes and scales."""

from typing import Any

from torch import nn

from lowbit.pretrained.adapt import adapt
from lowbit.pretrained.layouts.bitsandbytes import BitsAndBytes
from lowbit.pretrained.layouts.interface import refuse
from lowbit.pretrained.save_pretrained import FROM_BITSANDBYTES
from lowbit.tensor import QuantizedWeight
from lowbit.tensor.matrices import as_weight


def import_layers(model: nn.Module) -> None:
    modules: list[Any] = list(model.modules())
    layers = [each for each in modules if _is(each, "Linear4bit") and each.weight.quant_state]
    if any(_is(each, "Linear8bitLt") for each in model.modules()):
        refuse("bitsandbytes' LLM.int8")
    for layer in layers:
        weight = _weight_of(layer)
        is_trained = not any(hasattr(each, "peft_config") for each in (model, *model.children()))
        layer.__class__, layer.weight = nn.Linear, nn.Parameter(weight, is_trained)
        vars(layer).pop("quant_state", None)
    for module in model.modules() if layers else ():
        if quantizer := vars(module).get("hf_quantizer"):
            vars(module.config).pop("quantization_config", None)
            for name in ("hf_quantizer", "quantization_method", "is_loaded_in_4bit", "is_4bit_serializable"):
                vars(module).pop(name, None)
            vars(module).update({"is_quantized": False, FROM_BITSANDBYTES: bool(quantizer)})
    if layers:
        adapt(model)


def _is(module: nn.Module, name: str) -> bool:
    return any(cls.__name__ == name and cls.__module__.startswith("bitsandbytes.") for cls in type(module).__mro__)


def _weight_of(layer: Any) -> QuantizedWeight:
    parts = {key.removeprefix("weight"): x.cpu() for key, x in layer.state_dict().items() if key.startswith("weight")}
    weight: Any = as_weight(*BitsAndBytes().read(parts, ""), layer.weight.quant_state.dtype)
    return weight.to(layer.weight.device)
