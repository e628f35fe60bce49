"""Hands `from_pretrained` a published folder's weights under their plain names, so that it does all the rest."""

import re
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lowbit.formats.catalog import FORMAT_NAMES
from lowbit.formats.schemes import WeightFormat, storage_for
from lowbit.nn.convert import quantize_weights
from lowbit.notices import warn_once
from lowbit.pretrained.adapt import adapting
from lowbit.pretrained.layouts.interface import refuse
from lowbit.pretrained.load import quantizer  # noqa: F401
from lowbit.pretrained.load.config import LowbitConfig
from lowbit.pretrained.load.source import HUB_OPTIONS, Source
from lowbit.tensor import QuantizedWeight
from lowbit.tensor.matrices import joined

_ARE_FOR_FILES = frozenset(["variant", "use_safetensors"])


def load(
    source: Source,
    format: str | None,
    model_class: Any,
    options: dict[str, Any],
    arguments: dict[str, Any],
    one_by_one: bool,
) -> Any:
    """With `one_by_one`, no file stays mapped while a plain folder is read."""
    model_class = model_class or _class_named_by(source)
    if source.is_packed:
        result = model_class.from_pretrained(source.name, **arguments)
        if format:
            chosen = WeightFormat(format, **{key: value for key, value in options.items() if key != "seed"})
            with adapting(model := result[0] if isinstance(result, tuple) else result):
                quantize_weights(model, chosen, seed=options.get("seed", 0))
        return result
    if source.layout is None and not (one_by_one and source.headers and _ARE_FOR_FILES.isdisjoint(arguments)):
        config = LowbitConfig(format, **options) if format else None
        return model_class.from_pretrained(source.name, quantization_config=config, **arguments)

    hub_options = {key: arguments.pop(key) for key in HUB_OPTIONS if key in arguments}
    trust = {"trust_remote_code": arguments.pop("trust_remote_code", None)}
    dtype = arguments.pop("dtype", None) or arguments.pop("torch_dtype", None)
    if (config := arguments.pop("config", None)) is None:
        config, arguments = transformers.AutoConfig.from_pretrained(
            source.name, return_unused_kwargs=True, **hub_options, **trust, **arguments
        )
        arguments = {key: value for key, value in arguments.items() if key not in ("name_or_path", *HUB_OPTIONS)}
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    if not issubclass(model_class, transformers.PreTrainedModel):
        with torch.device("meta"):
            model_class = type(model_class.from_config(config, **trust))
    dtype = (config.dtype or _dtype_of(source)) if dtype in (None, "auto") else dtype
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    if model_class.can_generate() and "generation_config" not in arguments:
        try:
            arguments["generation_config"] = transformers.GenerationConfig.from_pretrained(source.name, **hub_options)
        except OSError:  # the folder has none
            arguments["generation_config"] = transformers.GenerationConfig.from_model_config(config)

    own = _format_of(source) if source.layout else None
    keeps = format is None or (format == own and not options.get("block_size") and not options.get("zero_point"))
    published: dict[str, Any] = {"source": source.name, "keeps_codes": keeps} if own else {}
    ours = LowbitConfig(held_in, **published, **options) if (held_in := format or own) else None
    state = {name: _Unread(source, name, dtype) for name in (*source.schemes, *source.plain_keys())}
    wants_info = arguments.pop("output_loading_info", False)
    with _KeepingCodes():
        model, info = model_class.from_pretrained(
            None,
            config=config,
            state_dict=state,
            quantization_config=ours,
            dtype=dtype,
            output_loading_info=True,
            **arguments,
        )
    unused = source.schemes.keys() - source.loaded
    if unused and (missing := [name for name in info["missing_keys"] if re.search(r"\.\d+\.", name)]):
        refuse(f"{source.name}, whose {min(unused)!r} the model has no place for, while it lacks {min(missing)!r}")
    model.name_or_path = model.config.name_or_path = source.name
    held = sum(param.numel() for param in model.parameters() if isinstance(param, QuantizedWeight))
    if keeps and held < sum(each.quantized_elements for each in state.values()):
        warn_once(f"transformers rearranges some of {source.name}'s weights, so lowbit holds those in full precision.")
    return (model, info) if wants_info else model


def _class_named_by(source: Source) -> Any:
    if "_diffusers_version" in source.config:
        raise TypeError(f"This is a model of diffusers. Pass model_class=diffusers.{source.config.get('_class_name')}.")
    named = (getattr(transformers, name, None) for name in source.config.get("architectures") or ())
    return next(filter(None, named), transformers.AutoModelForCausalLM)


def _dtype_of(source: Source) -> torch.dtype:
    floats = (each.dtype for each in source.headers.values() if each.is_floating_point() and not source.layout)
    return next(floats, torch.bfloat16)


def _format_of(source: Source) -> str:
    scheme = next(iter(source.schemes.values()))
    return FORMAT_NAMES[storage_for(scheme, (256, 256), (1, 256, 256)).encoding.codec]


class _Unread:
    """transformers reads a state dict's value with `value[...]`, when its turn comes."""

    def __init__(self, source: Source, name: str, dtype: torch.dtype) -> None:
        self._source, self._name, self._dtype, self.quantized_elements = source, name, dtype, 0

    def __getitem__(self, _: Any) -> Tensor:
        tensor = self._source.load(self._name, self._dtype)
        self.quantized_elements = tensor.numel() * isinstance(tensor, QuantizedWeight)
        return tensor


class _KeepingCodes(TorchFunctionMode):
    """transformers fuses experts with `stack` and `cat`, which would decode them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.stack, torch.cat) and all(isinstance(each, QuantizedWeight) for each in args[0]):
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            weights = [each.unsqueeze(dim) for each in args[0]] if function is torch.stack else args[0]
            if (whole := joined(weights, dim % weights[0].dim())) is not None:
                return whole
        return function(*args, **kwargs)
