"""The loss of each recipe as it runs: in a `Trainer`, with its clipping, on Pythia-14M in BF16.

The text and the figure are those of `finetune`. The baseline computes in BF16 too, from FP32 weights under FP32 AdamW.
A run takes about a minute on one core. `--clipping` compares the two kinds of clipping alone, in FP32 and on many
seeds, since in BF16 chance moves a run by more than 1%.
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

BASELINE, STOCK, IN_BACKWARD = "FP32 weights", "stock BF16", "smallest, clipping in backward"
ROWS = [BASELINE, STOCK, *RECIPES, IN_BACKWARD]
CLIPPING = ["smallest", IN_BACKWARD], torch.float32, 16  # the rows, the dtype and the number of seeds
RATE, ADAPTER_RATE = 2e-5, 2e-4  # TRL's, for all weights and for LoRA


class UsedAsBF16(nn.Module):
    def forward(self, stored: Tensor) -> Tensor:
        return stored.bfloat16()


def model_for(row: str, dtype: torch.dtype) -> Any:
    model = finetune.build(finetune.Recipe(), seed=0).model.to(dtype)
    if row == BASELINE:
        for layer in list(model.float().modules()):
            for name, _ in list(layer.named_parameters(recurse=False)):
                parametrize.register_parametrization(layer, name, UsedAsBF16(), unsafe=True)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")) if row == "qlora" else model


def train(row: str, dtype: torch.dtype, seed: int) -> float:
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
        callbacks = [LowbitCallback("backward")] if row == IN_BACKWARD else []
        trainer = transformers.Trainer(model_for(row, dtype), args, train_dataset=data, callbacks=callbacks)
        trainer.remove_callback(transformers.PrinterCallback)
        if row not in (BASELINE, STOCK):
            lowbit.apply_recipe(trainer, "smallest" if row == IN_BACKWARD else row)
        trainer.train()
    return next(entry["loss"] for entry in reversed(trainer.state.log_history) if "loss" in entry)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clipping", action="store_true")
    parser.add_argument("--processes", type=int)
    arguments = parser.parse_args()
    pool = ProcessPoolExecutor(arguments.processes, mp_context=multiprocessing.get_context("spawn"))
    rows, dtype, seeds = CLIPPING if arguments.clipping else (ROWS, torch.bfloat16, finetune.SEEDS)
    runs = {row: pool.map(functools.partial(train, row, dtype), range(seeds)) for row in rows}
    baseline = list(runs.pop(rows[0]))

    def cells(row: str) -> list[str]:
        percents = [100 * (own / other - 1) for own, other in zip(runs[row], baseline)]
        mean, error = statistics.mean(percents), statistics.stdev(percents) / seeds**0.5
        return [row, f"{mean:+.2f}%", f"{error:.2f}%", f"{min(percents):+.2f}% to {max(percents):+.2f}%"]

    title = f"Loss over that of {rows[0]!r}, which is {statistics.mean(baseline):.4f}, on {seeds} paired seeds"
    print_table(title, ["Recipe", "Mean", "Its standard error", "Range"], map(cells, runs))


if __name__ == "__main__":
    main()
