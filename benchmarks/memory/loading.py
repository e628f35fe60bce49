"""`from_pretrained` straight into NF4, beside bitsandbytes: the peak, the saved size, and the loss with LoRA.

The peak is the rise of the process's anonymous memory. The source file is mapped too, but the system can drop those
pages at any time.
"""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from pretrained import tokenized_corpus

import lowbit
from benchmarks.common import bytes_in_use, peak_anonymous_bytes, print_table
from lowbit.integrations.transformers import LowbitConfig

NAME = "HuggingFaceTB/SmolLM2-135M"
STEPS = 60


def config_of(library: str, dtype: torch.dtype) -> dict[str, Any]:
    theirs = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    configs = {"lowbit": LowbitConfig("nf4"), "bitsandbytes": transformers.BitsAndBytesConfig(**theirs)}
    return {"quantization_config": configs[library]} if library in configs else {}


def load(source: str, library: str, dtype: torch.dtype) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **config_of(library, dtype))


def anonymous_peak(call: Callable[[], Any]) -> tuple[Any, int]:
    before, results = bytes_in_use(), []
    peak = peak_anonymous_bytes(lambda: results.append(call()))
    return results[0], peak - before


def memory(source: str, library: str, dtype: torch.dtype) -> list[str]:
    load(source, library, dtype)  # imports and compiles, which is no part of the model's cost
    model, peak = anonymous_peak(lambda: load(source, library, dtype))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        size = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
    limit = ""
    if library == "lowbit":
        largest = max(x.numel() * x.itemsize for x in model.parameters() if isinstance(x, lowbit.QuantizedWeight))
        limit = f"{(lowbit.memory_report(model).total_bytes + 2 * largest) / 1e6:.0f} MB"
    return [f"{peak / 1e6:.0f} MB", limit, f"{size / 1e6:.0f} MB"]


def losses(library: str) -> list[str]:
    corpus, model = tokenized_corpus(NAME, context=128, batch_size=1), load(NAME, library, torch.float32)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))

    def held_out() -> str:
        # In training mode, since bitsandbytes may switch to a kernel without a backward pass otherwise.
        with torch.no_grad():
            return f"{torch.stack([model.train()(x, labels=x).loss for x in corpus.held_out(16)]).mean():.4f}"

    before, optimizer = held_out(), torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=5e-4)
    for tokens in map(corpus.batch, range(STEPS)):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [before, held_out()]


def apart(function: Callable[..., list[str]], *arguments: Any) -> list[str]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or the C library keeps freed tensors, and they count
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 8}
    experts = transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=1024, **sizes))
    with tempfile.TemporaryDirectory() as folder:
        experts.bfloat16().save_pretrained(folder)
        rows = (
            [label, str(dtype), library, *apart(memory, source, library, dtype)]
            for label, source in (("SmolLM2-135M", NAME), (f"Mixtral, {experts.num_parameters() / 1e6:.0f}M", folder))
            for dtype in (torch.bfloat16, torch.float32)
            for library in ("lowbit", "bitsandbytes")
        )
        print_table("Loading a BF16 file into NF4", ["Model", "dtype", "Library", "Peak", "Limit", "Saved"], rows)
    rows = ([library, *apart(losses, library)] for library in ("FP32", "lowbit", "bitsandbytes"))
    print_table("Held-out loss of SmolLM2-135M", ["Base", "As loaded", f"After {STEPS} steps of LoRA"], rows)


if __name__ == "__main__":
    main()
