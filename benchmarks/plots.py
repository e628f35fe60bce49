"""Draws the plots in docs/ from what the `step` and `finetune` benchmarks last measured."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.common import CACHE
from benchmarks.finetune import MEASURED_AT

DOCS = Path(__file__).parent.parent / "docs"
LINES = {"": "-", "torch AdamW": "-", "masters": "--"}


def time_against_memory() -> None:
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for name, (ratio, size) in json.loads((CACHE / "step.json").read_text()).items():
        marker = {"lowbit": "o", "torchao": "s", "torch": "*"}.get(name.split()[0], "^")
        axes.scatter(size, ratio, label=name, marker=marker, s=60)
    axes.set(xlabel="State bytes per parameter", ylabel="Step time over fused FP32 AdamW", yscale="log", xlim=(0, 8.5))
    axes.yaxis.set_major_formatter("{x:g}×")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(DOCS / "time-and-memory.png", dpi=110)


def finetune_curves() -> None:
    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    title, results = next(iter(json.loads((CACHE / "finetune.json").read_text()).items()))
    formats = list(dict.fromkeys(name.split(",")[0] for name in results))
    for name, curves in results.items():
        format, _, variant = name.partition(", ")
        style = {"color": f"C{formats.index(format)}", "linestyle": LINES.get(variant, ":"), "linewidth": 1.2}
        axes.plot(MEASURED_AT, np.mean(curves, axis=0), label=name, **style)
    axes.set(title=f"lr {title}", xlabel="Step", ylabel="Loss on unseen text")
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    figure.savefig(DOCS / "finetune.png", dpi=100)


if __name__ == "__main__":
    time_against_memory()
    finetune_curves()
