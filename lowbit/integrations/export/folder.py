"""Decides what each of a transformers model's tensors becomes, and has transformers write the folder."""

import copy
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, revert_weight_conversion

from lowbit import compat
from lowbit.checkpoint.drafts import drafting
from lowbit.checkpoint.plain import full_precision, gathered
from lowbit.checkpoint.ranks import Ranks
from lowbit.checkpoint.run import Optimizers, Run
from lowbit.formats.layout import Layout
from lowbit.integrations.export import adapter, readers
from lowbit.integrations.export.layouts import LAYOUTS, ForeignLayout, Matrix
from lowbit.integrations.export.report import ExportReport
from lowbit.notices import warn_once
from lowbit.optim.state.spec import MASTER
from lowbit.tensor import QuantizedWeight

_LAST_BITS = 1e-6  # a scale that is computed again may differ in its last bit
_NEVER_PACKED = (nn.Embedding, nn.Conv1d, nn.ConvTranspose1d, nn.LayerNorm)
_MODEL_FILE = re.compile(r"config\.json|(pytorch_)?model(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?")


def export(model: nn.Module, path: str | os.PathLike[str], layout_name: str, optimizer: Optimizers) -> ExportReport:
    if layout_name not in LAYOUTS:
        raise ValueError(f"Unknown layout {layout_name!r}. Choose one of {', '.join(map(repr, LAYOUTS))}.")
    if os.path.isfile(path):
        raise ValueError(f"{path} is a file. Name a folder.")
    run = Run(model, optimizer)
    skeleton = _skeleton_of(run.model)
    base, added, replaced = _parts_of(run, skeleton, layout_name)
    if not added:
        adapter.refuse_earlier_adapter(path)
    if offloaded := [name for name, tensor in base.items() if tensor.is_meta]:
        raise ValueError(f"{offloaded[0]!r} is offloaded or has no values. Load the whole model on the CPU first.")
    matrices = _packable(skeleton, {name: x for name, x in base.items() if name not in replaced}, LAYOUTS[layout_name])
    matrices = _usable_by_readers(skeleton, matrices, LAYOUTS[layout_name])
    if not matrices:
        raise ValueError(
            f"This model has no quantized nn.Linear, or other layer, that it could use in {layout_name}' form. "
            "Quantize it first, try the other layout, or save full_precision_state_dict()."
        )

    layout, report = LAYOUTS[layout_name](list(matrices.values()), skeleton.dtype), ExportReport()
    state = _plain(run, {name: tensor for name, tensor in base.items() if name not in matrices}, report)
    for name, matrix in matrices.items():
        parts, report.errors[name] = _packed(skeleton, name, base[name], run.state_of(base[name]), matrix, layout)
        state |= parts
    added = _plain(run, added, ExportReport())
    skeleton.config.quantization_config = layout.config(_plain_layers(skeleton, matrices))

    ranks = Ranks(None)
    with ranks.failing_together():
        if ranks.rank == 0:
            Path(path).mkdir(parents=True, exist_ok=True)
            with drafting(Path(path), lambda file: bool(_MODEL_FILE.fullmatch(file.name))) as draft:
                skeleton.save_pretrained(draft / adapter.BASE if added else draft, state_dict=state)
                if added:
                    adapter.save(run.model, added, draft, Path(path, adapter.BASE))
            if added:
                adapter.share_tokenizer(Path(path))
    unpacked = {_owner(skeleton, name) for name in report.unpacked} - {skeleton.get_output_embeddings()}
    if unpacked or any(report.errors[name] for name in matrices):
        warn_once(f"lowbit cannot give {layout_name} these weights as they are. {report}")
    return report


def _skeleton_of(model: Any) -> Any:
    """The same class on the meta device, without shards, adapters or a quantizer."""
    model = model.get_base_model() if adapter.is_adapted(model) else model
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"A {type(model).__name__} is no transformers model. Use lowbit.save_safetensors().")
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        skeleton: Any = type(model)(config)
    if model.can_generate():
        skeleton.generation_config = model.generation_config
    return skeleton.to(model.dtype)


def _owner(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def _parts_of(run: Run, skeleton: nn.Module, layout_name: str) -> adapter.Parts:
    own = skeleton.state_dict().keys()
    if adapter.is_adapted(run.model):
        if not LAYOUTS[layout_name].takes_adapters:
            raise ValueError(f"PEFT cannot put an adapter on {layout_name}' layers. {adapter.MERGE}")
        return adapter.take_apart(run.model, run.entries, own)
    if strange := own ^ run.entries.keys():
        raise ValueError(
            f"The model differs from its config in {min(strange)!r}, so it would not load. "
            "Add adapters with peft.get_peft_model, and leave other changes out."
        )
    return adapter.Parts(run.entries, {}, set())


def _plain(run: Run, tensors: dict[str, Tensor], report: ExportReport) -> dict[str, Tensor]:
    """Whole tensors in their own dtypes, from the masters. Ties stay, since savers know them by their shared memory."""
    copies: dict[int, Tensor] = {}
    for name, tensor in tensors.items():
        if id(tensor) not in copies:
            values = _values(tensor, run.state_of(tensor))
            copies[id(tensor)] = values.to(tensor.dtype)
            if isinstance(compat.local(tensor), QuantizedWeight):
                report.unpacked.append(name)
                report.errors[name] = _error(copies[id(tensor)], values)
    return {name: copies[id(tensor)] for name, tensor in tensors.items()}


def _values(tensor: Tensor, state: dict[str, Any]) -> Tensor:
    """Those that the layers see, unless the optimizer's `state` has a master."""
    shard = compat.local(tensor)
    if isinstance(shard, QuantizedWeight) and MASTER not in state:
        return gathered(compat.shard_like(tensor, shard.dequantize(torch.float32))).cpu()
    return full_precision(tensor, state)


def _packable(skeleton: Any, tensors: dict[str, Tensor], layout: type[ForeignLayout]) -> dict[str, Matrix]:
    """The quantized weights that the layout can hold. Loaders want the head plain, and whatever is tied."""
    conversions = get_model_conversion_mapping(skeleton)
    converters = [each.reverse_transform() for each in conversions if isinstance(each, WeightConverter)]
    tied = {name for pair in skeleton.all_tied_weights_keys.items() for name in pair}
    found = {}
    for name, tensor in tensors.items():
        weight, module = compat.local(tensor), _owner(skeleton, name)
        if not isinstance(weight, QuantizedWeight) or name in tied or module is skeleton.get_output_embeddings():
            continue
        is_reshaped = any(each.rename_source_key(name)[1] for each in converters)
        is_flat = Layout.of(tensor.shape).rows == 1
        if type(module) is nn.Linear and not is_reshaped:
            found[name] = Matrix(weight.format, weight.block_size, tensor.shape[1], is_flat)
        elif isinstance(module, Conv1D) and layout.holds_transposed:  # none of its blocks survives the transposition
            found[name] = Matrix("transposed", weight.block_size, len(tensor), is_flat)
        elif tensor.dim() == 3 and is_reshaped and layout.holds_experts:
            experts = revert_weight_conversion(skeleton, {name: torch.empty(tensor.shape, device="meta")})
            if all(key.endswith(".weight") and x.shape[1:] == tensor.shape[2:] for key, x in experts.items()):
                found[name] = Matrix(weight.format, weight.block_size, tensor.shape[2], is_flat=True, is_experts=True)
    return found


def _usable_by_readers(skeleton: Any, matrices: dict[str, Matrix], layout: type[ForeignLayout]) -> dict[str, Matrix]:
    layers = {name.removesuffix(".weight") for name in matrices if name.endswith(".weight")}
    unusable, modules = readers.unpackable_layers(skeleton, layers, layout.keeps_weight), dict(skeleton.named_modules())
    while True:
        layers -= unusable
        matrices = {name: x for name, x in matrices.items() if name.removesuffix(".weight") not in unusable}
        plain = _plain_layers(skeleton, matrices)  # a name in this list also stands for those that end in it
        unusable = {name for name in layers if name.endswith(tuple(plain))}
        unusable |= {
            name for name in layers if any(x in modules and x not in layers for x in readers.joined_with(name))
        }
        if not unusable:
            return matrices


def _packed(
    skeleton: Any, name: str, weight: Tensor, state: dict[str, Any], matrix: Matrix, layout: ForeignLayout
) -> tuple[dict[str, Tensor], float]:
    """The tensors that stand for a weight, and their error. Fused experts are written one by one."""
    values = _values(weight, {} if layout.agrees_with(matrix) else state)  # a master would only round to the same
    values = values.t().contiguous() if matrix.format == "transposed" else values
    parts = revert_weight_conversion(skeleton, {name: values}) if values.dim() == 3 else {name: values}
    tensors: dict[str, Tensor] = {}
    error = 0.0
    for key, part in parts.items():
        written = layout.write(part, matrix)
        tensors |= {key + suffix: tensor for suffix, tensor in written.tensors.items()}
        error = max(error, _error(written.values, part))
    return tensors, error


def _error(written: Tensor, source: Tensor) -> float:
    error = float((written - source).norm() / source.norm().clamp_min(torch.finfo().tiny))
    return error if error > _LAST_BITS else 0.0


def _plain_layers(skeleton: Any, matrices: dict[str, Matrix]) -> list[str]:
    """transformers knows a layer by its name in the model, and vLLM by its name in the file. So this has both.

    vLLM also builds routers and experts as linear layers, which in transformers they are not.
    """
    weights: dict[str, Tensor] = {
        name: weight
        for name, weight in skeleton.named_parameters(remove_duplicate=False)
        if name not in matrices and weight.dim() in (2, 3) and not isinstance(_owner(skeleton, name), _NEVER_PACKED)
    }
    names = {*weights, *revert_weight_conversion(skeleton, weights)}
    return sorted(name.removesuffix(".weight") for name in names if name.endswith(".weight"))
