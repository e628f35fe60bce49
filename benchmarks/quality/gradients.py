"""What 8-bit gradients cost: drift and loss with 1 and with 32 micro-batches, and the time of a whole step.

The optimizer is stock FP32 AdamW throughout, so that only the gradients' rounding differs. Drift is as in
`benchmarks.quality.drift`: both copies of the weights get the gradients of the run that has plain ones.
"""

import argparse
import statistics
from collections.abc import Iterator

import torch
from corpus import Corpus
from gpt import GPT, held_out_loss, warmup_cosine
from torch import nn

import lowbit
from benchmarks.common import fused_adamw, print_table, seconds
from benchmarks.memory import training_memory
from benchmarks.quality.drift import word_corpus

STEPS, SEEDS, ROWS, VOCABULARY = 300, 3, 32, 2048
KINDS = {"Embedding": "embedding", "Attention": "blocks.0.attention_in", "MLP": "blocks.0.mlp_out", "Head": "head"}


def train(corpus: Corpus, seed: int, micro_batches: int, quantizes: bool) -> tuple[float, list[float]]:
    """The held-out loss. A run with plain gradients also gives each kind's drift."""
    torch.manual_seed(seed)
    model = GPT(VOCABULARY, layers=1)
    tracked = [model.get_submodule(name).weight for name in KINDS.values()] * (not quantizes)
    starts = [param.detach().clone() for param in tracked]
    copies = nn.ParameterList([start.clone() for start in starts])
    lowbit.quantize_gradients_(model if quantizes else copies, "8bit", seed=seed)
    for param, copy in zip(tracked, copies):
        param.register_hook(lambda gradient, copy=copy: copy.backward(gradient.clone()))
    optimizer = fused_adamw([*model.parameters(), *copies], lr=3e-3, weight_decay=0.0)
    scheduler = warmup_cosine(optimizer, STEPS)
    for step in range(STEPS):
        for rows in corpus.batch(seed * STEPS + step).chunk(micro_batches):
            (model(rows) / micro_batches).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    drifts = [
        ((copy - param).norm() / (param - start).norm()).item() for copy, param, start in zip(copies, tracked, starts)
    ]
    return held_out_loss(model, corpus.held_out(40)), drifts


def quality_rows() -> Iterator[list[str]]:
    corpus = word_corpus(VOCABULARY, context=16, batch_size=ROWS)
    for micro_batches in (1, 32):
        plain, ours = ([train(corpus, seed, micro_batches, each) for seed in range(SEEDS)] for each in (False, True))
        drifts = [f"{statistics.mean(kind):.3f}" for kind in zip(*(drifts for _, drifts in plain))]
        gaps = [100 * (own[0] / other[0] - 1) for own, other in zip(ours, plain)]
        yield [str(micro_batches), *drifts, f"{statistics.mean(gaps):+.2f}% ± {statistics.stdev(gaps):.2f}%"]


def time_rows() -> Iterator[list[str]]:
    recipe = training_memory.RECIPES["int12, AdamW4bit"]
    model, step = training_memory.build(recipe, **training_memory.MODELS["SmolLM2-135M"])

    def ratio(tokens: int) -> float:
        plain, handle = seconds(lambda: step(tokens)), lowbit.quantize_gradients_(model, "8bit")
        quantized = seconds(lambda: step(tokens))
        handle.remove()
        return quantized / plain

    ratio(8)
    for tokens in (1024, 128):
        ratios = [ratio(tokens) for _ in range(3)]
        yield [f"{tokens:,}", f"{min(ratios):.2f}× to {max(ratios):.2f}×"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["quality", "time"])
    only = parser.parse_args().only
    if only != "time":
        header = ["Micro-batches", *KINDS, "Held-out loss over plain gradients"]
        print_table(f"Drift and loss after {STEPS} steps, {SEEDS} paired seeds", header, quality_rows())
    if only != "quality":
        print_table("A step of `training_memory`, over plain gradients", ["Tokens", "Three runs"], time_rows())
