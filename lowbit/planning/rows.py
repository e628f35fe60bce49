"""The peak memory of each way to train a model, from its resting sizes and one traced pass."""

import textwrap
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowbit.formats.catalog import MIN_QUANTIZED_SIZE, gradient_encoding
from lowbit.insight.report import bytes_of, memory_report
from lowbit.insight.sizes import format_size, format_table
from lowbit.planning.timeline import Timeline
from lowbit.recipes import RECIPES, Recipe
from lowbit.tensor import QuantizedGradient, access


@dataclass(frozen=True)
class Settings:
    batch_size: int
    sequence_length: int
    accumulation_steps: int
    devices: int
    activation_checkpointing: bool
    chunked_loss: bool


@dataclass(frozen=True)
class Row:
    """Bytes on each device. The last three are those of a model that could be traced, and otherwise 0, 0 and a sum."""

    weights: int
    gradients: int
    state: int  # with the masters
    host: int  # offloaded state
    activations: int
    transient: int
    peak: int


@dataclass(frozen=True, repr=False)
class Plan:
    """What `lowbit.plan` returns. Print it, or read `rows`, `peak_bytes`, `fits` and `recommended`."""

    description: str
    settings: Settings
    memory: int | None
    rows: dict[str, Row]
    lines: dict[str, str]  # that apply each of lowbit's rows, from the safest down
    why_untraced: str | None = None

    @property
    def peak_bytes(self) -> dict[str, int]:
        return {name: row.peak for name, row in self.rows.items()}

    @property
    def fits(self) -> dict[str, bool | None]:
        """None where that is not known."""
        verdict = None if self.why_untraced else True
        if self.memory is None:
            return dict.fromkeys(self.rows)
        return {name: verdict if row.peak <= self.memory else False for name, row in self.rows.items()}

    @property
    def recommended(self) -> str | None:
        """The safest of lowbit's rows that fits."""
        return next((name for name in self.lines if self.fits[name]), None)

    def to_dict(self) -> dict[str, Any]:
        """For JSON."""
        return asdict(self) | {"peak_bytes": self.peak_bytes, "fits": self.fits, "recommended": self.recommended}

    def __repr__(self) -> str:
        own, header = self.settings, ["", "Weights", "Gradients", "State", "Activations", "Transient", "Peak", "Fits"]
        table = [header]
        for name, x in self.rows.items():
            traced = ["?"] * 2 if self.why_untraced else [format_size(x.activations), format_size(x.transient)]
            fits = {True: "yes", False: "no", None: "?"}[self.fits[name]]
            peak = "over " * bool(self.why_untraced) + format_size(x.peak)
            table.append([name, *map(format_size, (x.weights, x.gradients, x.state)), *traced, peak, fits])
        run = f"{own.batch_size} x {own.sequence_length:,} tokens, {own.accumulation_steps} micro-batch(es) in a step, "
        run += f"{'with' if own.activation_checkpointing else 'no'} activation checkpointing, "
        run += f"{'a chunked' if own.chunked_loss else 'the whole'} loss"
        run += f", on each of {own.devices} devices under FSDP2" * (own.devices > 1)
        notes = [
            "stock is torch.optim.AdamW. The parts do not all exist at once, so the peak is less than their sum. It "
            "leaves out the CUDA context and the libraries' workspaces, about 1 GB, and fragmentation. offload also "
            f"takes {format_size(self.rows['offload'].host)} of the host's memory for each device.",
            self.why_untraced and f"Activations are not counted, as the step could not be traced: {self.why_untraced}",
        ]
        lines = [self.description, run, "", *format_table([row[: None if self.memory else -1] for row in table]), ""]
        return "\n".join([*lines, *(textwrap.fill(note, 100) for note in notes if note), "", self._advice()])

    def _advice(self) -> str:
        if self.memory is None:
            return "Name the device's memory, as in 24GB, to see what fits."
        limit = format_size(self.memory)
        if self.recommended:
            name, spare = self.recommended, format_size(self.memory - self.peak_bytes[self.recommended])
            return f'The safest that fits in {limit} is "{name}", with {spare} to spare:\n    {self.lines[name]}'
        if None in self.fits.values():
            return f"Whether a row fits in {limit} depends on its activations."
        name, own = min(self.rows, key=self.peak_bytes.__getitem__), self.settings
        row, remedies = self.rows[name], []
        if row.weights + row.gradients + row.state < self.memory:
            remedies += ["activation checkpointing"] * (not own.activation_checkpointing)
            remedies += ["a chunked loss, as SFTTrainer's"] * (not own.chunked_loss)
            remedies += ["a smaller batch, with accumulation"] * (own.batch_size > 1) + ["shorter sequences"]
        remedies += ["more devices", f"{format_size(row.peak)} on each"]
        return f'Nothing fits in {limit}. The nearest is "{name}", which needs one of: {"; ".join(remedies)}.'


class Variant(NamedTuple):
    """A model on the meta device, with its weights as some rows hold them."""

    model: nn.Module
    timeline: Timeline | None


def rows_for(plain: Variant, own: Variant, small: Variant, adapted: Variant, settings: Settings) -> dict[str, Row]:
    """`own` has the format that the model was published in, and `small` that of the smallest recipe."""
    rows = {"stock": _row(plain, None, settings)}
    rows |= {name: _row(small if each.weights else own, each, settings) for name, each in RECIPES.items()}
    smallest = rows["smallest"]
    rows["offload"] = replace(smallest, state=0, host=smallest.state, peak=smallest.peak - smallest.state)
    return rows | {"qlora": _row(adapted, RECIPES["smallest"]._replace(state="8bit"), settings, is_adapter=True)}


def _row(variant: Variant, recipe: Recipe | None, settings: Settings, is_adapter: bool = False) -> Row:
    (model, timeline), devices = variant, settings.devices
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    optimizer = torch.optim.AdamW(trained.values() or [torch.empty(0)])
    sizes = memory_report(model, recipe.convert(optimizer) if recipe else optimizer).bytes
    weights = sizes["weights"] // devices + bytes_of(model.buffers())
    state = (sizes["state"] + sizes["masters"]) // devices
    format, accumulates = recipe and recipe.gradients, settings.accumulation_steps > 1
    is_freed = format and not accumulates and devices == 1 and not is_adapter
    held = {name: 0 if is_freed else _gradient_bytes(param, format) // devices for name, param in trained.items()}
    gradients = sum(held.values())
    if timeline is None:
        return Row(weights, gradients, state, 0, 0, 0, weights + gradients + state)
    # A gradient that is quantized exists in both forms for a moment.
    before = accumulate((held.get(stage.name or "", 0) for stage in timeline.stages), initial=0)
    peak = max(
        stage.peak + (gradients if accumulates else earlier + bool(format) * held.get(stage.name or "", 0))
        for stage, earlier in zip(timeline.stages, before)
    )
    gathered = _gathered_bytes(model) if devices > 1 else 0
    transient = timeline.largest_transient + gathered
    return Row(weights, gradients, state, 0, timeline.activations, transient, weights + state + peak + gathered)


def _gradient_bytes(param: Tensor, format: str | None) -> int:
    if not format or param.numel() < MIN_QUANTIZED_SIZE:
        return param.numel() * param.element_size()
    return access.zeros(QuantizedGradient, gradient_encoding(format), param.shape, "meta").stored_bytes


def _gathered_bytes(model: nn.Module) -> int:
    """FSDP2 holds whole two blocks and all that is outside the blocks. It copies their gradients to send them."""
    lists = [each for each in model.modules() if isinstance(each, nn.ModuleList) and len(each)]
    blocks = [list(block.parameters()) for block in max(lists, key=lambda x: bytes_of(x.parameters()), default=())]
    inner = {param for block in blocks for param in block}
    outer = [param for param in model.parameters() if param not in inner]

    def gradients(params: list[nn.Parameter]) -> int:
        return sum(_gradient_bytes(param, None) for param in params if param.requires_grad)

    block = max(blocks, key=bytes_of, default=[])
    return bytes_of(outer) + 2 * bytes_of(block) + max(gradients(outer), 2 * gradients(block))
