"""The loss of each recipe as it runs: in a `Trainer`, with its clipping, on Pythia-14M in BF16.

The text and the figure are those of `finetune`. The baseline computes in BF16 too, from FP32 weights under FP32 AdamW.
A run takes about a minute on one core.
"""

import argparse
import functools
import logging
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils import parametrize

import lowbit
from benchmarks import bf16_products
from benchmarks.common import DEVICE, print_table
from benchmarks.quality import finetune
from lowbit.integrations.transformers import LowbitCallback
from lowbit.recipes import RECIPES

BASELINE, STOCK, ORDINARY_CLIPPING = "FP32 weights", "stock BF16", "smallest, ordinary clipping"
ROWS = [BASELINE, STOCK, *RECIPES, ORDINARY_CLIPPING]
RATE, ADAPTER_RATE = 2e-5, 2e-4  # TRL's, for all weights and for LoRA


class UsedAsBF16(nn.Module):
    def forward(self, stored: Tensor) -> Tensor:
        return stored.bfloat16()


def model_for(row: str) -> Any:
    model = finetune.build(finetune.Recipe(), seed=0).model.bfloat16()
    if row == BASELINE:
        for layer in list(model.float().modules()):
            for name, _ in list(layer.named_parameters(recurse=False)):
                parametrize.register_parametrization(layer, name, UsedAsBF16(), unsafe=True)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")) if row == "qlora" else model


def train(row: str, seed: int) -> float:
    """The mean loss of the last steps."""
    torch.set_num_threads(1)  # the last digits depend on the thread count
    bf16_products.install()
    logging.getLogger("lowbit").setLevel(logging.ERROR)
    transformers.set_seed(seed)
    data = [{"input_ids": tokens, "labels": tokens} for (tokens,) in finetune.text()[1]]
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            max_steps=finetune.STEPS,
            per_device_train_batch_size=1,
            learning_rate=ADAPTER_RATE if row == "qlora" else RATE,
            lr_scheduler_type="constant",
            logging_steps=finetune.WINDOW,
            save_strategy="no",
            seed=seed,
            use_cpu=DEVICE.type == "cpu",
            report_to=[],
            disable_tqdm=True,
        )
        callbacks = [LowbitCallback("gradients")] if row == ORDINARY_CLIPPING else []
        trainer = transformers.Trainer(model_for(row), args, train_dataset=data, callbacks=callbacks)
        trainer.remove_callback(transformers.PrinterCallback)
        if row not in (BASELINE, STOCK):
            lowbit.apply_recipe(trainer, "smallest" if row == ORDINARY_CLIPPING else row)
        trainer.train()
    return next(entry["loss"] for entry in reversed(trainer.state.log_history) if "loss" in entry)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, metavar="ROW", default=ROWS)
    parser.add_argument("--seeds", type=int, default=finetune.SEEDS)
    parser.add_argument("--processes", type=int)
    arguments = parser.parse_args()
    pool = ProcessPoolExecutor(arguments.processes, mp_context=multiprocessing.get_context("spawn"))
    seeds = range(arguments.seeds)
    runs = {row: pool.map(functools.partial(train, row), seeds) for row in dict.fromkeys([BASELINE, *arguments.only])}
    baseline = list(runs.pop(BASELINE))

    def cells(row: str) -> list[str]:
        losses = list(runs[row])
        percents = [100 * (own / other - 1) for own, other in zip(losses, baseline)]
        by_seed = ", ".join(f"{each:+.2f}%" for each in percents)
        return [row, f"{statistics.mean(losses):.4f}", f"{statistics.mean(percents):+.2f}%", by_seed]

    title = f"Loss over that with FP32 weights, which is {statistics.mean(baseline):.4f}"
    print_table(title, ["Recipe", "Loss", "Mean gap", "By seed"], map(cells, runs))


if __name__ == "__main__":
    main()
