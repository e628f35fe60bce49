"""The peak memory of a whole run of TRL's SFTTrainer in BF16, from before the load to after the final save.

The script knows nothing of lowbit, whose rows run it under `lowbit run`. It clips, evaluates and writes a checkpoint.
On a CPU the figure is the peak of anonymous memory, less what the process held after the same run on a tiny model.
On a GPU it is the allocator's peak.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

from benchmarks import bf16_products
from benchmarks.common import CACHE, DEVICE, bytes_in_use, peak_anonymous_bytes, print_table
from benchmarks.memory.training_memory import MODELS

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
TOKENS = 256
# Each is the Trainer's `optim`, and a recipe.
ROWS = {
    "torch AdamW": ("adamw_torch_fused", None),
    "bitsandbytes AdamW8bit": ("adamw_bnb_8bit", None),
    "torchao AdamW4bit": ("adamw_torch_4bit", None),
    **{recipe: ("adamw_torch_fused", recipe) for recipe in ("safest", "balanced", "smallest")},
}


def folder_of(name: str, **sizes: Any) -> str:
    """A model with random weights."""
    if not (folder := CACHE / name).exists():
        config = transformers.LlamaConfig(**sizes)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def fine_tune(name: str, tokenizer: Any, optim: str, accumulation: int, clips: bool) -> int:
    """Returns the number of parameters."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    rows = datasets.Dataset.from_dict({"input_ids": torch.randint(model.config.vocab_size, (8, TOKENS)).tolist()})
    with tempfile.TemporaryDirectory() as folder:
        config = trl.SFTConfig(
            folder,
            optim=optim,
            max_steps=2,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=accumulation,
            max_grad_norm=float(clips),
            eval_strategy="steps",
            eval_steps=2,
            save_steps=2,
            bf16=False,  # autocast, which the model has no need of
            use_cpu=DEVICE.type == "cpu",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = trl.SFTTrainer(
            model, config, train_dataset=rows, eval_dataset=rows.take(1), processing_class=tokenizer
        )
        trainer.train()
        trainer.save_model(Path(folder, "final"))
    return model.num_parameters()


def measure(name: str, optim: str, accumulation: int, clips: bool) -> str:
    bf16_products.install()
    tokenizer, results = transformers.AutoTokenizer.from_pretrained(SMOLLM2), []
    tiny = MODELS["SmolLM2-135M"] | {"num_hidden_layers": 1, "vocab_size": 1024}
    fine_tune(folder_of("tiny", **tiny), tokenizer, optim, accumulation, clips)  # loads libraries and compiles kernels
    before = bytes_in_use()
    peak = peak_anonymous_bytes(lambda: results.append(fine_tune(name, tokenizer, optim, accumulation, clips))) - before
    return f"{peak / results[0]:.2f}|{peak / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="SmolLM2-135M", help="the others have random weights")
    parser.add_argument("--accumulation", type=int, default=2)
    parser.add_argument("--clipping", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--only", nargs="+", choices=ROWS, metavar="ROW", default=list(ROWS))
    parser.add_argument("--here", metavar="OPTIM", help="measure in this process")
    arguments = parser.parse_args()
    name = SMOLLM2 if SMOLLM2.endswith(arguments.model) else folder_of(arguments.model, **MODELS[arguments.model])
    if arguments.here:
        print(measure(name, arguments.here, arguments.accumulation, arguments.clipping))
        return

    def row(label: str) -> list[str]:
        optim, recipe = ROWS[label]
        launcher = ["-m", "lowbit", "run", "--recipe", recipe] if recipe else []
        options = ["--here", optim, "--model", arguments.model, "--accumulation", str(arguments.accumulation)]
        options += ["--no-clipping"] * (not arguments.clipping)
        environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # so that memory follows live tensors
        command = [sys.executable, *launcher, "-m", __spec__.name, *options]
        return [label, *subprocess.check_output(command, text=True, env=environment).splitlines()[-1].split("|")]

    title = f"{arguments.model}, {arguments.accumulation} × {TOKENS} tokens"
    print_table(title, ["Optimizer or recipe", "Bytes per parameter", "Peak"], map(row, arguments.only))


if __name__ == "__main__":
    main()
