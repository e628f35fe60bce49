"""The plug-in through which `from_pretrained` and `save_pretrained` reach lowbit."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantizer

from lowbit import compat
from lowbit.formats.schemes import WeightFormat
from lowbit.nn import convert, filters
from lowbit.nn.matmul import choose_products, choose_recorded_products, set_matmul
from lowbit.notices import warn_once
from lowbit.pretrained.adapt import adapt, adapting
from lowbit.pretrained.load.config import METHOD, LowbitConfig
from lowbit.pretrained.save_pretrained import packed_state_dict
from lowbit.released_shapes import expect_older_optimizer_state
from lowbit.tensor import QuantizedWeight, access, serial
from lowbit.tensor.quantized import plain
from lowbit.tensor.transposed import swapped


@register_quantizer(METHOD)
class LowbitQuantizer(HfQuantizer):
    quantization_config: LowbitConfig

    is_trainable = is_qat_trainable = is_compileable = True

    def __init__(self, quantization_config: LowbitConfig, **options: Any) -> None:
        super().__init__(copy.copy(quantization_config), **options)  # loading adds to it
        config = self.quantization_config
        self._format = WeightFormat(config.format, config.block_size, config.zero_point)
        self._unread: set[str] = set()  # the chosen weights
        self._unseen: set[str] = set()  # all matrices, since a published file may have any of them quantized
        self._shapes: dict[str, torch.Size] = {}
        self._devices: dict[str, Any] = {}  # by module or parameter

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """transformers calls this again once it has turned "auto" into a map."""
        compat.require_library("transformers", "checkpoints")
        self._devices = device_map if isinstance(device_map, dict) else {}
        if "disk" in self._devices.values():
            warn_once("lowbit leaves the weights that device_map puts on the disk in full precision.")

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self._shapes = {name: param.shape for name, param in model.named_parameters()}
        self._unseen = {name for name, shape in self._shapes.items() if len(shape) >= 2}
        skipped = self.quantization_config.modules_to_not_convert
        chosen = convert.choose_weights(model, filters.matrices, self._format.codec.bits)
        names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
        if unknown := [each for each in skipped if not any(_is_under(name, each) for name in names)]:
            warn_once(f"lowbit finds no module {unknown[0]!r} to leave plain. Use a name from model.named_modules().")
        # transformers ties weights only after it has loaded them, so the filter cannot see a tied head yet.
        tied = model.all_tied_weights_keys
        heads = {each for pair in tied.items() if not chosen.keys() >= set(pair) for each in pair}
        skipped = [*skipped, *(model._keep_in_fp32_modules or ())]
        self._unread = {name for name in chosen.keys() - heads if not any(_is_under(name, each) for each in skipped)}
        if not self._unread and not self.pre_quantized:
            raise ValueError("No weight was chosen. Leave fewer modules out, or load without LowbitConfig.")
        # Now, since a device map's hooks will hold on to each layer's `forward`.
        body = set(model.base_model.modules()) - {model.get_output_embeddings()}
        weights = map(chosen.__getitem__, self._unread)
        config = self.quantization_config
        if config.matmul_by_module is None:
            formats = choose_products(model, weights, config.matmul, lambda layer, _: layer in body)
        else:
            formats = choose_recorded_products(model, config.matmul_by_module, model.base_model_prefix)
        for layer, matmul in formats.items():
            set_matmul(layer, matmul)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """`device_map="auto"` plans with this."""
        if param_name not in self._unread or not param.numel():
            return param.element_size()
        encoding = self._format.storage((256, 256), torch.float32).encoding
        return access.zeros(QuantizedWeight, encoding, param.shape, "meta").stored_bytes / param.numel()

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        """False once the weight is read, since only then does transformers check its shape."""
        return not self.pre_quantized and param_name in self._unseen

    def get_quantize_ops(self) -> Any:
        return _Conversion(self._quantized)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """A packed folder has the model's own tensors, so none is to be merged, split or transposed."""
        from transformers.core_model_loading import WeightConverter

        if not self.pre_quantized:
            return weight_conversions
        endings = {name.rpartition(".")[2] for name, shape in self._shapes.items() if len(shape) >= 2}
        unpacking: Any = [_Conversion(self._unpacked)]
        renamings = [each for each in weight_conversions if not isinstance(each, WeightConverter)]
        return [*renamings, *(WeightConverter(f"{ending}$", ending, unpacking) for ending in sorted(endings))]

    def _quantized(self, model: nn.Module, name: str, values: Tensor) -> Tensor:
        """`load_pretrained` gives the weights of a published file quantized, as (outputs, inputs)."""
        config, is_quantized = self.quantization_config, isinstance(values, QuantizedWeight)
        is_chosen = is_quantized or (name in self._unread and not config.keeps_codes)
        self._unseen.discard(name)
        if not is_chosen:
            return values
        has_inputs_first = filters.has_inputs_first(model.get_submodule(name.rpartition(".")[0]))
        values = values.mT if has_inputs_first and is_quantized else values  # as the layer has it
        if not self._can_hold(model, name):
            return plain(values)
        is_transposed = has_inputs_first and (config.keeps_codes or self._format.codec.keeps_scales)
        stored = (values.mT if is_transposed else values).contiguous()
        if config.keeps_codes and not isinstance(stored, QuantizedWeight):
            return plain(values).contiguous()
        weight = convert.loaded_weight(stored, name, None if config.keeps_codes else self._format, vars(config))
        return swapped(weight) if is_transposed else weight

    def _unpacked(self, model: nn.Module, name: str, stored: Tensor) -> Tensor:
        if not serial.is_serialized(stored):
            return stored
        weight = serial.deserialize(stored, model.get_parameter(name).dtype)
        # The saved model may have had a wrapper that this one lacks.
        if any(name in (each, each.partition(".")[2]) for each in self.quantization_config.transposed):
            weight = swapped(weight)
            expect_older_optimizer_state()
        return weight if self._can_hold(model, name) else weight.dequantize()

    def _can_hold(self, model: nn.Module, name: str) -> bool:
        if compat.is_dtensor(model.get_parameter(name)):
            raise NotImplementedError("lowbit cannot load into shards. Load without distributed_config, then shard.")
        owners = [each for each in self._devices if not each or f"{name}.".startswith(f"{each}.")]
        return not owners or self._devices[max(owners, key=len)] != "disk"

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        # Older releases of transformers check no shape of a quantized model.
        if wrong := [name for name, x in model.named_parameters() if x.shape != self._shapes.get(name, x.shape)]:
            raise RuntimeError(f"The file and the config have mismatched sizes for {wrong[0]!r}. Use the saved config.")
        # `save_pretrained` would undo these, and cut the bytes of fused experts apart as if they were values.
        model._weight_conversions = []
        model.hf_quantizer, self.quantization_config.transposed = self, []
        adapt(model)
        if not model.is_quantized:
            warn_once("lowbit found no weight to hold in low bit, so this model is plain. Call lowbit.quantize_ on it.")
        return model

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for param in model.parameters():
            if isinstance(param, QuantizedWeight):
                param.data = param.data.to(dtype or param.dtype)
        with adapting(model):
            convert.dequantize_weights(model)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any] | None, dict[str, str]]:
        return packed_state_dict(model, model.state_dict()), {}


class _Conversion:
    """One of transformers' `ConversionOps`, which maps each tensor with `function(model, name, tensor)`."""

    def __init__(self, function: Callable[[nn.Module, str, Tensor], Tensor]) -> None:
        self._function = function

    def __deepcopy__(self, memo: Any) -> "_Conversion":
        return self  # transformers makes a copy for each tensor

    def convert(self, tensors: dict[str, Any], *, model: nn.Module, full_layer_name: str, **_: Any) -> dict[str, Any]:
        """A lone tensor may still be under its pattern. Those that one was split into have their names."""
        named = {full_layer_name: tensors.popitem()[1]} if len(tensors) == 1 else tensors
        return {name: self._function(model, name, x[0] if isinstance(x, list) else x) for name, x in named.items()}


def _is_under(name: str, module: str) -> bool:
    return f".{module}." in f".{name}."
