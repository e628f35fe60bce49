"""Hands `from_pretrained` a published folder's weights under their plain names, so that it does all the rest."""

import copy
import re
from collections.abc import Sequence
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
from lowbit.pretrained.load import experts, quantizer  # noqa: F401
from lowbit.pretrained.load.config import LowbitConfig
from lowbit.pretrained.load.folder import HUB_OPTIONS
from lowbit.pretrained.load.source import Source
from lowbit.tensor import QuantizedWeight
from lowbit.tensor.matrices import joined, with_codes_transposed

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
    model_class = model_class or class_named_by(source.config)
    if not issubclass(model_class, transformers.PreTrainedModel):
        arguments.setdefault("trust_remote_code", False)  # or an auto class would ask on standard input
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
    trust = {"trust_remote_code": bool(arguments.pop("trust_remote_code", False))}
    dtype = arguments.pop("dtype", None) or arguments.pop("torch_dtype", None)
    if (config := arguments.pop("config", None)) is None:
        config, arguments = config_class_for(source.config, model_class, **trust).from_pretrained(
            source.name, return_unused_kwargs=True, **hub_options, **trust, **arguments
        )
        arguments = {key: x for key, x in arguments.items() if key not in ("name_or_path", *trust, *HUB_OPTIONS)}
    for each in (config, config.get_text_config(decoder=True)):
        for key in ("quantization_config", "compression_config", "transformers_weights"):
            vars(each).pop(key, None)
    skeleton = on_meta_device(model_class, config, **trust)
    model_class, dtype = type(skeleton), dtype or config.dtype
    config = config if type(skeleton.config) is type(config) else config.get_text_config(decoder=True)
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
    stacks, is_transposed = experts.stacks_in(source, skeleton), experts.have_inputs_first(skeleton)
    in_stacks = {key for keys in stacks.values() for key in keys}
    state = {name: _Unread(source, name, dtype) for name in source.names() if name not in in_stacks}
    state |= {name: _Unread(source, name, dtype, keys, is_transposed) for name, keys in stacks.items()}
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
    if source.layout:
        _check_complete(source, type(model).__name__, info)
    model.name_or_path = model.config.name_or_path = source.name
    held = sum(param.numel() for param in model.parameters() if isinstance(param, QuantizedWeight))
    if keeps and held < sum(each.quantized_elements for each in state.values()):
        warn_once(f"transformers rearranges some of {source.name}'s weights, so lowbit holds those in full precision.")
    return (model, info) if wants_info else model


def config_class_for(content: dict[str, Any], model_class: Any, trust_remote_code: bool) -> Any:
    """Kimi K2 has a `model_type` of its own, and DeepSeek-V3's class."""
    is_known = trust_remote_code or content.get("model_type") in transformers.CONFIG_MAPPING
    return transformers.AutoConfig if is_known else getattr(model_class, "config_class", transformers.AutoConfig)


def on_meta_device(model_class: Any, config: Any, trust_remote_code: bool) -> Any:
    """A text model's class takes the text part of a multimodal config."""
    config = copy.deepcopy(config)
    with torch.device("meta"):
        if not issubclass(model_class, transformers.PreTrainedModel):
            return model_class.from_config(config, trust_remote_code=trust_remote_code)
        text = config.get_text_config(decoder=True)
        return model_class(text if type(text) is model_class.config_class else config)


def _check_complete(source: Source, class_name: str, info: dict[str, Any]) -> None:
    """Only another class's own head may start from random values."""
    source.loaded -= set(info["unexpected_keys"])
    is_own_class = class_name in (source.config.get("architectures") or ())
    if missing := [name for name in info["missing_keys"] if is_own_class or re.search(r"\.\d+\.", name)]:
        if unused := source.schemes.keys() - source.loaded:
            refuse(f"{source.name}, whose {min(unused)!r} the model has no place for, while it lacks {min(missing)!r}")
        raise ValueError(f"{source.name} lacks {min(missing)!r}. Download it again, or check model_class.")
    source.check_unused()


def class_named_by(config: dict[str, Any]) -> Any:
    if "_diffusers_version" in config:
        raise TypeError(f"This is a model of diffusers. Pass model_class=diffusers.{config.get('_class_name')}.")
    named = (getattr(transformers, name, None) for name in config.get("architectures") or ())
    found = next(filter(None, named), None)
    if found or "auto_map" not in config or config.get("model_type") not in transformers.CONFIG_MAPPING:
        return found or transformers.AutoModelForCausalLM
    # Kimi K2.5 names its own code's class, which transformers has under another name.
    is_multimodal = "text_config" in config
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def _dtype_of(source: Source) -> torch.dtype:
    floats = (each.dtype for each in source.headers.values() if each.is_floating_point() and not source.layout)
    return next(floats, torch.bfloat16)


def _format_of(source: Source) -> str:
    scheme = next(iter(source.schemes.values()))
    return FORMAT_NAMES[storage_for(scheme, (256, 256), (1, 256, 256)).encoding.codec]


class _Unread:
    """transformers reads a state dict's value with `value[...]`, when its turn comes."""

    def __init__(
        self, source: Source, name: str, dtype: torch.dtype, members: Sequence[str] = (), is_transposed: bool = False
    ) -> None:
        self._source, self._name, self._dtype, self.quantized_elements = source, name, dtype, 0
        self._members, self._is_transposed = members, is_transposed

    def __getitem__(self, _: Any) -> Tensor:
        parts = [self._source.take(name, self._dtype) for name in self._members or [self._name]]
        self.quantized_elements = sum(each.numel() for each in parts if isinstance(each, QuantizedWeight))
        if not self._members:
            return parts[0]
        with _KeepingCodes():  # transformers may read in another thread
            stack = experts.stacked(self._name, parts)
        # The quantizer takes a quantized weight as (outputs, inputs).
        return stack.mT.contiguous() if self._is_transposed and not isinstance(stack, QuantizedWeight) else stack


class _KeepingCodes(TorchFunctionMode):
    """transformers fuses experts with `stack` and `cat`, and transposes some, which would decode them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.stack, torch.cat) and all(isinstance(each, QuantizedWeight) for each in args[0]):
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            weights = [each.unsqueeze(dim) for each in args[0]] if function is torch.stack else args[0]
            if (whole := joined(weights, dim % weights[0].dim())) is not None:
                return whole
        if function is torch.transpose and isinstance(args[0], QuantizedWeight) and args[0].dim() == 3:
            dims = {dim % 3 for dim in (*args[1:], *kwargs.values())}
            if dims == {1, 2} and (whole := with_codes_transposed(args[0])) is not None:
                return whole
        return function(*args, **kwargs)
