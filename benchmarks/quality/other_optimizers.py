"""Drift and loss of Muon and AdEMAMix in low bit, on the small GPT of `benchmarks.quality.gradients`.

Drift is as in `benchmarks.quality.drift`: a copy of one MLP matrix gets the gradients of the run with FP32 state.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from corpus import Corpus
from gpt import GPT, held_out_loss, warmup_cosine
from torch import nn

from benchmarks import bf16_products
from benchmarks.common import print_table
from benchmarks.quality.drift import word_corpus
from lowbit.optim import AdEMAMix8bit, Muon8bit

STEPS, SEEDS, VOCABULARY = 200, 3, 2048
Factory = Callable[..., torch.optim.Optimizer]


def muon(inner: list[Any], outer: list[Any], **options: Any) -> torch.optim.Optimizer:
    groups = [{"params": inner}, {"params": outer, "use_muon": False}]
    return Muon8bit(groups, 3e-3, weight_decay=0.0, adjust_lr_fn="match_rms_adamw", **options)


def ademamix(inner: list[Any], outer: list[Any], **options: Any) -> torch.optim.Optimizer:
    return AdEMAMix8bit(inner + outer, 3e-3, (0.9, 0.999, 0.999), 5.0, STEPS, STEPS, weight_decay=0.0, **options)


def train(corpus: Corpus, build: Factory, seed: int, format: str, followers: Sequence[str] = ()) -> list[float]:
    """The held-out loss, and then each follower's drift."""
    torch.manual_seed(seed)
    model = GPT(VOCABULARY, layers=1)
    inner, weight = dict.fromkeys(model.blocks.parameters()), model.get_parameter("blocks.0.mlp_out.weight")
    start = weight.detach().clone()
    copies = [nn.Parameter(start.clone()) for _ in followers]
    optimizers = [build(list(inner), [x for x in model.parameters() if x not in inner], state_format=format, seed=seed)]
    optimizers += [build([copy], [], state_format=each) for copy, each in zip(copies, followers)]
    schedulers = [warmup_cosine(optimizer, STEPS) for optimizer in optimizers]
    for step in range(STEPS):
        model.zero_grad()
        model(corpus.batch(seed * STEPS + step)).backward()
        for copy in copies:
            copy.grad = weight.grad
        for each in (*optimizers, *schedulers):
            each.step()
    drifts = [((copy - weight).norm() / (weight - start).norm()).item() for copy in copies]
    return [held_out_loss(model, corpus.held_out(40)), *drifts]


def rows() -> Iterator[list[str]]:
    corpus = word_corpus(VOCABULARY, context=16, batch_size=32)
    for name, build, formats in (("Muon", muon, ["8bit", "fp8", "4bit"]), ("AdEMAMix", ademamix, ["8bit"])):
        losses, *drifts = zip(*(train(corpus, build, seed, "fp32", formats) for seed in range(SEEDS)))
        for format, own in zip(formats, drifts):
            gaps = [100 * (train(corpus, build, seed, format)[0] / losses[seed] - 1) for seed in range(SEEDS)]
            loss = f"{statistics.mean(gaps):+.2f}% ± {statistics.stdev(gaps):.2f}%"
            yield [name, format, f"{statistics.mean(own):.3f}", loss]


if __name__ == "__main__":
    bf16_products.install()
    header = ["Optimizer", "State", "Drift", "Held-out loss over FP32 state"]
    print_table(f"{STEPS} steps, {SEEDS} paired seeds", header, rows())
