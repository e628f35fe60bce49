"""Makes `load_state_dict` give a quantized module what `quantize_` would have made of the same values."""

from typing import Any

from torch import Tensor, nn

from lowbit import compat
from lowbit.tensor.weight import QuantizedWeight


def watch_loading(module: nn.Module) -> None:
    """Give the module the hook if it owns a quantized weight, and otherwise take it away."""
    is_needed = any(isinstance(param, QuantizedWeight) for param in module.parameters(recurse=False))
    compat.set_load_pre_hook(module, _round_incoming_weights, is_needed)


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
