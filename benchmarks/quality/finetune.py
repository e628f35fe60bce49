"""Loss through a long fine-tune of Pythia-14M, for each weight format, on paired seeds.

No row of text is seen twice, so each step's loss is on unseen text. Its mean over many steps is steadier than the
held-out loss of one step's weights, which a 1% change of the rate can move by 1%.

A run takes one or two minutes on one core, and there are about eighty. `--only` reruns some, and keeps the others'.
"""

import argparse
import functools
import json
import multiprocessing
import statistics
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
import transformers
from corpus import standard_library
from gpt import warmup_cosine
from pretrained import LanguageModel
from torch import Tensor, nn
from torch.nn.utils import parametrize

import lowbit
from benchmarks.common import CACHE, all_but_the_head, fused_adamw, keep_for_plots, print_table

NAME = "EleutherAI/pythia-14m"
STEPS, SEEDS, CONTEXT, WINDOW = 1500, 3, 64, 250
MEASURED_AT = range(WINDOW, STEPS + 1, WINDOW)
BASELINE = "FP32, torch AdamW"


class Schedule(NamedTuple):
    rate: float
    shape: str  # "constant", which shows a growing gap best, or "cosine", with a warm-up


TRAINER_DEFAULT = Schedule(2e-5, "constant")  # TRL's rate
CANDIDATES = [Schedule(rate, "cosine") for rate in (4e-5, 8e-5, 1.6e-4, 3.2e-4)]


class Recipe(NamedTuple):
    weights: str = "fp32"
    masters: bool = False
    optimizer: str = "AdamW4bit"  # or "stock"
    rate_factor: float = 1.0
    quantizes_gradients: bool = False
    matmul: str | None = None
    quantizes_embeddings: bool = False


RECIPES = {
    BASELINE: Recipe(optimizer="stock"),
    "FP32, torch AdamW, lr 1% higher": Recipe(optimizer="stock", rate_factor=1.01),
    "BF16": Recipe("bf16"),
    "BF16, masters": Recipe("bf16", masters=True),
    "int12": Recipe("int12"),
    "int12, 8-bit gradients": Recipe("int12", quantizes_gradients=True),
    "int12 with the embedding, 8-bit gradients": Recipe("int12", quantizes_gradients=True, quantizes_embeddings=True),
    "FP8, AdamWFp8": Recipe("fp8", optimizer="AdamWFp8"),
    "FP8, torch AdamW": Recipe("fp8", optimizer="stock"),
    "int8, AdamWFp8": Recipe("int8", optimizer="AdamWFp8"),
    "int8, torch AdamW": Recipe("int8", optimizer="stock"),
    "NF4": Recipe("nf4"),
    "NF4, masters": Recipe("nf4", masters=True),
    "FP4": Recipe("fp4"),
    "FP4, masters": Recipe("fp4", masters=True),
}


class StoredAsBF16(nn.Module):
    """Products stay in FP32, as for the other formats, so that only the weight's rounding differs."""

    def forward(self, stored: Tensor) -> Tensor:
        return stored.float()


@functools.cache
def text() -> tuple[Tensor, Tensor]:
    """The tokens that occur, and for each step a row of positions among them. The short vocabulary only saves time."""
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(standard_library()[:400_000])["input_ids"]
    vocabulary, positions = torch.tensor(tokens[: STEPS * CONTEXT]).unique(return_inverse=True)
    return vocabulary, positions.view(STEPS, 1, CONTEXT)


def build(recipe: Recipe, seed: int) -> nn.Module:
    model, (vocabulary, _) = LanguageModel(NAME), text()
    for layer in (model.model.get_input_embeddings(), model.model.get_output_embeddings()):
        layer.weight = nn.Parameter(layer.weight.detach()[vocabulary])
    model.model.config.vocab_size = len(vocabulary)
    if recipe.weights == "bf16":
        for layer in [each for each in model.modules() if isinstance(each, nn.Linear)]:
            parametrize.register_parametrization(layer, "weight", StoredAsBF16()).parametrizations.bfloat16()
    elif recipe.weights != "fp32":
        products = all_but_the_head(recipe.matmul, model.model.get_output_embeddings())
        lowbit.quantize_(model, recipe.weights, preserve_init=recipe.masters, seed=seed, **products)
    if recipe.quantizes_embeddings:
        lowbit.quantize_(model, recipe.weights, lambda module, _: isinstance(module, nn.Embedding), seed=seed)
    if recipe.quantizes_gradients:
        lowbit.quantize_gradients_(model, "8bit", seed=seed)
    return model


def train(recipe: Recipe, schedule: Schedule, seed: int) -> list[float]:
    """The mean loss in each window of steps."""
    torch.set_num_threads(1)  # the last digits depend on the thread count
    model, (_, rows) = build(recipe, seed), text()
    order = torch.randperm(STEPS, generator=torch.Generator().manual_seed(seed))
    is_stock = recipe.optimizer == "stock"
    options: dict[str, Any] = {} if is_stock else {"master_weight_bits": 32 * recipe.masters or None, "seed": seed}
    factory = fused_adamw if is_stock else getattr(lowbit.optim, recipe.optimizer)
    optimizer, losses = factory(model.parameters(), lr=schedule.rate * recipe.rate_factor, **options), []
    scheduler = warmup_cosine(optimizer, STEPS) if schedule.shape == "cosine" else None
    for row in rows[order]:
        loss = model(row)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
        losses.append(loss.item())
    return torch.tensor(losses).view(-1, WINDOW).mean(1).tolist()


def tuned(pool: Executor) -> Schedule:
    """On a seed of its own, so that the choice does not flatter the baseline."""
    curves = pool.map(functools.partial(train, RECIPES[BASELINE], seed=100), CANDIDATES)
    losses = {each: curve[-1] for each, curve in zip(CANDIDATES, curves)}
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
    pool = ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))
    if only is None:
        results: dict[str, Any] = {f"{rate} {shape}": {} for rate, shape in (TRAINER_DEFAULT, tuned(pool))}
    else:
        results = json.loads((CACHE / "finetune.json").read_text())

    def rows(title: str) -> Iterator[list[str]]:
        curves, (rate, shape) = results[title], title.split()
        runs = {
            name: pool.map(functools.partial(train, recipe, Schedule(float(rate), shape)), range(SEEDS))
            for name, recipe in RECIPES.items()
            if name not in curves or name in (only or ())
        }
        for name in RECIPES:
            if name in runs:
                curves[name] = list(runs[name])
                keep_for_plots("finetune", results)
            final = statistics.mean(curve[-1] for curve in curves[name])
            yield [name, f"{final:.4f}", *(gaps(curves[name], curves[BASELINE], step) for step in (500, 1000, STEPS))]

    for title in results:
        header = ["Weights", "Final loss", "Over FP32: to step 500", "To 1,000", "To 1,500"]
        print_table(f"lr {title}, mean ± standard deviation of {SEEDS} paired seeds", header, rows(title))


if __name__ == "__main__":
    main()
