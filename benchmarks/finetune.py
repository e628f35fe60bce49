"""Held-out loss through a long fine-tune of Pythia-14M, for each weight format, on paired seeds.

A run takes under a minute on one core, and there are about eighty. `--only` reruns some, and keeps the others' results.
"""

import argparse
import functools
import json
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from corpus import standard_library
from gpt import held_out_loss, warmup_cosine
from pretrained import LanguageModel
from torch import Tensor, nn
from torch.nn.utils import parametrize

import lowbit
from benchmarks.common import CACHE, fused_adamw, keep_for_plots, print_table

NAME = "EleutherAI/pythia-14m"
STEPS, SEEDS, CONTEXT, BATCH_SIZE, HELD_OUT_ROWS = 1500, 3, 64, 1, 128
MEASURED_AT = range(250, STEPS + 1, 250)
BASELINE = "FP32, torch AdamW"


class Schedule(NamedTuple):
    rate: float
    shape: str  # "constant", which shows a growing gap best, or "cosine", with a warm-up


TRAINER_DEFAULT = Schedule(2e-5, "constant")  # TRL's rate
CANDIDATES = [Schedule(rate, "cosine") for rate in (2e-5, 4e-5, 8e-5, 16e-5)]


class Recipe(NamedTuple):
    weights: str = "fp32"
    masters: bool = False
    is_stock: bool = False  # otherwise the optimizer is AdamW4bit
    rate_factor: float = 1.0


FORMATS = {"int12": "int12", "BF16": "bf16", "int8": "int8", "FP8": "fp8", "NF4": "nf4"}
RECIPES = {
    BASELINE: Recipe(is_stock=True),
    "FP32, torch AdamW, lr 1% higher": Recipe(is_stock=True, rate_factor=1.01),
    **{label: Recipe(format) for label, format in FORMATS.items()},
    **{f"{label}, masters": Recipe(format, masters=True) for label, format in FORMATS.items()},
}


class StoredAsBF16(nn.Module):
    """Products stay in FP32, as for the other formats, so that only the weight's rounding differs."""

    def forward(self, stored: Tensor) -> Tensor:
        return stored.float()


@functools.cache
def text() -> tuple[Tensor, Tensor]:
    """The tokens that occur, and shuffled rows of positions in that list. The short vocabulary only saves time."""
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(standard_library()[:370_000])["input_ids"]
    vocabulary, positions = torch.tensor(tokens).unique(return_inverse=True)
    rows = positions[: len(positions) // CONTEXT * CONTEXT].view(-1, CONTEXT)
    return vocabulary, rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def build(recipe: Recipe, seed: int) -> nn.Module:
    model, (vocabulary, _) = LanguageModel(NAME), text()
    for layer in (model.model.get_input_embeddings(), model.model.get_output_embeddings()):
        layer.weight = nn.Parameter(layer.weight.detach()[vocabulary])
    model.model.config.vocab_size = len(vocabulary)
    if recipe.weights == "bf16":
        for layer in [each for each in model.modules() if isinstance(each, nn.Linear)]:
            parametrize.register_parametrization(layer, "weight", StoredAsBF16()).parametrizations.bfloat16()
    elif recipe.weights != "fp32":
        lowbit.quantize_(model, recipe.weights, preserve_init=recipe.masters, seed=seed)
    return model


def train(recipe: Recipe, schedule: Schedule, seed: int) -> list[float]:
    """The held-out loss at each step of `MEASURED_AT`."""
    model, (_, rows) = build(recipe, seed), text()
    held_out, training = rows[:HELD_OUT_ROWS].split(16), rows[HELD_OUT_ROWS:]
    order = torch.randperm(len(training), generator=torch.Generator().manual_seed(seed))
    options: dict[str, Any] = (
        {} if recipe.is_stock else {"master_weight_bits": 32 * recipe.masters or None, "seed": seed}
    )
    factory = fused_adamw if recipe.is_stock else lowbit.optim.AdamW4bit
    optimizer, losses = factory(model.parameters(), lr=schedule.rate * recipe.rate_factor, **options), []
    scheduler = warmup_cosine(optimizer, STEPS) if schedule.shape == "cosine" else None
    for step in range(STEPS):
        model(training[order[(step * BATCH_SIZE + torch.arange(BATCH_SIZE)) % len(order)]]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
        if step + 1 in MEASURED_AT:
            losses.append(held_out_loss(model, held_out))
    return losses


def tuned() -> Schedule:
    """On a seed of its own, so that the choice does not flatter the baseline."""
    losses = {each: train(RECIPES[BASELINE], each, seed=100)[-1] for each in CANDIDATES}
    print("FP32 loss by rate:", {each.rate: round(loss, 4) for each, loss in losses.items()}, flush=True)
    return min(losses, key=losses.__getitem__)


def gaps(curves: list[list[float]], baseline: list[list[float]], step: int) -> str:
    at = MEASURED_AT.index(step)
    percents = [100 * (own[at] / other[at] - 1) for own, other in zip(curves, baseline)]
    return f"{statistics.mean(percents):+.2f}% ± {statistics.stdev(percents):.2f}%"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=RECIPES, metavar="RECIPE")
    only = parser.parse_args().only
    torch.set_num_threads(1)  # the last digits depend on the thread count
    if only is None:
        results: dict[str, dict[str, Any]] = {f"{rate} {shape}": {} for rate, shape in (TRAINER_DEFAULT, tuned())}
    else:
        results = json.loads((CACHE / "finetune.json").read_text())

    def rows(title: str) -> Iterator[list[str]]:
        curves, (rate, shape) = results[title], title.split()
        for name, recipe in RECIPES.items():
            if name not in curves or name in (only or ()):
                curves[name] = [train(recipe, Schedule(float(rate), shape), seed) for seed in range(SEEDS)]
                keep_for_plots("finetune", results)
            final = statistics.mean(curve[-1] for curve in curves[name])
            yield [name, f"{final:.4f}", *(gaps(curves[name], curves[BASELINE], step) for step in (500, 1000, STEPS))]

    for title in results:
        header = ["Weights", "Final loss", "Over FP32 at step 500", "At 1,000", "At 1,500"]
        print_table(f"lr {title}, mean ± standard deviation of {SEEDS} paired seeds", header, rows(title))


if __name__ == "__main__":
    main()
