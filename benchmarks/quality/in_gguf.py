"""Fine-tunes a model inside its GGUF file, beside fine-tuning in full precision and then quantizing.

It needs llama.cpp's programs on the PATH, and the F16 file of SmolLM2-135M that llama.cpp's converter writes.
"""

import argparse
import re
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import lowbit
from benchmarks.common import print_table

TYPES, SEEDS, CONTEXT, CHUNKS = ("Q4_0", "Q4_K_M"), 3, 256, 8
TEXT = "\n".join(dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n")))
TRAINING, HELD_OUT = TEXT[:-40_000], TEXT[-40_000:]


def llama_cpp(program: str, *arguments: object) -> str:
    command = [f"llama-{program}", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True, text=True).stdout


def reading(model: Path, text: str) -> list[object]:
    (path := model.with_name("text.txt")).write_text(text, encoding="utf-8")
    return ["-m", model, "-f", path, "-c", CONTEXT, "--chunks", CHUNKS, "-t", torch.get_num_threads()]


def perplexity(model: Path) -> float:
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", llama_cpp("perplexity", *reading(model, HELD_OUT)))[0])


def quantized(source: Path, kind: str, target: Path, *options: object) -> Path:
    llama_cpp("quantize", *options, source, target, kind)
    return target


def tuned(source: Path, rows: torch.Tensor, seed: int, steps: int, target: Path) -> Path:
    model = lowbit.load_pretrained(source, dtype=torch.float32).train()
    optimizer = lowbit.optim.AdamW8bit(model.parameters(), 1e-4, weight_decay=0, seed=seed)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for row in rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))[:steps], None]:
        with torch.autocast("cpu", enabled=torch.backends.cpu.get_cpu_capability() == "AVX512"):
            loss = model(row, labels=row, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    lowbit.export_pretrained(model, target)
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("f16", type=Path)
    parser.add_argument("--steps", type=int, default=40)
    args, found = parser.parse_args(), defaultdict(list)
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")(TRAINING).input_ids)
    rows = tokens[: len(tokens) // CONTEXT * CONTEXT].view(-1, CONTEXT)

    def score(way: str, kind: str, model: Path) -> None:
        found[way, kind].append(perplexity(model))
        print(way, kind, found[way, kind], flush=True)

    with tempfile.TemporaryDirectory() as name:
        plain, matrix, out = (Path(name, f"{each}.gguf") for each in ("plain", "matrix", "out"))
        files = {kind: quantized(args.f16, kind, Path(name, f"{kind}.gguf")) for kind in TYPES}
        for kind, source in files.items():
            score("Before training", kind, source)
        for seed in range(SEEDS):
            llama_cpp("imatrix", *reading(tuned(args.f16, rows, seed, args.steps, plain), TRAINING), "-o", matrix)
            for kind, source in files.items():
                score("Fine-tuned, then quantized", kind, quantized(plain, kind, out))
                score("The same, with an importance matrix", kind, quantized(plain, kind, out, "--imatrix", matrix))
                score("Trained in the file", kind, tuned(source, rows, seed, args.steps, out))
    cells = {key: f"{statistics.mean(x):.2f} ({min(x):.2f} to {max(x):.2f})" for key, x in found.items()}
    table = ([way, *(cells[way, kind] for kind in TYPES)] for way in dict.fromkeys(way for way, _ in found))
    print_table("Held-out perplexity: the mean and the range", ["Model", *TYPES], table)


if __name__ == "__main__":
    main()
