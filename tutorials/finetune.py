"""Fine-tunes a pretrained model on Python source with FP8 weights and FP8 optimizer state, beside FP32.

The FP8 run stops halfway, and a new model and optimizer resume it from a checkpoint.
"""

import argparse
import tempfile
from typing import NamedTuple

import torch
from corpus import Corpus
from gpt import held_out_loss, warmup_cosine
from pretrained import LanguageModel, tokenized_corpus
from tqdm import tqdm

import lowbit


class Run(NamedTuple):
    model: LanguageModel
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler


def build(name: str, format: str, steps: int) -> Run:
    model = LanguageModel(name)
    if format == "fp32":
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    else:
        lowbit.quantize_(model, format)
        optimizer = lowbit.optim.AdamWFp8(model.parameters(), lr=1e-4, fused=True)  # a stock optimizer works too
    return Run(model, optimizer, warmup_cosine(optimizer, steps))


def train(run: Run, corpus: Corpus, steps: range, label: str) -> None:
    for step in tqdm(steps, desc=label):
        run.model(corpus.batch(step)).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()
        run.scheduler.step()


def finetune(name: str, format: str, corpus: Corpus, steps: int) -> str:
    run, held_out, done = build(name, format, steps), corpus.held_out(min(steps, 10)), 0
    before = held_out_loss(run.model, held_out)
    if format != "fp32":
        train(run, corpus, range(steps // 2), format)
        with tempfile.TemporaryDirectory() as folder:
            extra = {"step": steps // 2, "scheduler": run.scheduler.state_dict()}
            lowbit.save_checkpoint(folder, run.model, run.optimizer, extra)
            run = build(name, format, steps)
            extra = lowbit.load_checkpoint(folder, run.model, run.optimizer)
        run.scheduler.load_state_dict(extra["scheduler"])
        done = extra["step"]
    train(run, corpus, range(done, steps), f"{format}, resumed at step {done}" if done else format)
    report, after = lowbit.memory_report(run.model, run.optimizer), held_out_loss(run.model, held_out)
    sizes = "".join(f"{report.bytes[part] / 1e6:9.0f} MB" for part in ("weights", "state"))
    return f"{format:8}{before:12.3f}{after:12.3f}{sizes}  {report.methods[0]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hugging Face name, or a folder")
    parser.add_argument("--format", default="fp8", choices=["fp8", "int8", "int12", "nf4", "fp4"])
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    corpus = tokenized_corpus(arguments.model, batch_size=4)
    rows = [finetune(arguments.model, format, corpus, arguments.steps) for format in ("fp32", arguments.format)]
    print(f"{'Format':8}{'Loss before':>12}{'Loss after':>12}{'Weights':>12}{'State':>12}", *rows, sep="\n")


if __name__ == "__main__":
    main()
