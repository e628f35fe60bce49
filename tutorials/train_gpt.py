"""Trains a small GPT with FP32 AdamW and with lowbit's, and saves and resumes each run halfway."""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from corpus import Corpus, read_text, standard_library
from gpt import GPT, held_out_loss, warmup_cosine
from tqdm import tqdm

import lowbit
from lowbit.optim import AdamW4bit, AdamW8bit, AdamWFp8

OPTIMIZERS = {
    "FP32 AdamW": partial(torch.optim.AdamW, fused=torch.__version__ >= "2.4"),
    "AdamW8bit": AdamW8bit,
    "AdamWFp8": AdamWFp8,
    "AdamW4bit": AdamW4bit,
}


def build(name: str, steps: int) -> dict:
    model = GPT(width=192)
    optimizer = OPTIMIZERS[name](model.parameters(), lr=2e-3, betas=(0.8, 0.95))  # the only line that differs
    return {"model": model, "optimizer": optimizer, "scheduler": warmup_cosine(optimizer, steps)}


def save_and_resume(run: dict, name: str, steps: int) -> dict:
    """Continue in new objects, as a new process would."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "checkpoint.pt")
        torch.save({key: part.state_dict() for key, part in run.items()}, path)
        saved, resumed = torch.load(path, weights_only=True), build(name, steps)
    for key, part in resumed.items():
        part.load_state_dict(saved[key])
    return resumed


def train(name: str, corpus: Corpus, steps: int) -> str:
    torch.manual_seed(0)
    run, step_times = build(name, steps), []
    for step in (progress := tqdm(range(steps), desc=f"{name:10}", mininterval=0.5)):
        if step == steps // 2:
            run = save_and_resume(run, name, steps)
            progress.set_description(f"{name:10} (resumed)")
        loss = run["model"](corpus.batch(step))
        loss.backward()
        start = time.perf_counter()
        run["optimizer"].step()
        step_times.append(time.perf_counter() - start)
        run["optimizer"].zero_grad()
        run["scheduler"].step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    state = [tensor for each in run["optimizer"].state.values() for tensor in each.values()]
    state_bytes = sum(t.stored_bytes if isinstance(t, lowbit.QuantizedTensor) else t.nbytes for t in state)
    loss, step_time = held_out_loss(run["model"], corpus.held_out()), statistics.median(step_times)
    return f"{name:12}{loss:14.4f}{state_bytes / 1e6:11.2f} MB{step_time * 1e3:13.2f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file; the default is Python's standard library")
    parser.add_argument("--encoding", help="the file's encoding; the default is UTF-8")
    parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2")

    corpus = Corpus.of_bytes(read_text(arguments.text, arguments.encoding) if arguments.text else standard_library())
    rows = [train(name, corpus, arguments.steps) for name in OPTIMIZERS]
    print(f"\n{'Optimizer':12}{'Held-out loss':>14}{'State':>14}{'Optimizer step':>16}", *rows, sep="\n")


if __name__ == "__main__":
    main()
