"""Loss with 8-bit products, over the same int12 weights and `AdamW4bit` with ordinary ones, on paired seeds.

The tasks are those of `quality` and `finetune`. The head keeps the ordinary product.
"""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks import finetune, quality
from benchmarks.common import print_table
from lowbit.nn.matmul import EightBitLinear
from lowbit.optim import AdamW4bit

SEEDS = range(3)
VARIANTS = {  # the products' format, and whether the weight's gradient is left out
    "Ordinary": (None, False),
    "int8": ("int8", False),
    "fp8": ("fp8", False),
    "int8, but not the weight's gradient": ("int8", True),
    "fp8, but not the weight's gradient": ("fp8", True),
}
_IN_8_BITS = EightBitLinear.apply


def with_exact_weight_gradient(rows: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    ordinary = rows.detach() @ weight.t()
    return _IN_8_BITS(rows, weight.detach(), *rest) + (ordinary - ordinary.detach())


def final_loss(task: str, variant: str, seed: int) -> float:
    torch.set_num_threads(1)  # the last digits depend on the thread count
    format, is_partial = VARIANTS[variant]
    with mock.patch.object(EightBitLinear, "apply", with_exact_weight_gradient if is_partial else _IN_8_BITS):
        if task == "Fine-tune":
            return finetune.train(finetune.Recipe("int12", matmul=format), finetune.TRAINER_DEFAULT, seed)[-1]
        return quality.train(quality.from_scratch(), quality.TUNED, seed, AdamW4bit, "int12", matmul=format)[-1]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    pool = ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))

    def row(name: str, runs: dict[str, list]) -> list[str]:
        losses, baseline = ([run.result() for run in runs[each]] for each in (name, "Ordinary"))
        gaps = [100 * (own / other - 1) for own, other in zip(losses, baseline)]
        return [
            name,
            f"{statistics.mean(losses):.4f}",
            f"{statistics.mean(gaps):+.2f}% ± {statistics.stdev(gaps):.2f}%",
        ]

    for task in ("Fine-tune", "From scratch"):
        runs = {name: [pool.submit(final_loss, task, name, seed) for seed in SEEDS] for name in VARIANTS}
        print_table(task, ["Products", "Loss", "Over ordinary"], (row(name, runs) for name in VARIANTS))


if __name__ == "__main__":
    main()
