"""Loss with 8-bit products, over the same int12 weights and `AdamW4bit` with ordinary ones, on paired seeds.

The tasks are those of `from_scratch` and `finetune`. The head keeps the ordinary product.
"""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.common import print_table
from benchmarks.quality import finetune, from_scratch
from lowbit.optim import AdamW4bit

SEEDS = range(3)
VARIANTS = {"Ordinary": None, "int8": "int8", "fp8": "fp8"}


def final_loss(task: str, variant: str, seed: int) -> float:
    torch.set_num_threads(1)  # the last digits depend on the thread count
    matmul = VARIANTS[variant]
    if task == "Fine-tune":
        return finetune.train(finetune.Recipe("int12", matmul=matmul), finetune.TRAINER_DEFAULT, seed)[-1]
    return from_scratch.train(from_scratch.from_scratch(), from_scratch.TUNED, seed, AdamW4bit, "int12", matmul=matmul)[
        -1
    ]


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
