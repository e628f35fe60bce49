"""Fine-tunes a pretrained model on Python source, with plain, int12 and int8 weights."""

import argparse

import torch
from corpus import Corpus
from gpt import held_out_loss, warmup_cosine
from pretrained import LanguageModel, tokenized_corpus
from tqdm import trange

import lowbit


def finetune(name: str, format: str, corpus: Corpus, steps: int) -> str:
    model = LanguageModel(name)
    if format == "fp32":
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True)
    else:
        lowbit.quantize_(model, format, lowbit.filters.matrices)
        optimizer = lowbit.optim.AdamW8bit(model.parameters(), lr=2e-4)  # a stock optimizer would work too
    scheduler, held_out = warmup_cosine(optimizer, steps), corpus.held_out(min(steps, 10))
    before = held_out_loss(model, held_out)
    for step in trange(steps, desc=format):
        model(corpus.batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    sizes = lowbit.memory_report(model, optimizer).bytes
    after = held_out_loss(model, held_out)
    return f"{format:8}{before:12.3f}{after:12.3f}{sizes['weights'] / 1e6:9.0f} MB{sizes['state'] / 1e6:9.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    corpus = tokenized_corpus(arguments.model, batch_size=4)
    rows = [finetune(arguments.model, format, corpus, arguments.steps) for format in ("fp32", "int12", "int8")]
    print(f"{'Format':8}{'Loss before':>12}{'Loss after':>12}{'Weights':>12}{'State':>12}", *rows, sep="\n")


if __name__ == "__main__":
    main()
