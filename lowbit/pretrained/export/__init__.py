"""Folders that other libraries load without lowbit."""

import os

from torch import nn

from lowbit.checkpoint.run_parts import Optimizers
from lowbit.pretrained.export.summary import ExportReport


def export_pretrained(
    model: nn.Module, path: str | os.PathLike[str], layout: str | None = None, optimizer: Optimizers = None
) -> ExportReport:
    """Write a folder that loads without lowbit, one tensor at a time, and return a report on it.

    A weight whose format the layout has is written exactly as its layer sees it. Any other is rounded once, with a
    warning.

    Args:
        model: A model of transformers or diffusers. Call this on every rank. For "bitsandbytes" and "plain", a PEFT
            model is written as an adapter with its base in a subfolder.
        path: The folder. For a model that came from a GGUF file, it may be a file name that ends in ".gguf".
        layout: "compressed-tensors", "bitsandbytes", "fp8", "mxfp4" (gpt-oss's), "modelopt", "gptq", "awq",
            "fbgemm_fp8", "gguf", or "plain" for the model's dtype. None takes the one that the model came from.
        optimizer: One optimizer or a list. Where it has master weights, those are what is rounded.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> config = LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=128, num_hidden_layers=1)
        >>> llama = lowbit.quantize_(LlamaForCausalLM(config), "nf4")
        >>> lowbit.export_pretrained(llama, "export", "bitsandbytes").largest_error
        0.0
    """
    from lowbit.pretrained.export.writer import export  # transformers is optional

    return export(model, path, layout, optimizer)
