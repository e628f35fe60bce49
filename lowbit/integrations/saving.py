"""`save_pretrained` after `quantize_`. transformers alone would hold all of a file's decoded weights at once."""

import sys
from typing import Any

from torch import nn

from lowbit.integrations.methods import Method, replace_method, replaced
from lowbit.integrations.shards import write_file


def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Pickles of whole models name this function."""
    with replaced(sys.modules["transformers.modeling_utils"], "safe_save_file", write_file):
        return type(model).save_pretrained(model, *args, **kwargs)


def is_streamed(model: nn.Module) -> bool:
    method = vars(model).get("save_pretrained")
    return isinstance(method, Method) and method.function is save_pretrained


def keep_saves_streamed(model: nn.Module, is_quantized: bool) -> None:
    """A quantizer has its own way to save."""
    for module in model.modules():
        is_free = "save_pretrained" not in vars(module) and "hf_quantizer" not in vars(module)
        if is_quantized and is_free and hasattr(type(module), "base_model_prefix"):
            replace_method(module, "save_pretrained", save_pretrained)
        elif not is_quantized and is_streamed(module):
            del module.save_pretrained
