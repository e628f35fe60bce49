"""A LoRA adapter, which is exported beside its base. Merged into rounded weights, much of it would be lost."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from lowbit import compat

# The folder of the base. Beside the adapter, a server that knows no adapters would serve the base without a word.
BASE = "base"
MERGE = "Merge it with lowbit.merge_adapter(model, batches), and export the result."
_WRAPPING = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|original_module)\.")


class Parts(NamedTuple):
    base: dict[str, Tensor]  # under the names that they have without PEFT
    adapter: dict[str, Tensor]
    replaced: set[str]  # the base's tensors of which the adapter has a copy of its own


def is_adapted(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def take_apart(model: Any, entries: dict[str, Tensor], base_names: Collection[str]) -> Parts:
    compat.require_library("peft", "adapters")
    bare = {name: _WRAPPING.sub("", name) for name in entries}
    base = {bare[name]: tensor for name, tensor in entries.items() if bare[name] in base_names}
    # transformers applies other kinds wrongly, DoRA among them, and overlooks an adapter with another name.
    configs, modules = model.peft_config, list(model.modules())
    is_lora = list(configs) == ["default"] and configs["default"].peft_type == "LORA"
    is_plain = not any(getattr(each, "lora_variant", None) or hasattr(each, "token_adapter") for each in modules)
    if not (is_lora and is_plain and len(base) == len(base_names)):
        raise ValueError(f'Only one plain LoRA adapter, named "default", can be exported beside its base. {MERGE}')
    if any(getattr(module, "merged_adapters", None) for module in modules):
        raise ValueError("The adapter is merged, and would be applied twice. Export the result of merge_and_unload().")
    # PEFT picks from these what it saves, which may include the base's biases.
    adapter = {name: tensor for name, tensor in entries.items() if bare[name] not in base or tensor.dim() < 2}
    return Parts(base, adapter, {bare[name] for name in entries if ".original_module." in name})


def refuse_earlier_adapter(path: str | os.PathLike[str]) -> None:
    if Path(path, "adapter_config.json").exists():
        raise ValueError(f"{path} holds an adapter, which would be applied to this model too. Name another folder.")


def save(model: Any, tensors: dict[str, Tensor], path: Path, base: Path) -> None:
    model.save_pretrained(path, state_dict=tensors, save_embedding_layers=False)
    (path / "README.md").unlink(missing_ok=True)  # PEFT's blank model card would replace the user's
    config = type(model.peft_config["default"]).from_pretrained(path)
    config.base_model_name_or_path, config.revision = os.path.abspath(base), None
    config.init_lora_weights = True  # PiSSA and OLoRA have already taken their share out of this base
    config.save_pretrained(path)


def share_tokenizer(path: Path) -> None:
    """`pipeline` looks for an adapter's tokenizer in the base's folder, and users save it in the adapter's."""
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        with suppress(OSError):  # the base has its own, or the file system has no links
            (path / BASE / name).symlink_to(Path("..", name))
