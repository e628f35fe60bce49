"""Fine-tunes a pretrained model in TRL's SFTTrainer, in FP32 and in low bit, and prints the peak memory of each."""

import argparse
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from corpus import standard_library
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import lowbit


def finetune(arguments: argparse.Namespace, is_low_bit: bool) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(standard_library()[:500_000])["input_ids"])
    rows = Dataset.from_dict({"input_ids": tokens.unfold(0, arguments.tokens, arguments.tokens).tolist()})
    before = resident_bytes("VmRSS")

    # Low-bit weights only appear as BF16. On a CPU without BF16 instructions, FP32 is far faster.
    dtype = getattr(torch, arguments.dtype) if is_low_bit else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)

    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder,
            max_steps=arguments.steps,
            learning_rate=2e-5,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            bf16=False,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to=[],
        )
        trainer = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
        if is_low_bit:
            lowbit.apply_recipe(trainer, "smallest")  # this is all that differs
        loss = trainer.train().training_loss
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident_bytes("VmHWM") - before
    label = "The smallest recipe" if is_low_bit else "FP32, torch AdamW"
    return f"{label:36}{loss:10.4f}{peak / 1e9:9.2f} GB{peak / model.num_parameters():21.2f}"


def resident_bytes(field: str) -> int:
    """Linux's count of this process's memory: now ("VmRSS"), or at its peak ("VmHWM")."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hugging Face name, or a folder")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=256, help="in each of a step's two micro-batches")
    default = "bfloat16" if torch.cuda.is_available() else "float32"
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default=default, help="of the low-bit model")
    arguments, results = parser.parse_args(), []
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or the C library keeps freed tensors, and they count
    for is_low_bit in (False, True):  # a process for each, since a peak cannot be forgotten
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results.append(process.submit(finetune, arguments, is_low_bit).result())
    print(f"\n{'Recipe':36}{'Mean loss':>10}{'Peak':>12}{'Bytes per parameter':>21}", *results, sep="\n")


if __name__ == "__main__":
    main()
