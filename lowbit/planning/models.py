"""Builds a model on the meta device in each form that `lowbit.plan` compares, and traces its step."""

import copy
import fnmatch
import functools
import itertools
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.conversion import dequantize_, quantize_
from lowbit.formats.dtypes import dtype_name
from lowbit.insight.sizes import parse_size
from lowbit.nn import filters
from lowbit.nn.convert import choose_weights
from lowbit.nn.loss import linear_cross_entropy
from lowbit.planning.advice import longest_sequence, smallest_change
from lowbit.planning.rows import Plan, Settings, Variant, rows_for
from lowbit.planning.timeline import Timeline, trace
from lowbit.pretrained import gguf
from lowbit.pretrained.layouts import layout_for
from lowbit.recipes import RECIPES, trains_adapter
from lowbit.tensor import QuantizedWeight

_APPLY = 'lowbit.apply_recipe(trainer, "{}")'
_ADAPT = 'peft.get_peft_model(model, peft.LoraConfig(r={}, target_modules="all-linear")), then '
_TRAINERS = (None, "sft", "dpo", "grpo")
_SKIP_LISTS = ("ignore", "modules_to_not_convert", "llm_int8_skip_modules", "exclude_modules")


def plan(
    name_or_model: Any,
    batch_size: int = 1,
    sequence_length: int = 2048,
    accumulation_steps: int = 1,
    memory: int | str | None = None,
    devices: int = 1,
    *,
    activation_checkpointing: bool = True,
    chunked_loss: bool = False,
    lora_rank: int = 16,
    trainer: str | None = None,
) -> Plan:
    """Find the peak memory of stock AdamW and of each recipe, without loading a weight. Print it.

    Args:
        name_or_model: A name on the Hugging Face hub, a folder or a config, which is planned in BF16 or in its
            published format. Or any module, as it is.
        batch_size: Sequences in a micro-batch, on each device.
        sequence_length: Tokens in each.
        accumulation_steps: Micro-batches in a step.
        memory: Of each device, as "24GB", "24 GiB" or a number of bytes.
        devices: How many share the model under FSDP2.
        activation_checkpointing: Whether each block is computed again in backward.
        chunked_loss: Whether the logits never exist whole, as with `linear_cross_entropy`.
        lora_rank: Of the adapter that "qlora" trains, on all linear layers and experts.
        trainer: "sft" has a chunked loss. "dpo" has pairs and a reference model, and "grpo" a reference and rollouts.

    Example:
        >>> from transformers import LlamaConfig
        >>> lowbit.plan(LlamaConfig(num_hidden_layers=4), sequence_length=512, memory="10GB").recommended
        'safest'
    """
    if trainer not in _TRAINERS:
        raise ValueError(f"Unknown trainer {trainer!r}. Choose one of {', '.join(map(repr, _TRAINERS))}.")
    sizes, chunked_loss = (batch_size, sequence_length, accumulation_steps, devices), chunked_loss or trainer == "sft"
    settings = Settings(*sizes, activation_checkpointing, chunked_loss, lora_rank, trainer)
    for name in ("batch_size", "sequence_length", "accumulation_steps", "devices", "lora_rank"):
        if type(value := getattr(settings, name)) is not int or not 0 < value < 1 << 24:
            raise ValueError(f"{name} must be a whole number from 1 up to 16 million, not {value!r}.")
    limit = None if memory is None else parse_size(memory)
    own = _meta_copy(name_or_model) if isinstance(name_or_model, nn.Module) else _built_from(name_or_model)
    if chunked_loss and _has_encoder(own):
        raise ValueError("A chunked loss is planned only for models without an encoder. Leave out chunked_loss.")
    formats = sorted({param.format for param in own.parameters() if isinstance(param, QuantizedWeight)})
    failures: list[str] = []

    def traced(model: nn.Module) -> Variant:
        try:
            return Variant(model, None if failures else trace(model, lambda: _loss(model, settings)))
        except Exception as error:
            failures.append(f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
            return Variant(model, None)

    def under(recipe: str) -> nn.Module:
        model = _meta_copy(own)
        RECIPES[recipe].quantize_weights(model, RECIPES[recipe].weights_of(model))
        return model

    small, served, adapted = under("smallest"), under("offload"), _meta_copy(own)
    if not formats and choose_weights(adapted, filters.matrices, 4):
        quantize_(adapted, "nf4", filters.matrices)
    first = traced(own)
    variants = {"stock": traced(dequantize_(_meta_copy(own))) if formats else first, "safest": first, "balanced": first}
    variants["smallest"] = first if formats else traced(small)
    variants["offload"] = variants["smallest"]._replace(model=served)
    variants["qlora"] = traced(_with_adapters(adapted, lora_rank))
    rows = rows_for({name: x._replace(timeline=None) if failures else x for name, x in variants.items()}, settings)

    label = os.fspath(name_or_model) if isinstance(name_or_model, str | os.PathLike) else type(own).__name__
    dtype = dtype_name(next(own.parameters()).dtype)
    description = (
        f"{label}: {sum(map(Tensor.numel, own.parameters())):,} parameters in {' and '.join(formats) or dtype}"
    )
    lines = {name: _ADAPT.format(lora_rank) * x.needs_adapter + _APPLY.format(name) for name, x in RECIPES.items()}
    found = Plan(description, settings, limit, rows, lines, failures[0] if failures else None)
    if limit is None or failures:
        return found
    if best := found.recommended:
        config = own.config.get_text_config()  # type: ignore[operator, union-attr]
        most, needed = getattr(config, "max_position_embeddings", None), _needed_by(best, variants[best].model, limit)
        return replace(found, longest_sequence=longest_sequence(settings, rows[best].needed, needed, limit, most))
    can_chunk = not _has_encoder(own) and trainer is None
    for name in sorted(lines, key=found.peak_bytes.__getitem__):
        if change := smallest_change(settings, _needed_by(name, variants[name].model, limit), limit, can_chunk):
            return replace(found, smallest_change=(name, change))
    return found


def _needed_by(name: str, model: nn.Module, limit: int) -> Callable[[Settings], int]:
    """The bytes that a row needs with other settings. If its resting sizes are over the limit, it gives those."""

    @functools.cache
    def timeline(own: Settings) -> Timeline:
        twin = _meta_copy(model)
        return trace(twin, lambda: _loss(twin, own))

    def needed(own: Settings) -> int:
        if (resting := rows_for({name: Variant(model, None)}, own)[name].needed) > limit:
            return resting
        try:
            return rows_for({name: Variant(model, timeline(replace(own, devices=1)))}, own)[name].needed
        except (RuntimeError, ValueError, IndexError):  # the model refuses so long a sequence
            return 2 * limit

    return needed


def _has_encoder(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def _meta_copy(model: nn.Module) -> nn.Module:
    memo: dict[int, Any] = {id(buffer): buffer.detach().to("meta") for buffer in model.buffers()}
    memo |= {id(x): nn.Parameter(x.detach().to("meta").clone(), x.requires_grad) for x in model.parameters()}
    if not memo:
        raise ValueError("This module has no parameters. Pass a model, its name or its config.")
    twin = copy.deepcopy(model, memo)
    for module in (each for each in twin.modules() if hasattr(type(each), "main_input_name")):
        vars(module).pop("forward", None)  # a trainer's wrapper would still call the real model
    return twin


def _built_from(source: Any) -> nn.Module:
    compat.require_library("transformers", "checkpoints")
    import transformers

    from lowbit.pretrained.load.folder import Folder
    from lowbit.pretrained.load.transformers import class_named_by, config_class_for, on_meta_device

    if isinstance(source, str | os.PathLike) and gguf.is_gguf_name(source):
        return _built_from_gguf(Path(source).expanduser())
    if isinstance(source, str | os.PathLike):
        folder = Folder(source, {})
        model_class, quantization = class_named_by(folder.config), folder.quantization()
        config = config_class_for(folder.config, model_class, False).from_pretrained(
            folder.name, trust_remote_code=False
        )
    elif isinstance(source, transformers.PretrainedConfig):
        config = copy.deepcopy(source)
        model_class = class_named_by({"architectures": config.architectures})
        parts = (config, config.get_text_config(decoder=True))
        quantization = next(filter(None, (getattr(each, "quantization_config", None) for each in parts)), None)
    else:
        raise TypeError(f"Expected a name, a folder, a transformers config or a module, not {type(source).__name__}.")
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    model = on_meta_device(model_class, config, trust_remote_code=False).to(torch.bfloat16)
    if quantization:
        _quantize_as(model, quantization if isinstance(quantization, dict) else quantization.to_dict())
    return model


def _built_from_gguf(path: Path) -> nn.Module:
    file = gguf.module("model_file").ModelFile(path)
    with torch.device("meta"):
        model = file.model_class(file.config).to(torch.bfloat16)
    for kind in {file.kind_of(name) for name in file.places if file.storage_of(name)}:
        chosen = {model.get_parameter(name) for name in file.places if file.kind_of(name) == kind}
        quantize_(model, kind.lower(), lambda x, _, own=chosen: not own.isdisjoint(x.parameters(recurse=False)))  # type: ignore[misc]
    return model


def _quantize_as(model: nn.Module, config: dict[str, Any]) -> None:
    options: dict[str, Any]
    if config.get("quant_method") == "lowbit":
        options, holds_linears = (
            {key: config[key] for key in ("format", "block_size", "zero_point") if key in config},
            True,
        )
    else:
        layout = layout_for(config)
        options, holds_linears = layout.quantize_options(), layout.holds_linears
    skipped = [each for key in _SKIP_LISTS for each in config.get("quantization", config).get(key) or ()]
    patterns = [x[3:] if x.startswith("re:") else rf"(.*\.)?({fnmatch.translate(x)[:-2]})(\.|$)" for x in skipped]
    is_skipped = re.compile("|".join(f"(?:{each})" for each in patterns) or "(?!)").match

    def is_chosen(module: nn.Module, name: str) -> bool:
        is_held = not filters.is_linear(module, name) or holds_linears
        return filters.matrices(module, name) and is_held and not is_skipped(name)

    quantize_(model, filter_fn=is_chosen, **options)


def _with_adapters(model: nn.Module, rank: int) -> nn.Module:
    """LoRA in FP32 on each expert and each linear layer but the head, as in PEFT, which is slow to import."""
    if trains_adapter(model):
        return model
    heads = filters.heads_of(model.requires_grad_(False))
    for layer in [x for x in model.modules() if filters.is_linear(x, "") and hasattr(x, "weight") and x not in heads]:
        inputs, outputs = layer.weight.shape[:: -1 if isinstance(layer, nn.Linear) else 1]  # type: ignore[index]
        sizes = itertools.pairwise((inputs, rank, outputs))
        layer.lora = nn.Sequential(*(nn.Linear(*each, False, "meta", torch.float32) for each in sizes))
        layer.register_forward_hook(lambda x, args, result: (result + x.lora(args[0].float()) * 2).to(result.dtype))
    for module in [x for name, x in model.named_modules() if name.endswith(".experts")]:
        # Each of two fused projections gets the whole rank.
        stacks = [(*x.shape, rank * (1 + ("gate_up" in key))) for key, x in module.named_parameters() if x.dim() == 3]
        shapes = [shape for count, rows, columns, r in stacks for shape in ((count, rows, r), (count, r, columns))]
        module.lora = nn.ParameterList(torch.empty(x, dtype=torch.float32, device="meta") for x in shapes)
        module.register_forward_hook(_with_whole_updates)
    return model


def _with_whole_updates(experts: Any, args: Any, result: Tensor) -> Tensor:
    """PEFT multiplies the two factors out for all experts, and adds that to the weights."""
    factors = [each.to(result.dtype) for each in experts.lora]
    return result + sum((left @ right).square().sum() for left, right in zip(factors[::2], factors[1::2]))


def _loss(model: Any, settings: Settings) -> Tensor:
    if getattr(model, "main_input_name", None) != "input_ids":
        raise TypeError("lowbit can make up the input only of transformers' models that take tokens")
    rows = settings.batch_size * (2 if settings.trainer == "dpo" else 1)
    tokens = torch.zeros(rows, settings.sequence_length, dtype=torch.long, device="meta")
    for module in model.modules():  # `train()` would look for kernels for the meta device
        module.training = True
    model.config.use_cache = False
    if "flash" in str(model.config._attn_implementation):
        model.set_attn_implementation("sdpa")  # which is traced as the same kind of kernel
    if settings.activation_checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    elif model.is_gradient_checkpointing:
        model.gradient_checkpointing_disable()
    head = model.get_output_embeddings()
    if head is not None and settings.chunked_loss:
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        hidden = base.base_model(input_ids=tokens).last_hidden_state
        return linear_cross_entropy(hidden, head.weight, tokens, head.bias)
    if head is None:
        return model(input_ids=tokens)[0].float().sum()
    return model(input_ids=tokens, labels=tokens).loss
