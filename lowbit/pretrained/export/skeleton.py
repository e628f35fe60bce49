"""A model's class on the meta device, without shards, adapters or a quantizer. It knows the names in the file."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.pretrained.layouts.interface import Config

_NEVER_PACKED = (nn.Embedding, nn.Conv1d, nn.ConvTranspose1d, nn.LayerNorm)


class Skeleton:
    """For a model of diffusers, whose files have the model's own names."""

    stem = "diffusion_pytorch_model"

    def __init__(self, model: Any) -> None:
        with torch.device("meta"):
            self.model = self._built_like(model)
        self.dtype = model.dtype
        self.tied: dict[str, str] = getattr(
            self.model, "all_tied_weights_keys", {}
        )  # from a copy's name to its source's
        self.head: nn.Module | None = None

    def _built_like(self, model: Any) -> Any:
        return type(model).from_config({key: x for key, x in model.config.items() if key != "quantization_config"})

    def owner(self, name: str) -> nn.Module:
        return self.model.get_submodule(name.rpartition(".")[0])

    def in_file(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return tensors

    def is_rearranged(self, name: str) -> bool:
        return False

    def needs_others(self, name: str) -> bool:
        """Whether the file joins it with other tensors."""
        return False

    def pieces(self, name: str, shape: torch.Size) -> dict[str, range] | None:
        """The file's matrices, each with its rows among all of the tensor's. None unless each is consecutive rows."""
        if not self.is_rearranged(name):
            return {next(iter(self.in_file({name: torch.empty(shape, device="meta")}))): range(shape[:-1].numel())}
        if self.needs_others(name):
            return None
        shapes = self.in_file({name: torch.empty(shape, device="meta")})
        if not all(key.endswith(".weight") and x.shape[1:] == shape[-1:] for key, x in shapes.items()):
            return None
        numbers = self.in_file({name: torch.arange(shape[:-1].numel()).view(*shape[:-1], 1)})
        rows = {key: each.flatten().tolist() for key, each in numbers.items()}
        found = {key: range(each[0], each[0] + len(each)) for key, each in rows.items()}
        return found if all(rows[key] == list(found[key]) for key in rows) else None

    def plain_layers(self, packed: Any) -> list[str]:
        """transformers knows a layer by its name in the model, and vLLM by its name in the file. So this has both.

        vLLM also builds routers and experts as linear layers, which in transformers they are not.
        """
        weights: dict[str, Tensor] = {
            name: weight
            for name, weight in self.model.named_parameters(remove_duplicate=False)
            if name not in packed and weight.dim() in (2, 3) and not isinstance(self.owner(name), _NEVER_PACKED)
        }
        return sorted(
            name.removesuffix(".weight") for name in {*weights, *self.in_file(weights)} if name.endswith(".weight")
        )

    def save_configs(self, folder: Path, quantization: Config | None, dtype: torch.dtype) -> None:
        if quantization:
            self.model.register_to_config(quantization_config=_Unchanged(quantization))
        self.model.save_config(folder)


class _Unchanged(dict[str, Any]):
    def to_dict(self) -> Config:
        return dict(self)


class TransformersSkeleton(Skeleton):
    stem = "model"

    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        super().__init__(model)
        self.model.to(self.dtype)
        self.head = self.model.get_output_embeddings()
        conversions = get_model_conversion_mapping(self.model)
        self._converters = [each.reverse_transform() for each in conversions if isinstance(each, WeightConverter)]

    def _built_like(self, model: Any) -> Any:
        config = copy.deepcopy(model.config)
        vars(config).pop("quantization_config", None)
        skeleton = type(model)(config)
        if model.can_generate():
            skeleton.generation_config = model.generation_config
        return skeleton

    def in_file(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        return revert_weight_conversion(self.model, tensors)

    def _converters_of(self, name: str) -> Iterator[Any]:
        return (each for each in self._converters if each.rename_source_key(name)[1])

    def is_rearranged(self, name: str) -> bool:
        return any(self._converters_of(name))

    def needs_others(self, name: str) -> bool:
        return any(len(each.source_patterns) > 1 for each in self._converters_of(name))

    def save_configs(self, folder: Path, quantization: Config | None, dtype: torch.dtype) -> None:
        if quantization:
            self.model.config.quantization_config = quantization
        self.model.to(dtype).save_pretrained(folder, state_dict={})
        for empty in folder.glob("*.safetensors"):
            empty.unlink()


def skeleton_of(model: Any) -> Skeleton:
    if hasattr(model, "save_config"):
        return Skeleton(model)
    if hasattr(model, "base_model_prefix"):
        compat.require_library("transformers", "checkpoints")
        return TransformersSkeleton(model)
    raise TypeError(
        f"A {type(model).__name__} is no transformers model, nor one of diffusers. Use lowbit.save_safetensors()."
    )
