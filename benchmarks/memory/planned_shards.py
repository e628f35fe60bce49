"""`lowbit.plan(devices=...)` beside the measured peak of each rank, in BF16 with activation checkpointing.

Each block and the whole are sharded, as `load_pretrained` does. The peak is that of anonymous memory.
"""

import ctypes
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lowbit
from benchmarks import bf16_products
from benchmarks.common import bytes_in_use, peak_anonymous_bytes, print_table
from benchmarks.memory.planned_memory import CONFIGS, ROWS, WITHOUT_KERNEL_CACHE
from benchmarks.ranks import on_ranks
from lowbit.recipes import RECIPES

LAYERS = 16
RUNS = (("Llama", 2, 128, 2), ("Llama", 4, 256, 1), ("Gemma 3, tied", 2, 256, 1), ("Mixtral", 3, 128, 2))


def train(config: Any, row: str, tokens: int, accumulation: int) -> None:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if recipe := RECIPES.get(row):
        recipe.quantize_weights(model, recipe.weights_of(model))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu").train().gradient_checkpointing_enable()
    with torch.no_grad():
        for tensor in (*(param.to_local() for param in model.parameters()), *model.buffers()):
            tensor.normal_(0, 0.02)
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer = recipe.convert(optimizer) if recipe else optimizer
    if recipe and recipe.gradients:
        lowbit.quantize_gradients_(model, recipe.gradients)
    for _ in range(2):
        for batch in torch.randint(config.vocab_size, (accumulation, 1, tokens)):
            model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def peaks(name: str, tokens: int, accumulation: int) -> list[int]:
    ctypes.CDLL(None).mallopt(-3, 65536)  # M_MMAP_THRESHOLD, so that memory follows live tensors
    bf16_products.install()
    results = []
    for row in ROWS:
        train(CONFIGS[name](1), row, 8, accumulation)  # loads libraries and compiles kernels
        before = bytes_in_use()
        results.append(peak_anonymous_bytes(lambda: train(CONFIGS[name](LAYERS), row, tokens, accumulation)) - before)  # noqa: B023
    return results


def rows() -> Iterator[list[object]]:
    for name, world, tokens, accumulation in RUNS:
        planned = lowbit.plan(CONFIGS[name](LAYERS), 1, tokens, accumulation, devices=world).peak_bytes
        measured = map(max, *on_ranks(world, peaks, name, tokens, accumulation))
        cells = [f"{peak / 1e6:.0f} MB, {planned[row] / peak - 1:+.0%}" for row, peak in zip(ROWS, measured)]
        yield [name, world, f"{accumulation} × {tokens}", *cells]


if __name__ == "__main__":
    os.environ |= WITHOUT_KERNEL_CACHE
    print_table("The highest rank's peak, and how far the plan is from it", ["Model", "Ranks", "Tokens", *ROWS], rows())
