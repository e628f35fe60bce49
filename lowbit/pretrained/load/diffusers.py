"""Loads a model of diffusers one tensor at a time."""

from typing import Any

import torch
from torch import nn

from lowbit.formats.schemes import WeightFormat
from lowbit.nn import convert, filters
from lowbit.pretrained.adapt import adapt
from lowbit.pretrained.load.folder import HUB_OPTIONS
from lowbit.pretrained.load.source import Source
from lowbit.tensor import QuantizedWeight


def load(
    source: Source, format: str | None, model_class: Any, options: dict[str, Any], arguments: dict[str, Any]
) -> Any:
    from accelerate import init_empty_weights

    if format is None and source.layout is None:
        return model_class.from_pretrained(source.name, **arguments)
    dtype = arguments.pop("dtype", None) or arguments.pop("torch_dtype", None) or torch.float32
    device = torch.device(arguments.pop("device_map", "cpu"))
    if unknown := arguments.keys() - {*HUB_OPTIONS}:
        raise TypeError(f"For diffusers, load_pretrained takes dtype, one device and the hub's options, not {unknown}.")
    if not source.headers:
        raise FileNotFoundError(f"{source.name} has no diffusion_pytorch_model.safetensors. Save it as safetensors.")
    with init_empty_weights():
        model = model_class.from_config({key: x for key, x in source.config.items() if key != "quantization_config"})
    keys = {key: key for key in source.names()}
    model._fix_state_dict_keys_on_load(keys)  # old attention layers had other names
    entries = model.state_dict(keep_vars=True)
    if missing := [name for name, each in entries.items() if each.is_meta and name not in keys]:
        raise ValueError(f"{source.name} lacks {missing[0]!r}. Check model_class and subfolder.")

    chosen = WeightFormat(format, options.get("block_size"), options.get("zero_point", False)) if format else None
    wanted = convert.choose_weights(model, filters.matrices, chosen.codec.bits) if chosen else {}
    for name in entries.keys() & keys.keys():
        in_fp32 = not {*name.split(".")}.isdisjoint(model._keep_in_fp32_modules or ())
        tensor = source.take(keys[name], dtype)
        if tensor.shape != entries[name].shape:
            raise ValueError(f"{name!r} has the shape {tuple(tensor.shape)} in the file. Check model_class.")
        tensor = tensor.to(device, (torch.float32 if in_fp32 else dtype) if tensor.is_floating_point() else None)
        if isinstance(tensor, QuantizedWeight) or (name in wanted and not in_fp32):
            tensor = convert.loaded_weight(tensor, name, chosen, options)
        owner, _, own = name.rpartition(".")
        is_parameter = isinstance(entries[name], nn.Parameter)
        setattr(model.get_submodule(owner), own, nn.Parameter(tensor) if is_parameter else tensor)
    if source.layout:
        source.check_unused()
    model.register_to_config(_name_or_path=source.name)
    adapt(model)
    return nn.Module.to(model, device).eval()
