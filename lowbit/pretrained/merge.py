"""Merges a LoRA adapter into quantized weights without losing what it has learned."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.formats.noise import noise_key
from lowbit.pretrained.calibrated import add_calibrated
from lowbit.tensor import QuantizedWeight

_MOST_GRAM_BYTES = 1 << 30  # at one time. More layers take more passes over the batches


@torch.no_grad()
def merge_adapter(model: Any, batches: Iterable[Tensor | Mapping[str, Any]]) -> Any:
    """Merge a PEFT model's adapter into its base, in place, and return the base. Its weights keep their format.

    Use it in place of `merge_and_unload()`. It chooses each linear layer's codes so that its outputs on the batches
    stay close to those with the adapter.

    Args:
        model: A PEFT model that is not sharded.
        batches: Some thousands of tokens of training data. Each is a tensor or a dict, as `model(**batch)` takes it.

    Example:
        >>> import peft
        >>> adapted = peft.get_peft_model(lowbit.quantize_(model, "nf4"), peft.LoraConfig(target_modules=["0"]))
        >>> lowbit.merge_adapter(adapted, [torch.randn(512, 256)])[0].weight.format
        'nf4'
    """
    if not hasattr(model, "merge_and_unload"):
        raise TypeError(f"A {type(model).__name__} has no adapter to merge. Pass the result of peft.get_peft_model.")
    compat.require_library("peft", "adapters")
    if any(map(compat.is_dtensor, model.parameters())):
        raise TypeError("A sharded model cannot be merged. Save the adapter, and load it onto a whole base.")
    batches = [batches] if isinstance(batches, Tensor | Mapping) else list(batches)
    if not batches:
        raise ValueError("merge_adapter needs some batches of training data, to see what each layer's inputs are like.")
    layers = {name: each for name, each in model.named_modules() if _is_plain_lora(each)}
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        _grams(model, [], batches)  # a bad batch must raise before anything is changed
        for names in _in_groups(layers):
            for name, gram in zip(names, _grams(model, [layers[name] for name in names], batches)):
                _merge(model, name, layers[name], gram)
    finally:
        for module, mode in modes.items():
            module.training = mode
    return model.merge_and_unload()


def _is_plain_lora(layer: Any) -> bool:
    """PEFT merges any other layer itself."""
    base = getattr(layer, "base_layer", None)
    if not isinstance(base, nn.Linear) or not isinstance(base.weight, QuantizedWeight) or not hasattr(layer, "lora_A"):
        return False
    return not (layer.merged or getattr(layer, "lora_variant", None) or any(getattr(layer, "lora_bias", {}).values()))


def _in_groups(layers: dict[str, Any]) -> Iterator[list[str]]:
    names, size = list[str](), 0
    for name, layer in layers.items():
        names, size = [*names, name], size + 4 * layer.base_layer.in_features**2
        if size >= _MOST_GRAM_BYTES:
            yield names
            names, size = [], 0
    if names:
        yield names


def _grams(model: Any, layers: list[Any], batches: list[Any]) -> list[Tensor]:
    """XᵀX of each layer's inputs."""
    grams = {x: torch.zeros(2 * [x.base_layer.in_features], device=x.base_layer.weight.device) for x in layers}
    device = next(model.parameters()).device

    def observe(layer: nn.Module, args: Any) -> None:
        inputs = args[0].reshape(-1, args[0].shape[-1]).float()
        grams[layer].addmm_(inputs.T, inputs)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(observe))
        for batch in batches:
            if isinstance(batch, Mapping):
                model(**{key: x.to(device) if isinstance(x, Tensor) else x for key, x in batch.items()})
            else:
                model(batch.to(device))
    if not all(gram.isfinite().all() for gram in grams.values()):
        raise ValueError("The batches give NaN or infinity inside the model. Check them, and the adapter.")
    return list(grams.values())


def _merge(model: nn.Module, name: str, layer: Any, gram: Tensor) -> None:
    adapters = [each for each in layer.active_adapters if each in layer.lora_A]
    if adapters:
        parts = (layer.lora_B[x].weight.float() @ layer.lora_A[x].weight.float() * layer.scaling[x] for x in adapters)
        add_calibrated(layer.base_layer.weight, sum(parts, gram.new_zeros(())), gram, noise_key(name))
    parent, _, own = name.rpartition(".")
    setattr(model.get_submodule(parent), own, layer.base_layer)
