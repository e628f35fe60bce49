"""The hooks through which a module that owns a quantized weight saves and loads it."""

from typing import Any

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.tensor.weight import QuantizedWeight


def update_hooks(module: nn.Module) -> None:
    """Give the module the hooks if it owns a quantized weight, and otherwise take them away."""
    is_needed = any(isinstance(param, QuantizedWeight) for param in module.parameters(recurse=False))
    compat.set_state_dict_hooks(module, _decode_for_hugging_face, _round_incoming_weights, is_needed)


def _decode_for_hugging_face(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """`save_pretrained`, and so every checkpoint of the Trainer, can write only plain tensors."""
    if not compat.called_by("transformers", "peft", "accelerate", through=("lowbit.nn", "torch.nn")):
        return
    decoded = vars(state).setdefault("_decoded_weights", {}) if hasattr(state, "__dict__") else {}
    for name, weight in module.named_parameters(recurse=False):
        if isinstance(weight, QuantizedWeight) and prefix + name in state:
            if id(weight) not in decoded:  # ties are recognised by their shared memory
                decoded[id(weight)] = weight.dequantize(torch.float32).cpu()  # only FP32 gives the same codes back
            state[prefix + name] = decoded[id(weight)]


def _round_incoming_weights(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    # Left alone, `copy_` would round stochastically, and `assign=True` would put plain weights in.
    for name, weight in module.named_parameters(recurse=False):
        value = state.get(prefix + name)
        if isinstance(weight, QuantizedWeight) and isinstance(value, Tensor) and value.shape == weight.shape:
            if isinstance(value, QuantizedWeight) and value._encoding == weight._encoding:
                converted = value
            else:
                converted = weight._like_self(value.detach() if value.is_floating_point() else value.float())
            state[prefix + name] = _shared(weight, converted) if metadata.get("assign_to_params_buffers") else converted


def _shared(replaced: Tensor, value: Tensor) -> Tensor:
    """One new parameter for all modules that had the same old one, so that `assign=True` keeps ties."""
    earlier = vars(replaced).get("_replacement")
    if earlier is None or earlier.device != value.device or not (value.is_meta or earlier.equal(value)):
        vars(replaced)["_replacement"] = nn.Parameter(value)
    return vars(replaced)["_replacement"]
