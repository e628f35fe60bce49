"""How much of a LoRA adapter's gain in held-out loss is left after it is merged into Pythia-14M's NF4 weights.

Each way's model is exported for bitsandbytes, and the loss is that of the export. It takes about five minutes.
"""

import copy
import statistics
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import peft
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

import lowbit
from benchmarks.common import print_table
from benchmarks.quality.published import held_out_loss, save_source, split_rows, train

RUNS = {"Small update": (100, 1e-4), "Larger update": (300, 5e-4)}  # steps and rate
SEEDS, CALIBRATION_ROWS = 3, 128


def adapted(folder: str, seed: int) -> Any:
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=16, lora_alpha=16, target_modules="all-linear")
    return peft.get_peft_model(lowbit.load_pretrained(folder, "nf4", dtype=torch.float32), config)


def to_nearest(model: Any, rows: Tensor) -> nn.Module:
    return lowbit.quantize_(lowbit.dequantize_(model).merge_and_unload(), "nf4")


def stochastically(model: Any, rows: Tensor) -> nn.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return model.merge_and_unload()


class ThroughRounding(nn.Module):
    """The layer sees base plus adapter as a weight with random residuals would serve it."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.factors = nn.ModuleList([layer.lora_B.default, layer.lora_A.default])
        started = nn.Linear(1, 1, bias=False)
        started.weight = nn.Parameter(layer.base_layer.weight.detach().clone())
        started.weight.grad = torch.zeros(started.weight.shape)
        lowbit.optim.SGD8bit([started.weight], lr=0).step()
        self.exact = lowbit.full_precision_state_dict(started)["weight"]

    def forward(self, _: Tensor) -> Tensor:
        values = self.exact + self.factors[0].weight @ self.factors[1].weight
        return values + (lowbit.quantize(values.detach(), "nf4").dequantize() - values).detach()


def trained_through_rounding(model: Any, rows: Tensor, rate: float) -> nn.Module:
    ways = {each.base_layer: ThroughRounding(each) for each in model.modules() if hasattr(each, "lora_A")}
    model = lowbit.dequantize_(model.unload())
    for layer, way in ways.items():
        parametrize.register_parametrization(layer, "weight", way)
    train(model, torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], rate), rows)
    for layer in ways:
        parametrize.remove_parametrizations(layer, "weight")
    return lowbit.quantize_(model, "nf4")


WAYS: dict[str, Callable[[Any, Tensor], nn.Module]] = {
    "Round to nearest": to_nearest,
    "Round stochastically, as `merge_and_unload` does": stochastically,
    "`merge_adapter`": lambda model, rows: lowbit.merge_adapter(model, rows[:CALIBRATION_ROWS].split(16)),
}
THROUGH = "Train the adapter through the rounding"


def shares(folder: str, steps: int, rate: float, seed: int) -> dict[str, float]:
    model, (rows, held_out) = adapted(folder, seed), split_rows(seed)
    before = held_out_loss(model, held_out)
    train(model, torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], rate), rows[:steps])
    gain = before - held_out_loss(model, held_out)
    merged = {name: way(copy.deepcopy(model), rows[:steps]) for name, way in WAYS.items()}
    merged[THROUGH] = trained_through_rounding(adapted(folder, seed), rows[:steps], rate)

    def served_loss(model: nn.Module) -> float:
        with tempfile.TemporaryDirectory() as export:
            lowbit.export_pretrained(model, export, "bitsandbytes")
            return held_out_loss(lowbit.load_pretrained(export), held_out)

    return {name: (before - served_loss(each)) / gain for name, each in merged.items()}


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        save_source(folder)
        found = [[shares(folder, *run, seed) for seed in range(SEEDS)] for run in RUNS.values()]

    def cell(runs: list[dict[str, float]], name: str) -> str:
        return f"{statistics.mean(x[name] for x in runs):.0%} ({min(x[name] for x in runs):.0%} at least)"

    rows = ([name, *(cell(runs, name) for runs in found)] for name in found[0][0])
    print_table(f"Share of the adapter's gain that the export keeps, {SEEDS} seeds", ["Way", *RUNS], rows)


if __name__ == "__main__":
    main()
