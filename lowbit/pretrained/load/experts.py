"""Experts that a quantized file has one by one, where the model has one parameter and transformers cannot join them.

Quantizers split Llama 4's and Gemma 4's experts into linear layers. Their plain files have them fused.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit.nn.filters import has_inputs_first
from lowbit.pretrained.load.source import Source

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def stacks_in(source: Source, model: Any) -> dict[str, list[str]]:
    """By the name that each fused tensor would have in the file, the matrices whose rows it holds, in order."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    converters = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightConverter)]
    is_fused = any(name.endswith(".experts.down_proj") for name, _ in model.named_parameters())
    if not is_fused or any("experts.*" in pattern for each in converters for pattern in each.source_patterns):
        return {}
    stacks = defaultdict(list)
    for match in filter(None, map(_EXPERT.fullmatch, source.names())):
        stacks[f"{match[1]}.{'down' if match[3] == 'down' else 'gate_up'}_proj"].append((int(match[2]), match[0]))
    found = {name: [key for _, key in sorted(members)] for name, members in stacks.items()}
    for name, keys in found.items():
        prefix, kinds = name.rpartition(".")[0], ["down"] if name.endswith("down_proj") else ["gate", "up"]
        expected = [f"{prefix}.{number}.{kind}_proj.weight" for number in range(len(keys)) for kind in kinds]
        if missing := set(expected[: len(keys) + len(keys) % len(kinds)]) - set(keys):
            raise ValueError(f"{source.name} lacks {min(missing)!r}. Download it again.")
    return found


def stacked(name: str, matrices: Sequence[Tensor]) -> Tensor:
    """As (experts, outputs, inputs)."""
    if name.endswith("down_proj"):
        return torch.stack(list(matrices))
    return torch.cat([torch.stack(list(matrices[first::2])) for first in (0, 1)], dim=1)


def have_inputs_first(model: Any) -> bool:
    return any(has_inputs_first(module) for name, module in model.named_modules() if name.endswith(".experts"))
