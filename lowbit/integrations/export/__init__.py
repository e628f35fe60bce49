"""Folders that other libraries load without lowbit."""

import os

from torch import nn

from lowbit.checkpoint.run import Optimizers
from lowbit.integrations.export.report import ExportReport


def export_pretrained(
    model: nn.Module, path: str | os.PathLike[str], layout: str, optimizer: Optimizers = None
) -> ExportReport:
    """Write a folder that transformers loads without lowbit, and return a report of what was rounded.

    A weight whose blocks the layout can hold is written exactly. Any other is rounded once, with a warning.

    Args:
        model: A transformers model with quantized weights. Call this on every rank. In NF4, a PEFT model is written
            as an adapter with its base in a subfolder, since merging it into rounded weights would lose much of it.
        path: The folder.
        layout: "bitsandbytes" holds NF4. "compressed-tensors" holds FP8 for a dense FP8 model, and otherwise int8.
        optimizer: One optimizer or a list. Where it has master weights, those are what is rounded.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> config = LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=128, num_hidden_layers=1)
        >>> llama = lowbit.quantize_(LlamaForCausalLM(config), "nf4")
        >>> lowbit.export_pretrained(llama, "export", "bitsandbytes").largest_error
        0.0
    """
    from lowbit.integrations.export.folder import export  # transformers is optional

    return export(model, path, layout, optimizer)
