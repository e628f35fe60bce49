"""What the layers below `pretrained/` know of Hugging Face's libraries. It is all by name, so none is imported."""

import functools
import importlib.metadata
from typing import Any

from torch import nn

TRANSPOSED_LINEARS = {("transformers", "Conv1D")}  # layers that compute `x @ weight + bias`, by package and name
TRANSPOSED_EXPERTS = ("Llama4TextExperts",)  # those of transformers that do not say so with `is_transposed`
# Under these PEFT holds the layers that it trains, and those of which it trains a copy that must start equal.
ADAPTER_NAMES = frozenset(["modules_to_save", "lora_A", "lora_B", "original_module", "token_adapter"])
ADAPTER_MARK = "peft_config"  # an attribute of a model that has such layers

# The releases that work, by library and by what lowbit uses it for.
SUPPORTED = {
    ("transformers", "trainers"): ">=5.6,<6",
    ("transformers", "checkpoints"): ">=5.16,<6",
    ("trl", "trainers"): ">=0.24,<2",
    ("peft", "adapters"): ">=0.18,<1",
}


@functools.cache
def require_library(name: str, purpose: str) -> None:
    wanted = SUPPORTED[name, purpose]
    try:
        found = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(f'For {purpose} lowbit needs {name}. Run: pip install "{name}{wanted}"') from None
    from packaging.specifiers import SpecifierSet  # each of those libraries depends on it
    from packaging.version import Version

    if Version(found).base_version not in SpecifierSet(wanted):
        raise ImportError(f'For {purpose} lowbit needs {name}{wanted}, not {found}. Run: pip install "{name}{wanted}"')


def name_in_base(name: str) -> str:
    """A parameter's name as it would be without PEFT's wrappers."""
    return name.removeprefix("base_model.model.").replace(".base_layer", "")


def output_embeddings(module: nn.Module) -> Any:
    """The head of a model of transformers, if it has one."""
    find = getattr(type(module), "get_output_embeddings", None)
    try:
        return find and find(module)
    except (NotImplementedError, AttributeError):  # as some models without a head raise
        return None
