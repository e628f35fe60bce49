"""Builds a model on the meta device in each form that `lowbit.plan` compares, and traces its step."""

import copy
import fnmatch
import itertools
import os
import re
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
from lowbit.planning.rows import Plan, Settings, Variant, rows_for
from lowbit.planning.timeline import trace
from lowbit.pretrained.layouts import layout_for
from lowbit.recipes import RECIPES, trains_adapter
from lowbit.tensor import QuantizedWeight

_APPLY = 'lowbit.apply_recipe(trainer, "{}")'
# From the safest down, each with the line that applies it.
_LINES = {
    **{name: _APPLY.format(name) for name in RECIPES},
    "offload": 'Trainer(..., optimizer_cls_and_kwargs=(lowbit.optim.AdamW4bit, {"offload": True})), then '
    + _APPLY.format("smallest"),
    "qlora": "peft.get_peft_model({}, peft.LoraConfig(r=16, target_modules='all-linear')), then "
    + _APPLY.format("smallest"),
}
_RANK = 16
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
) -> Plan:
    """Find the peak memory of stock AdamW, each recipe, offloading and QLoRA, without loading a weight. Print it.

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

    Example:
        >>> from transformers import LlamaConfig
        >>> lowbit.plan(LlamaConfig(num_hidden_layers=4), sequence_length=512, memory="8GB").recommended
        'safest'
    """
    settings = Settings(
        batch_size, sequence_length, accumulation_steps, devices, activation_checkpointing, chunked_loss
    )
    for name in ("batch_size", "sequence_length", "accumulation_steps", "devices"):
        if type(value := getattr(settings, name)) is not int or not 0 < value < 1 << 24:
            raise ValueError(f"{name} must be a whole number from 1 up to 16 million, not {value!r}.")
    limit = None if memory is None else parse_size(memory)
    own = _meta_copy(name_or_model) if isinstance(name_or_model, nn.Module) else _built_from(name_or_model)
    if chunked_loss and getattr(getattr(own, "config", None), "is_encoder_decoder", False):
        raise ValueError("A chunked loss is planned only for models without an encoder. Leave out chunked_loss.")
    formats = sorted({param.format for param in own.parameters() if isinstance(param, QuantizedWeight)})
    failures: list[str] = []

    def traced(model: nn.Module) -> Variant:
        try:
            return Variant(model, None if failures else trace(model, lambda: _loss(model, settings)))
        except Exception as error:
            failures.append(f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
            return Variant(model, None)

    small, adapted = _meta_copy(own), _meta_copy(own)
    RECIPES["smallest"].quantize_weights(small, RECIPES["smallest"].weights_of(small))
    if not formats and choose_weights(adapted, filters.matrices, 4):
        quantize_(adapted, "nf4", filters.matrices)
    first = traced(own)
    variants = [traced(dequantize_(_meta_copy(own))), first, first] if formats else [first, first, traced(small)]
    variants.append(traced(_with_adapters(adapted)))
    rows = rows_for(*(x._replace(timeline=None) if failures else x for x in variants), settings)  # type: ignore[call-arg, arg-type]

    label = os.fspath(name_or_model) if isinstance(name_or_model, str | os.PathLike) else type(own).__name__
    dtype = dtype_name(next(own.parameters()).dtype)
    description = (
        f"{label}: {sum(map(Tensor.numel, own.parameters())):,} parameters in {' and '.join(formats) or dtype}"
    )
    loading = "lowbit.load_pretrained(name)" if formats else 'lowbit.load_pretrained(name, "nf4")'
    lines = _LINES | {"qlora": _LINES["qlora"].format(loading)}
    return Plan(description, settings, limit, rows, lines, failures[0] if failures else None)


def _meta_copy(model: nn.Module) -> nn.Module:
    memo: dict[int, Any] = {id(buffer): buffer.detach().to("meta") for buffer in model.buffers()}
    memo |= {id(param): nn.Parameter(param.detach().to("meta"), param.requires_grad) for param in model.parameters()}
    if not memo:
        raise ValueError("This module has no parameters. Pass a model, its name or its config.")
    return copy.deepcopy(model, memo)


def _built_from(source: Any) -> nn.Module:
    compat.require_library("transformers", "checkpoints")
    import transformers

    from lowbit.pretrained.load.folder import Folder
    from lowbit.pretrained.load.transformers import class_named_by, config_class_for, on_meta_device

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


def _with_adapters(model: nn.Module) -> nn.Module:
    """LoRA on each linear layer but the head, in FP32 as PEFT has it. PEFT itself is slow to import."""
    if trains_adapter(model):
        return model
    heads = filters.heads_of(model.requires_grad_(False))
    for layer in [x for x in model.modules() if filters.is_linear(x, "") and hasattr(x, "weight") and x not in heads]:
        inputs, outputs = layer.weight.shape[:: -1 if isinstance(layer, nn.Linear) else 1]  # type: ignore[index]
        sizes = itertools.pairwise((inputs, _RANK, outputs))
        layer.lora = nn.Sequential(*(nn.Linear(*each, False, "meta", torch.float32) for each in sizes))
        layer.register_forward_hook(lambda x, args, result: (result + x.lora(args[0].float()) * 2).to(result.dtype))
    return model


def _loss(model: Any, settings: Settings) -> Tensor:
    if getattr(model, "main_input_name", None) != "input_ids":
        raise TypeError("lowbit can make up the input only of transformers' models that take tokens")
    tokens = torch.zeros(settings.batch_size, settings.sequence_length, dtype=torch.long, device="meta")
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
