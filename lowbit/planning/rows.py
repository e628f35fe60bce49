"""The peak memory of each way to train a model, from its resting sizes and one traced pass."""

import textwrap
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.formats.catalog import MIN_QUANTIZED_SIZE, gradient_encoding
from lowbit.insight.report import bytes_of, memory_report
from lowbit.insight.sizes import format_size, format_table
from lowbit.planning.timeline import Timeline
from lowbit.recipes import RECIPES, Recipe, trains_adapter
from lowbit.tensor import QuantizedGradient, access

_CONTEXT, _FRAGMENTATION = 10**9, 0.05  # room for CUDA's context and workspaces, in bytes, and as a share of the peak


@dataclass(frozen=True)
class Settings:
    batch_size: int
    sequence_length: int
    accumulation_steps: int
    devices: int
    activation_checkpointing: bool
    chunked_loss: bool
    lora_rank: int
    trainer: str | None


@dataclass(frozen=True)
class Row:
    """Bytes on each device. Without a trace, the activations and the transient are 0, and the peak is a sum."""

    weights: int  # with a reference model
    gradients: int
    state: int  # with the masters
    host: int  # offloaded state, residuals and gradients
    activations: int
    transient: int
    peak: int
    rollouts: int = 0  # their keys and values, which are gone before backward

    @property
    def needed(self) -> int:
        """The peak, with room for the CUDA context and for fragmentation."""
        return int(self.peak * (1 + _FRAGMENTATION)) + _CONTEXT


@dataclass(frozen=True, repr=False)
class Plan:
    """What `lowbit.plan` returns. Print it, or read `rows`, `peak_bytes`, `fits` and `recommended`."""

    description: str
    settings: Settings
    memory: int | None
    rows: dict[str, Row]
    lines: dict[str, str]  # that apply each of lowbit's rows, from the safest down
    why_untraced: str | None = None
    smallest_change: tuple[str, str] | None = None  # if nothing fits: a row, and the change with which it would
    longest_sequence: int | None = None  # that was traced, and fits with the recommended row

    @property
    def peak_bytes(self) -> dict[str, int]:
        return {name: row.peak for name, row in self.rows.items()}

    @property
    def needed_bytes(self) -> dict[str, int]:
        """The peak, with room for the CUDA context and for fragmentation."""
        return {name: row.needed for name, row in self.rows.items()}

    @property
    def fits(self) -> dict[str, bool | None]:
        """None where that is not known."""
        verdict = None if self.why_untraced else True
        if self.memory is None:
            return dict.fromkeys(self.rows)
        return {name: verdict if size <= self.memory else False for name, size in self.needed_bytes.items()}

    @property
    def recommended(self) -> str | None:
        """The safest of lowbit's rows that fits."""
        return next((name for name in self.lines if self.fits[name]), None)

    @property
    def nearest(self) -> str:
        """The row with the lowest peak."""
        return min(self.rows, key=self.peak_bytes.__getitem__)

    def to_dict(self) -> dict[str, Any]:
        """For JSON."""
        derived = ("peak_bytes", "needed_bytes", "fits", "recommended")
        return asdict(self) | {name: getattr(self, name) for name in derived}

    def table(self) -> str:
        """The rows, as they are printed."""
        table = [["", "Weights", "Gradients", "State", "Activations", "Transient", "Peak", "Fits"]]
        for name, x in self.rows.items():
            traced = ["?"] * 2 if self.why_untraced else [format_size(x.activations), format_size(x.transient)]
            fits = {True: "yes", False: "no", None: "?"}[self.fits[name]]
            peak = "over " * bool(self.why_untraced) + format_size(x.peak)
            table.append([name, *map(format_size, (x.weights, x.gradients, x.state)), *traced, peak, fits])
        return "\n".join(format_table([row[: None if self.memory else -1] for row in table]))

    def __repr__(self) -> str:
        own = self.settings
        run = f"{own.batch_size} x {own.sequence_length:,} tokens, {own.accumulation_steps} micro-batch(es) in a step, "
        run += f"{'with' if own.activation_checkpointing else 'no'} activation checkpointing, "
        run += f"{'a chunked' if own.chunked_loss else 'the whole'} loss"
        run += f", on each of {own.devices} devices under FSDP2" * (own.devices > 1)
        run += f", for {own.trainer}" * bool(own.trainer)
        notes = [
            "stock is torch.optim.AdamW. The parts do not all exist at once, so the peak is less than their sum. A "
            "row fits if that leaves 1 GB for the CUDA context and 5% for fragmentation. offload also "
            f"takes {format_size(self.rows['offload'].host)} of the host's memory for each device.",
            self.why_untraced and f"Activations are not counted, as the step could not be traced: {self.why_untraced}",
        ]
        lines = [self.description, run, "", self.table(), ""]
        return "\n".join([*lines, *(textwrap.fill(note, 100) for note in notes if note), "", self._advice()])

    def _advice(self) -> str:
        if self.memory is None:
            return "Name the device's memory, as in 24GB, to see what fits."
        limit = format_size(self.memory)
        if self.recommended:
            name, spare = self.recommended, format_size(self.memory - self.needed_bytes[self.recommended])
            spare += (
                f" to spare, or sequences of {self.longest_sequence:,} tokens" if self.longest_sequence else " to spare"
            )
            return f'The safest that fits in {limit} is "{name}", with {spare}:\n    {self.lines[name]}'
        if None in self.fits.values():
            return f"Whether a row fits in {limit} depends on its activations."
        remedy = ' "{}" would fit with {}.'.format(*self.smallest_change) if self.smallest_change else ""
        needed = format_size(self.needed_bytes[self.nearest])
        return f'Nothing fits in {limit}. The nearest is "{self.nearest}", which needs {needed}.{remedy}'


class Variant(NamedTuple):
    """A model on the meta device, with its weights as some rows hold them."""

    model: nn.Module
    timeline: Timeline | None


def rows_for(variants: dict[str, Variant], settings: Settings) -> dict[str, Row]:
    """`variants` is by the row's name."""
    return {
        name: _with_trainer(_row(x, RECIPES.get(name), settings), name, x.model, settings)
        for name, x in variants.items()
    }


def _with_trainer(row: Row, name: str, model: Any, settings: Settings) -> Row:
    """What the trainer holds beside a plain step. Under an adapter, the base is its own reference."""
    has_reference = settings.trainer in ("dpo", "grpo") and name != "qlora" and not trains_adapter(model)
    reference = has_reference * bytes_of(model.parameters()) // settings.devices
    peak, head = row.peak, compat.output_embeddings(model)
    if name == "stock" and settings.chunked_loss and head is not None:
        peak += 8 * head.weight.numel()  # TRL's own loss sums the head's gradient in FP32, and copies it
    if settings.trainer == "grpo" and hasattr(model, "config"):
        row = replace(row, rollouts=_rollout_bytes(model.config.get_text_config(), settings))
        peak = max(peak, row.weights + row.state + row.rollouts)
    return replace(row, weights=row.weights + reference, peak=peak + reference)


def _rollout_bytes(config: Any, settings: Settings) -> int:
    """The keys and values of all of a step's sequences, in 16 bits."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = heads * (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
    tokens = settings.batch_size * settings.accumulation_steps * settings.sequence_length
    return int(4 * config.num_hidden_layers * width * tokens)


def _row(variant: Variant, recipe: Recipe | None, settings: Settings) -> Row:
    (model, timeline), devices = variant, settings.devices
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    optimizer = torch.optim.AdamW(trained.values() or [torch.empty(0)])
    served = bytes_of(model.parameters()) // devices + bytes_of(model.buffers())
    sizes = memory_report(model, recipe._replace(offloads=False).convert(optimizer) if recipe else optimizer).bytes
    weights = sizes["weights"] // devices + bytes_of(model.buffers())
    state = (sizes["state"] + sizes["masters"]) // devices
    format, accumulates = recipe and recipe.gradients, settings.accumulation_steps > 1
    held = {name: _gradient_bytes(param, format) // devices for name, param in trained.items()}
    host = 0
    if recipe and recipe.offloads:
        host = weights - served + state + sum(_gradient_bytes(param, None) for param in trained.values()) // devices
        weights, state, held = served, 0, {}
    gradients = sum(held.values())
    if timeline is None:
        return Row(weights, gradients, state, host, 0, 0, weights + gradients + state)
    # A gradient that is quantized exists in both forms for a moment.
    before = accumulate((held.get(stage.name or "", 0) for stage in timeline.stages), initial=0)
    peak = max(
        stage.peak + (gradients if accumulates else earlier + bool(format) * held.get(stage.name or "", 0))
        for stage, earlier in zip(timeline.stages, before)
    )
    gathered = _gathered_bytes(model) if devices > 1 else 0
    transient = timeline.largest_transient + gathered
    return Row(weights, gradients, state, host, timeline.activations, transient, weights + state + peak + gathered)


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
