"""Draws the plot in docs/ from what the `finetune` benchmark last measured."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.common import CACHE
from benchmarks.quality.finetune import MEASURED_AT

DOCS = Path(__file__).parent.parent / "docs"
LINES = {"": "-", "torch AdamW": "-", "masters": "--"}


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
    finetune_curves()
