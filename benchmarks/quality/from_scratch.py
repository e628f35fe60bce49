"""Final held-out loss of training from scratch, beside an FP32 baseline with tuned hyperparameters, on paired seeds."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from corpus import Corpus, standard_library
from gpt import GPT, held_out_loss, warmup_cosine
from torch import nn

import lowbit
from benchmarks.common import FP32, OURS, Factory, all_but_the_head, fused_adamw, peers, print_table
from lowbit.optim import AdamW4bit


class Setting(NamedTuple):
    lr: float
    beta1: float = 0.9


TUNED = Setting(2e-3, 0.8)  # what `--tune` finds


class Task(NamedTuple):
    model: Callable[[], nn.Module]
    corpus: Corpus
    steps: int
    candidates: list[Setting]
    beta2: float
    seeds: int
    held_out_batches: int


def from_scratch() -> Task:
    # β₁ is tuned too. Otherwise 4-bit state beats the baseline, which says nothing of its accuracy.
    candidates = [Setting(lr, beta1) for lr in (1e-3, 2e-3, 4e-3) for beta1 in (0.7, 0.8, 0.9)]
    return Task(GPT, Corpus.of_bytes(standard_library()), 500, candidates, 0.95, seeds=6, held_out_batches=150)


def nudged_adamw(params: Any, lr: float, **options: Any) -> torch.optim.Optimizer:
    """A control: how much does a harmless change move the loss?"""
    return fused_adamw(params, lr=1.01 * lr, **options)


LOW_BIT_WEIGHTS: dict[str, tuple[Factory, str, bool]] = {
    "FP8 weights, AdamW4bit": (AdamW4bit, "fp8", False),
    "NF4 weights, AdamW4bit": (AdamW4bit, "nf4", False),
    "NF4 weights, AdamW4bit, masters": (partial(AdamW4bit, master_weight_bits=32), "nf4", True),
}


def train(
    task: Task,
    setting: Setting,
    seed: int,
    factory: Factory,
    weights: str = "",
    masters: bool = False,
    matmul: str | None = None,
) -> list[float]:
    """The training loss at each step, and then the held-out loss."""
    torch.manual_seed(seed)
    model = task.model()
    if weights:
        options = {"preserve_init": masters, "residual_bits": 0, **all_but_the_head(matmul, model.head)}
        lowbit.quantize_(model, weights, lambda layer, _: isinstance(layer, torch.nn.Linear), **options)
    optimizer = factory(model.parameters(), lr=setting.lr, betas=(setting.beta1, task.beta2), weight_decay=0.01)
    scheduler, losses = warmup_cosine(optimizer, task.steps), []
    for step in range(task.steps):
        loss = model(task.corpus.batch(seed * task.steps + step))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    return [*losses, held_out_loss(model, task.corpus.held_out(task.held_out_batches))]


def tuned(task: Task) -> Setting:
    """On seeds of its own, so that the choice does not flatter the baseline."""
    losses = {
        each: statistics.mean(train(task, each, seed, fused_adamw)[-1] for seed in (100, 101))
        for each in task.candidates
    }
    print("FP32 loss by lr and β₁:", {tuple(each): round(loss, 4) for each, loss in losses.items()}, flush=True)
    return min(losses, key=losses.__getitem__)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--tune", action="store_true", help="search for the baseline's lr and β₁ again")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    task = from_scratch()
    seeds, best = range(arguments.seeds or task.seeds), tuned(task) if arguments.tune else TUNED
    optimizers = {FP32: fused_adamw, "torch AdamW, lr 1% higher": nudged_adamw} | OURS
    optimizers |= {} if arguments.no_peers else peers()
    recipes = {name: (factory,) for name, factory in optimizers.items()} | LOW_BIT_WEIGHTS
    curves: dict[str, list[list[float]]] = {}

    def row(name: str) -> list[str]:
        curves[name] = [train(task, best, seed, *recipes[name]) for seed in seeds]
        finals = [curve[-1] for curve in curves[name]]
        gaps = [100 * (final / baseline[-1] - 1) for final, baseline in zip(finals, curves[FP32])]
        loss = f"{statistics.mean(finals):.4f} ± {statistics.stdev(finals):.4f}"
        return [name, loss, f"{statistics.mean(gaps):+.2f}% ± {statistics.stdev(gaps):.2f}%"]

    title = f"From scratch: {task.steps} steps at {best}, mean ± standard deviation of {len(seeds)} seeds"
    print_table(title, ["Recipe", "Held-out loss", "Over FP32, paired"], map(row, recipes))


if __name__ == "__main__":
    main()
