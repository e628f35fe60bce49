"""Weights that a layer has as (inputs, outputs), and that a file quantizes along the inputs.

Blocks run along a weight's last dimension. So such a parameter is held as the file has it, and only the layer's
`forward` sees it transposed.
"""

from typing import Any

from torch import nn

from lowbit import compat
from lowbit.nn.filters import is_transposed_linear
from lowbit.tensor import QuantizedWeight

_NAMES = "_lowbit_transposed"  # an attribute of a module


def has_inputs_first(module: nn.Module) -> bool:
    """GPT-2's linear layers, and gpt-oss's experts."""
    return is_transposed_linear(type(module)) or bool(getattr(module, "is_transposed", False))


def is_held_transposed(module: nn.Module, name: str) -> bool:
    return name in vars(module).get(_NAMES, ())


def hold_transposed(module: nn.Module, name: str) -> None:
    """For a parameter on the meta device."""
    if _NAMES not in vars(module):
        module.register_forward_pre_hook(_show)
        module.register_forward_hook(_hide, always_call=True)
    vars(module)[_NAMES] = [*vars(module).get(_NAMES, ()), name]
    setattr(module, name, nn.Parameter(getattr(module, name).mT.contiguous()))


def restore_plain_ones(model: nn.Module, is_quantized: bool) -> None:
    for module in (each for each in model.modules() if _NAMES in vars(each)):
        for name in list(vars(module)[_NAMES]):
            if not isinstance(compat.local(param := getattr(module, name)), QuantizedWeight):
                param.grad, param.data = None, param.data.mT.contiguous()
                vars(module)[_NAMES].remove(name)


def _show(module: nn.Module, args: Any) -> None:
    """Pickles of whole models name this function and the next."""
    vars(module).update({name: getattr(module, name).mT for name in vars(module)[_NAMES]})


def _hide(module: nn.Module, args: Any, output: Any) -> None:
    for name in vars(module)[_NAMES]:
        vars(module).pop(name, None)
