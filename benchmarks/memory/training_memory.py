"""The peak memory of a whole training step: BF16, 1,024 tokens, checkpointing, two micro-batches and clipping.

Each recipe runs in a process of its own, with the same chunked loss. On a CPU the figure is the resident set's peak,
less what the process held after the same code had run on one layer. On a GPU it is the allocator's peak.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

import lowbit
from benchmarks import bf16_products
from benchmarks.common import DEVICE, OURS, bytes_in_use, fused_adamw, peak_extra_bytes, peers, print_table

TOKENS, MICRO_BATCHES = 1024, 2
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
MODELS = {
    "SmolLM2-135M": dict(zip(_SIZES, (49152, 576, 1536, 30, 9)), num_key_value_heads=3, tie_word_embeddings=True),
    "TinyLlama-1.1B": dict(zip(_SIZES, (32000, 2048, 5632, 22, 32)), num_key_value_heads=4),
}


class Recipe(NamedTuple):
    optimizer: str
    dtype: torch.dtype = torch.bfloat16
    weights: str | None = None
    quantizes_gradients: bool = False
    masters: bool = False


LEAN = "int12, 8-bit gradients, AdamW4bit"
RECIPES = {
    "FP32, torch AdamW": Recipe("torch", torch.float32),
    "BF16, torch AdamW": Recipe("torch"),
    "BF16, bitsandbytes AdamW8bit": Recipe("bitsandbytes AdamW8bit"),
    "BF16, torchao AdamW4bit": Recipe("torchao AdamW4bit"),
    "BF16, AdamW4bit, masters": Recipe("lowbit AdamW4bit", masters=True),
    "BF16, AdamW4bit": Recipe("lowbit AdamW4bit"),
    "int12, AdamW4bit": Recipe("lowbit AdamW4bit", weights="int12"),
    LEAN: Recipe("lowbit AdamW4bit", weights="int12", quantizes_gradients=True),
}


def pytorchs_loss(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    leanest = nn.LinearCrossEntropyOptions(batch_chunk_size=128, acc_policy="compact", acc_dtype=hidden.dtype)
    return functional.linear_cross_entropy(hidden, head, targets, options=leanest)


LOSSES = {"lowbit": lowbit.linear_cross_entropy, "torch": pytorchs_loss}


def build(recipe: Recipe, loss: str = "lowbit", **sizes: int) -> tuple[nn.Module, Callable[[int], None]]:
    """A model with random weights, and the function that steps it on rows of so many tokens."""
    bf16_products.install()
    config = transformers.LlamaConfig(**sizes, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=recipe.dtype).to(DEVICE)
    model.activation_checkpointing_enable({"use_reentrant": False})
    if recipe.weights:
        lowbit.quantize_(model, recipe.weights, lowbit.filters.matrices)
    if recipe.quantizes_gradients:
        lowbit.quantize_gradients_(model, "8bit")
    factory = ({"torch": fused_adamw} | OURS).get(recipe.optimizer) or peers()[recipe.optimizer]
    optimizer = factory(model.parameters(), lr=2e-5, **({"master_weight_bits": 32} if recipe.masters else {}))

    def step(length: int) -> None:
        for tokens in torch.randint(config.vocab_size, (MICRO_BATCHES, length + 1), device=DEVICE):
            hidden = model.model(tokens[None, :-1]).last_hidden_state[0]
            LOSSES[loss](hidden, model.lm_head.weight, tokens[1:]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return model.train(), step


def measure(shapes: str, name: str, loss: str) -> list[str]:
    one_layer = MODELS[shapes] | {"num_hidden_layers": 1}
    build(RECIPES[name], loss, **one_layer)[1](8)  # loads libraries and compiles kernels
    before = bytes_in_use()
    model, step = build(RECIPES[name], loss, **MODELS[shapes])
    step(8)  # creates the state
    resting = bytes_in_use() - before
    peak, count = resting + peak_extra_bytes(lambda: step(TOKENS)), model.num_parameters()
    return [name, f"{resting / count:.2f}", f"{peak / count:.2f}", f"{peak / 1e9:.2f} GB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="SmolLM2-135M", help="whose shapes to use")
    parser.add_argument("--only", nargs="+", choices=RECIPES, metavar="RECIPE", default=list(RECIPES))
    parser.add_argument("--loss", choices=LOSSES, default="lowbit", help="whose linear_cross_entropy to use")
    parser.add_argument("--here", action="store_true", help="measure one recipe in this process")
    arguments = parser.parse_args()
    if arguments.here:
        print("|".join(measure(arguments.model, arguments.only[0], arguments.loss)))
        return
    options = ["--model", arguments.model, "--loss", arguments.loss]
    command = [sys.executable, "-m", __spec__.name, "--here", *options, "--only"]
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # so that the resident set follows live tensors
    runs = (subprocess.check_output([*command, name], text=True, env=environment) for name in arguments.only)
    header = ["Recipe", "Bytes per parameter between steps", "At the peak", "Peak"]
    print_table(f"{arguments.model}'s shapes", header, (run.splitlines()[-1].split("|") for run in runs))


if __name__ == "__main__":
    main()
