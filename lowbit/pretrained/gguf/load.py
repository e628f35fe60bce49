"""Loads a GGUF file into a transformers model whose layers see the file's own codes and scales."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import cached_file

from lowbit.notices import warn_once
from lowbit.pretrained.gguf import ATTRIBUTE
from lowbit.pretrained.gguf.model_file import ModelFile
from lowbit.pretrained.load import quantizer  # noqa: F401
from lowbit.pretrained.load.config import LowbitConfig
from lowbit.pretrained.load.folder import HUB_OPTIONS
from lowbit.pretrained.methods import replace_method


def load(name: str, format: str | None, model_class: Any, options: dict[str, Any], arguments: dict[str, Any]) -> Any:
    file = _opened(name, arguments.pop("gguf_file", None), {x: arguments.pop(x) for x in HUB_OPTIONS if x in arguments})
    if model_class not in (None, file.model_class) and model_class.__name__ != "AutoModelForCausalLM":
        raise ValueError(
            f"This GGUF file holds a {file.model_class.__name__}, and no other class could be written back."
        )
    if "config" in arguments:
        raise TypeError("load_pretrained takes the config from the GGUF file's metadata. Leave out config.")
    arguments.pop("trust_remote_code", None)  # the file has no code
    dtype = arguments.pop("dtype", None) or arguments.pop("torch_dtype", None)
    dtype = torch.float32 if dtype in (None, "auto") else getattr(torch, dtype) if isinstance(dtype, str) else dtype
    config = copy.deepcopy(file.config)
    config.update({key: arguments.pop(key) for key in list(arguments) if key in vars(config)})

    own = next((file.kind_of(key).lower() for key in reversed(file.places) if file.storage_of(key)), None)
    if options and not (format or own):
        raise ValueError(f"{next(iter(options))} is for weights that are quantized now. Pass format too.")
    ours = LowbitConfig(held, source=file.name, keeps_codes=not format, **options) if (held := format or own) else None
    state = {key: _Unread(file, key, dtype) for key in file.places}
    result = file.model_class.from_pretrained(
        None, config=config, state_dict=state, quantization_config=ours, dtype=dtype, **arguments
    )
    model = result[0] if isinstance(result, tuple) else result
    model.name_or_path = model.config.name_or_path = file.name
    setattr(model, ATTRIBUTE, file)
    replace_method(model, "resize_token_embeddings", resize_token_embeddings)
    return result


def _opened(name: str, gguf_file: str | None, hub_options: dict[str, Any]) -> ModelFile:
    name = os.path.expanduser(name)
    if gguf_file is None and not os.path.isfile(name):
        raise FileNotFoundError(f"There is no file {name}. For the hub, pass the model's name and gguf_file.")
    if gguf_file is None or os.path.isdir(name):
        return ModelFile(Path(name, hub_options.get("subfolder", "") if gguf_file else "", gguf_file or "").absolute())

    def find(part: str) -> Any:
        return cached_file(name, Path(gguf_file).with_name(part).as_posix(), **hub_options)

    return ModelFile(Path(find(Path(gguf_file).name)), find)


def resize_token_embeddings(model: Any, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> Any:
    """Pickles of whole models name this function."""
    before = model.config.vocab_size
    embeddings = type(model).resize_token_embeddings(model, new_num_tokens, *args, **kwargs)
    if model.config.vocab_size != before:
        warn_once(
            f"The vocabulary now has {model.config.vocab_size} tokens, and the GGUF file's has {before}. So lowbit can "
            "no longer write this model back as GGUF. Use the file's own spare tokens, or export another layout."
        )
    return embeddings


class _Unread:
    """transformers reads a state dict's value with `value[...]`, when its turn comes."""

    def __init__(self, file: ModelFile, name: str, dtype: torch.dtype) -> None:
        self._arguments = file, name, dtype

    def __getitem__(self, _: Any) -> Tensor:
        return ModelFile.load(*self._arguments)
