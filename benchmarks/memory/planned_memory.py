"""`lowbit.plan` beside the measured peak of the same run in a Trainer, in BF16 with activation checkpointing.

The peak is that of anonymous memory on a CPU, and the allocator's on a GPU.
"""

import ctypes
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import lowbit
from benchmarks import bf16_products
from benchmarks.common import DEVICE, bytes_in_use, peak_anonymous_bytes, print_table

ROWS = ("stock", "safest", "balanced", "smallest")
RUNS = ((128, 2), (768, 1))  # tokens, and micro-batches in a step
# On a CPU, PyTorch keeps a BF16 kernel for each shape, and experts have new shapes in each step.
WITHOUT_KERNEL_CACHE = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0", "LRU_CACHE_CAPACITY": "1"}
_SIZES = {"hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
CONFIGS = {
    "Llama": lambda layers: transformers.LlamaConfig(
        vocab_size=8192, intermediate_size=2048, num_hidden_layers=layers, **_SIZES
    ),
    "Gemma 3, tied": lambda layers: transformers.Gemma3TextConfig(
        vocab_size=16384, intermediate_size=2048, num_hidden_layers=layers, sliding_window=64, **_SIZES
    ),
    "Mixtral": lambda layers: transformers.MixtralConfig(
        vocab_size=4096, intermediate_size=512, num_hidden_layers=layers, **_SIZES
    ),
}


def train(config: Any, row: str, tokens: int, accumulation: int) -> None:
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    rows = [{"input_ids": each, "labels": each} for each in torch.randint(config.vocab_size, (4, tokens))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=2,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=accumulation,
            activation_checkpointing=True,
            use_cpu=DEVICE.type == "cpu",
            save_strategy="no",
            report_to=[],
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.remove_callback(transformers.ProgressCallback)
        if row != "stock":
            lowbit.apply_recipe(trainer, row)
        trainer.train()


def rows() -> Iterator[list[str]]:
    for name, config in CONFIGS.items():
        for tokens, accumulation in RUNS:
            planned, cells = lowbit.plan(config(8), 1, tokens, accumulation).peak_bytes, []
            for row in ROWS:
                train(config(1), row, 8, accumulation)  # loads libraries and compiles kernels
                before = bytes_in_use()
                peak = peak_anonymous_bytes(lambda: train(config(8), row, tokens, accumulation)) - before  # noqa: B023
                cells.append(f"{peak / 1e6:.0f} MB, {planned[row] / peak - 1:+.0%}")
            yield [name, f"{accumulation} × {tokens}", *cells]


if __name__ == "__main__":
    ctypes.CDLL(None).mallopt(-3, 65536)  # M_MMAP_THRESHOLD, so that memory follows live tensors
    os.environ |= WITHOUT_KERNEL_CACHE
    bf16_products.install()
    print_table("The measured peak, and how far the plan is from it", ["Model", "Tokens", *ROWS], rows())
