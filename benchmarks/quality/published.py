"""Fine-tunes from a published format: in that format, or by decoding to BF16, training and rounding again.

The loss is that of the exported model on held-out text, for Pythia-14M on paired seeds. The peak is of a whole run on
SmolLM2-135M, from the load to the export, in a new process. `--model` takes the losses from another model.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from corpus import standard_library
from torch import Tensor, nn

import lowbit
from benchmarks.common import print_table
from benchmarks.memory.loading import anonymous_peak

SMALL, LARGER = "EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M"
STEPS, HELD_OUT, CONTEXT, SEEDS, RATE = 1000, 256, 64, 3, 2e-5
FORMATS: dict[str, dict[str, Any]] = {
    "MXFP4": {"format": "mxfp4"},
    "NVFP4": {"format": "nvfp4"},
    "INT4": {"format": "int4"},
    "Block FP8": {"format": "fp8", "block_size": (128, 128)},
}


@functools.cache
def text(name: str = SMALL) -> tuple[Tensor, Tensor]:
    """The tokens that occur, and rows of positions among them. The short vocabulary only saves time."""
    tokens = transformers.AutoTokenizer.from_pretrained(name)(standard_library()[:400_000])["input_ids"]
    vocabulary, positions = torch.tensor(tokens[: (STEPS + HELD_OUT) * CONTEXT]).unique(return_inverse=True)
    return vocabulary, positions.view(-1, CONTEXT)


def split_rows(seed: int, name: str = SMALL) -> tuple[Tensor, Tensor]:
    rows = text(name)[1][torch.randperm(STEPS + HELD_OUT, generator=torch.Generator().manual_seed(seed))]
    return rows[:STEPS], rows[STEPS:]


def save_source(folder: str | Path, name: str = SMALL) -> None:
    model, (vocabulary, _) = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), text(name)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight = nn.Parameter(layer.weight.detach()[vocabulary])
    model.config.vocab_size = len(vocabulary)
    model.tie_weights()
    model.save_pretrained(folder)


def train(model: Any, optimizer: torch.optim.Optimizer, rows: Tensor) -> None:
    """The rate falls to zero, as the Trainer's does."""
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, len(rows))
    for row in rows[:, None]:
        model.train()(row, labels=row).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


@torch.no_grad()
def held_out_loss(model: Any, rows: Tensor) -> float:
    return statistics.mean(model.eval()(part, labels=part).loss.item() for part in rows.split(32))


def publish(source: str | Path, folder: Path, format: str, **arguments: Any) -> None:
    lowbit.export_pretrained(
        lowbit.load_pretrained(source, **FORMATS[format], **arguments), folder, "compressed-tensors"
    )


def in_the_format(folder: Path, format: str, rows: Tensor, output: str, seed: int = 0) -> None:
    model = lowbit.load_pretrained(folder, seed=seed)
    lowbit.quantize_gradients_(model, "8bit", seed=seed)
    train(model, lowbit.optim.AdamW4bit(model.parameters(), RATE, seed=seed), rows)
    lowbit.export_pretrained(model, output)


def decoded(folder: Path, format: str, rows: Tensor, output: str, seed: int = 0) -> None:
    model = lowbit.dequantize_(lowbit.load_pretrained(folder))
    train(model, torch.optim.AdamW(model.parameters(), RATE, fused=True), rows)
    lowbit.export_pretrained(lowbit.quantize_(model, **FORMATS[format]), output, "compressed-tensors")


def served_loss(way: Any, folder: Path, format: str, name: str, seed: int) -> float:
    """In FP32, which favours decoding: BF16 weights under stock AdamW would lose small updates too."""
    torch.set_num_threads(1)
    rows, held_out = split_rows(seed, name)
    with tempfile.TemporaryDirectory() as output:
        if way:
            way(folder, format, rows, output, seed)
        return held_out_loss(lowbit.load_pretrained(output if way else folder), held_out)


def peak_bytes(way: Any, folder: Path, format: str) -> int:
    """In BF16, which favours decoding too."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as output:
        run = functools.partial(way, folder, format, torch.randint(1000, (2, 16)), output)
        run()  # imports and compiles, which is no part of the model's cost
        return anonymous_peak(run)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--only", choices=["loss", "peak"])
    arguments, context = parser.parse_args(), multiprocessing.get_context("spawn")
    scratch = tempfile.TemporaryDirectory()
    root = Path(scratch.name)

    def losses(format: str) -> list[str]:
        publish(root / "source", root / format, format)
        run = functools.partial(served_loss, folder=root / format, format=format, name=arguments.model)
        with ProcessPoolExecutor(mp_context=context) as pool:
            runs = [
                [pool.submit(run, way, seed=seed) for seed in range(SEEDS)] for way in (None, decoded, in_the_format)
            ]
        start, theirs, ours = ([each.result() for each in way] for way in runs)
        gaps = [own - other for own, other in zip(ours, theirs)]
        means = (f"{statistics.mean(each):.3f}" for each in (start, theirs, ours))
        return [format, *means, f"{statistics.mean(gaps):+.3f} ± {statistics.stdev(gaps):.3f}"]

    def peaks(format: str) -> list[str]:
        publish(LARGER, root / "larger", format, dtype=torch.bfloat16)
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or the C library keeps freed tensors, and they count
        with ProcessPoolExecutor(2, mp_context=context) as pool:
            found = list(
                pool.map(functools.partial(peak_bytes, folder=root / "larger", format=format), (decoded, in_the_format))
            )
        return [format, *(f"{each / 1e6:.0f} MB" for each in found), f"{found[1] / found[0]:.0%}"]

    if arguments.only != "peak":
        save_source(root / "source", arguments.model)
        header = ["Format", "As published", "Decode, train, round", "In the format", "Difference"]
        print_table(f"Held-out loss of the served model, {SEEDS} seeds", header, map(losses, FORMATS))
    if arguments.only != "loss":
        print_table("Peak memory", ["Format", "Decode, train, round", "In the format", "Share"], map(peaks, FORMATS))


if __name__ == "__main__":
    main()
