"""The one owner of `save_pretrained`, for models of transformers and diffusers that have quantized weights.

| The model                      | Without a recipe           | Under a recipe                       |
|--------------------------------|----------------------------|--------------------------------------|
| was converted by `quantize_`   | its exact values, in FP32  | its served values, in its own dtype  |
| was loaded quantized           | a packed folder            | an export in its published layout    |
"""

import inspect
import sys
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from lowbit import compat
from lowbit.notices import warn_once
from lowbit.pretrained.gguf import came_from_gguf
from lowbit.pretrained.methods import Method, replace_method, replaced
from lowbit.pretrained.safetensors_writer import write_file
from lowbit.tensor import QuantizedWeight, access, serial
from lowbit.tensor.entry import StateDictEntry
from lowbit.tensor.quantized import plain

FROM_BITSANDBYTES = "_lowbit_came_from_bitsandbytes"  # an attribute of a model


def take_over(model: nn.Module, is_quantized: bool) -> None:
    """Another library's quantizer has its own way to save."""
    for module in model.modules():
        is_free = "save_pretrained" not in vars(module) and ("hf_quantizer" not in vars(module) or is_packed(module))
        if is_quantized and is_free and any(hasattr(type(module), x) for x in ("base_model_prefix", "save_config")):
            replace_method(module, "save_pretrained", save_pretrained)
        elif not is_quantized and _is_taken_over(module):
            del module.save_pretrained


def save_served_from_now_on(model: nn.Module) -> None:
    for module in (each for each in model.modules() if _is_taken_over(each) or came_from_gguf(each)):
        replace_method(module, "save_pretrained", save_served)


def _is_taken_over(model: nn.Module) -> bool:
    return isinstance(vars(model).get("save_pretrained"), Method)


def is_packed(model: nn.Module) -> bool:
    config = getattr(vars(model).get("hf_quantizer"), "quantization_config", None)
    return getattr(config, "quant_method", None) == "lowbit"


def is_exported(model: nn.Module) -> bool:
    """Whether a recipe saves it in the layout that it was published in."""
    was_loaded_quantized = is_packed(model) or bool(vars(model).get(FROM_BITSANDBYTES)) or came_from_gguf(model)
    return was_loaded_quantized and not _has_own_adapter(model)


def _has_own_adapter(model: nn.Module) -> bool:
    """Then transformers writes only the adapter."""
    return getattr(model, "_hf_peft_config_loaded", False)


def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Pickles of whole models name this function and the next."""
    return _save(model, args, kwargs, is_served=False)


def save_served(model: Any, *args: Any, **kwargs: Any) -> Any:
    return _save(model, args, kwargs, is_served=True)


def _save(model: Any, args: Any, kwargs: Any, is_served: bool) -> Any:
    save = type(model).save_pretrained
    call = inspect.signature(save).bind(model, *args, **kwargs)
    given = call.arguments.get("state_dict", kwargs.get("state_dict"))
    if is_served and is_exported(model):
        return _export(model, given, {**call.arguments, **kwargs})
    state = dict(model.state_dict() if given is None else given)
    with ExitStack() as patches:
        if is_packed(model):  # transformers asks the quantizer, and does not pass `state_dict` on to it
            state = state if _has_own_adapter(model) else packed_state_dict(model, state)
            patches.enter_context(replaced(model.hf_quantizer, "get_state_dict_and_metadata", lambda _: (state, {})))
            return save(model, *args, **kwargs)
        state = _unwritten(model, state, is_served)
        if hasattr(type(model), "save_config"):  # diffusers takes no state dict
            patches.enter_context(replaced(model, "state_dict", lambda: state))
            return save(model, *args, **kwargs)
        # transformers alone would hold all of a file's decoded weights at once.
        patches.enter_context(replaced(sys.modules["transformers.modeling_utils"], "safe_save_file", write_file))
        if "state_dict" not in call.signature.parameters:
            return save(model, *args, **kwargs | {"state_dict": state})
        call.arguments["state_dict"] = state
        return save(*call.args, **call.kwargs)


class _Unwritten(StateDictEntry):
    """A weight on its way into a plain file."""

    def contiguous(self, *_: Any, **__: Any) -> Tensor:
        """Savers cut fused experts apart, and would then decode all the parts at once."""
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).cpu().__reduce_ex__(protocol)


def _unwritten(model: nn.Module, state: dict[str, Any], is_served: bool) -> dict[str, Any]:
    params, aliases = dict(model.named_parameters(remove_duplicate=False)), {}
    for name, value in state.items():
        if isinstance(value, QuantizedWeight) and (param := params.get(name, value)) not in aliases:  # ties get one
            entry = access.as_entry(value, _Unwritten)
            aliases[param] = access.served_alias(value, param.dtype, _Unwritten) if is_served else entry
    return {name: aliases[params.get(name, x)] if isinstance(x, QuantizedWeight) else x for name, x in state.items()}


def _export(model: Any, given: dict[str, Any] | None, options: dict[str, Any]) -> Any:
    from lowbit.pretrained.export import writer

    if refused := [name for name in ("push_to_hub", "variant") if options.get(name)]:
        raise ValueError(f"A published format is saved without {refused[0]}. To upload it, call model.push_to_hub().")
    path = options["save_directory"]
    if is_sharded(model):
        # A Trainer calls this with a gathered state dict and on one rank, after `save_model` has exported on all.
        return writer.export(model, path, None, None) if given is None else None
    if options.get("is_main_process", True):
        return writer.export(model, path, None, None, is_alone=True, state_dict=given)
    return None


def is_sharded(model: nn.Module) -> bool:
    """FSDP2 leaves the outermost weights gathered after a forward pass."""
    for module in model.modules():
        if type(module).__name__.startswith("FSDP") and hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]
    return any(map(compat.is_dtensor, model.parameters()))


def packed_state_dict(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Each quantized weight as one tensor of bytes."""
    params = dict(model.named_parameters(remove_duplicate=False))
    packed: dict[int, Tensor] = {}  # ties are recognised by their shared memory

    def stored(name: str, value: Any) -> Any:
        weight = _whole_weight(model, name, value, params.get(name))
        if not isinstance(weight, QuantizedWeight):
            return value
        key = id(params.get(name, value))
        if key not in packed:
            packed[key] = serial.serialize(access.without_shared_master(weight))
        return packed[key]

    return {name: stored(name, value) for name, value in state.items()}


def _whole_weight(model: Any, name: str, value: Any, param: Any) -> Any:
    from transformers.integrations.accelerate import load_offloaded_parameter

    if compat.is_dtensor(value):
        raise TypeError(f"{name!r} is sharded. Use lowbit.save_checkpoint, or pass a gathered state_dict.")
    if isinstance(value, QuantizedWeight):
        return load_offloaded_parameter(model, name) if value.is_meta else value
    if compat.is_dtensor(param) and isinstance(shard := compat.local(param), QuantizedWeight):
        if value.itemsize == 2:
            warn_once(
                f"lowbit gets a sharded model's weights in {value.dtype} here, so saving rounds them once more. "
                "lowbit.save_checkpoint and export_pretrained gather them exactly."
            )
        weight = access.in_format_of(shard, value)  # gathering has decoded it
        return weight if value.itemsize == 2 or plain(weight).allclose(value, rtol=1e-6, atol=0) else value
    return value
