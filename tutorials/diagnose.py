"""Finds the layers whose format spoils a fine-tune, draws them, and applies the cure that the diagnosis names."""

import argparse
from pathlib import Path

from pretrained import LanguageModel, tokenized_corpus
from torch import nn

import lowbit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, help="the file to draw into, such as diagnosis.png")
    parser.add_argument("--model", default="EleutherAI/pythia-14m", help="a Hugging Face name, or a folder")
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    language_model, corpus = LanguageModel(arguments.model), tokenized_corpus(arguments.model, batch_size=1)
    model = lowbit.quantize_(language_model.model, "int12")
    lowbit.quantize_(model, "fp8", is_in_an_mlp, residual_bits=0)  # the mistake
    optimizer = lowbit.optim.AdamW4bit(model.parameters(), lr=2e-5)
    for step in range(arguments.steps):
        language_model(corpus.batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()

    diagnosis = lowbit.diagnose(model, optimizer)
    print(diagnosis)
    diagnosis.plot(arguments.picture)

    lowbit.quantize_(model, "fp8", is_in_an_mlp)
    print(
        f"\nProblems: {len(diagnosis.problems)}, and with residuals {len(lowbit.diagnose(model, optimizer).problems)}"
    )


def is_in_an_mlp(module: nn.Module, name: str) -> bool:
    return isinstance(module, nn.Linear) and ".mlp." in name


if __name__ == "__main__":
    main()
