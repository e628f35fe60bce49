"""GGUF, the single file that llama.cpp and Ollama serve: its container, its blocks and its models."""

import importlib
import importlib.util
import os
from typing import Any

from torch import nn

ATTRIBUTE = "_lowbit_gguf"  # of a model: the `ModelFile` that it came from


def is_gguf_name(path: Any) -> bool:
    return path is not None and os.fspath(path).lower().endswith(".gguf")


def came_from_gguf(model: nn.Module) -> bool:
    return ATTRIBUTE in vars(model) or is_gguf_name(first_source(model))


def first_source(model: nn.Module) -> str | None:
    """A packed folder, such as a Trainer's checkpoint, names the file that it was first loaded from."""
    return getattr(getattr(vars(model).get("hf_quantizer"), "quantization_config", None), "source", None)


def module(name: str) -> Any:
    """One of this package's, which need the optional `gguf`."""
    if importlib.util.find_spec("gguf") is None:
        raise ImportError('For GGUF files lowbit needs the gguf package. Run: pip install "gguf>=0.18"')
    return importlib.import_module(f"{__name__}.{name}")
