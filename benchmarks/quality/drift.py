"""Drift: how far from FP32 AdamW's path each optimizer takes the weights, given the same gradients.

A model trains with FP32 AdamW, and every contender applies the same gradients to its own copy of the
weights. Drift is ‖Δw − Δw₃₂‖ / ‖Δw₃₂‖ at the end.
"""

import argparse
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from corpus import Corpus, standard_library
from gpt import GPT
from torch import Tensor, nn

from benchmarks.common import OURS, Factory, fused_adamw, peers, print_table

LR = 1e-3


class Workload(NamedTuple):
    model: nn.Module
    loss: Callable[[int], Tensor]
    kinds: dict[str, nn.Parameter]


def word_corpus(vocabulary: int, **sizes: int) -> Corpus:
    """Words of Python source, so most rows of an embedding get no gradient in a step."""
    words = re.findall(r"\w+|[^\w\s]", standard_library())
    numbers = {word: number for number, (word, _) in enumerate(Counter(words).most_common(vocabulary - 1), start=1)}
    return Corpus(torch.tensor([numbers.get(word, 0) for word in words]), **sizes)


def language_model() -> Workload:
    corpus, model = word_corpus(4096, batch_size=8), GPT(vocabulary=4096)
    block = model.blocks[0]
    kinds = {"Embedding": model.embedding, "Attention": block.attention_in, "MLP": block.mlp_out, "Head": model.head}
    return Workload(
        model, lambda step: model(corpus.batch(step)), {kind: layer.weight for kind, layer in kinds.items()}
    )


def convolutional_net() -> Workload:
    """Classifies scikit-learn's handwritten digits, with noise so that it never fits them perfectly."""
    from sklearn.datasets import load_digits

    images, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    images = images.float().view(-1, 1, 8, 8) / 8 - 1
    layers = [nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()]
    model = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(1024, 64), nn.ReLU(), nn.Linear(64, 10))

    def loss(step: int) -> Tensor:
        chosen = torch.randint(len(images), (32,))
        return nn.functional.cross_entropy(model(images[chosen] + torch.randn(32, 1, 8, 8)), labels[chosen])

    return Workload(model, loss, {"Convolution": model[2].weight, "Classifier": model[7].weight})


def replay(workload: Workload, contenders: dict[str, Factory], beta2: float, steps: int) -> dict[str, list[float]]:
    """Each contender's drift on each kind of tensor, and then its longest step in learning rates."""
    options = {"lr": LR, "betas": (0.9, beta2), "weight_decay": 0.0}
    tracked = list(workload.kinds.values())
    starts = [param.detach().clone() for param in tracked]
    trainer = fused_adamw(workload.model.parameters(), **options)
    copies = {name: [nn.Parameter(start.clone()) for start in starts] for name in contenders}
    optimizers = {name: factory(copies[name], **options) for name, factory in contenders.items()}
    longest = dict.fromkeys(contenders, 0.0)
    for step in range(steps):
        trainer.zero_grad()
        workload.loss(step).backward()
        trainer.step()
        for name, optimizer in optimizers.items():
            before = [copy.detach().clone() for copy in copies[name]]
            for copy, param in zip(copies[name], tracked):
                copy.grad = param.grad.clone()
            optimizer.step()
            moved = max(old.sub_(new.detach()).abs_().max().item() for old, new in zip(before, copies[name]))
            longest[name] = max(longest[name], moved / LR)
    return {
        name: [
            ((copy - param).norm() / (param - start).norm()).item() for copy, param, start in zip(own, tracked, starts)
        ]
        + [longest[name]]
        for name, own in copies.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    contenders = {"torch AdamW": fused_adamw} | OURS | ({} if arguments.no_peers else peers())

    for beta2 in (0.999, 0.95):
        torch.manual_seed(0)
        workloads = [language_model(), convolutional_net()]
        results = [replay(workload, contenders, beta2, arguments.steps) for workload in workloads]

        def rows(results: list[dict[str, list[float]]] = results) -> Iterator[list[str]]:
            for name in contenders:
                drifts = [drift for result in results for drift in result[name][:-1]]
                mean = statistics.geometric_mean(drifts) if all(drifts) else 0
                longest = max(result[name][-1] for result in results)
                yield [name, *(f"{drift:.3f}" for drift in [*drifts, mean]), f"{longest:.1f}"]

        kinds = [kind for workload in workloads for kind in workload.kinds]
        header = ["Optimizer", *kinds, "Geometric mean", "Longest step / lr"]
        print_table(f"Drift after {arguments.steps} steps at β₂ = {beta2}", header, rows())


if __name__ == "__main__":
    main()
