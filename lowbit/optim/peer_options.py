"""bitsandbytes' options, as keywords, as group keys and as overrides of single parameters. It is never imported."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lowbit.notices import warn_once
from lowbit.optim.params import Group, ParamRef

PEER_OPTIONS = ("optim_bits", "min_8bit_size")  # a group has these keys only if they were given
PEER_KEYWORDS = (*PEER_OPTIONS, "is_paged")
REMEMBERED_OVERRIDES = "_lowbit_overrides"

# The value at which each does nothing, and what to do in place of any other.
_WITHOUT_COUNTERPART: dict[str, tuple[Any, str]] = {
    "args": (None, "Pass each of its options as a keyword."),
    "percentile_clipping": (100, "Clip with torch.nn.utils.clip_grad_norm_."),
    "block_wise": (True, "State always has a scale for each block. Leave the option out, or set block_size."),
    "max_unorm": (0.0, "Leave it out, and clip the gradients with torch.nn.utils.clip_grad_norm_."),
    "skip_zeros": (False, "For sparse gradients, convert torch.optim.SparseAdam with quantize_optimizer_."),
}


def without_unsupported(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the options that lowbit lacks. Raise if one of them would do something."""
    for name, (idle, remedy) in _WITHOUT_COUNTERPART.items():
        if options.get(name, idle) != idle:
            raise ValueError(f"lowbit has no counterpart of bitsandbytes' {name}={options[name]!r}. {remedy}")
    return {name: value for name, value in options.items() if name not in _WITHOUT_COUNTERPART}


def check_peer_options(options: Mapping[str, Any]) -> None:
    if options.get("optim_bits") not in (None, 8, 32):
        raise ValueError(f"optim_bits must be 8 or 32, not {options['optim_bits']!r}. For others, set state_format.")
    size = options.get("min_8bit_size")
    if size is not None and (isinstance(size, bool) or not isinstance(size, int | float) or not size >= 0):
        raise ValueError(f"min_8bit_size must be a number of elements, zero or more, not {size!r}.")


def translated(keywords: Group, state_format: str) -> Group:
    """A constructor's keywords, with those of bitsandbytes as the groups hold them."""
    check_peer_options(keywords)
    own = {name: value for name, value in keywords.items() if name not in PEER_KEYWORDS}
    if keywords.get("optim_bits") == 32 and state_format != "fp32":
        warn_once(
            "lowbit ignores the keyword optim_bits=32, as bitsandbytes' 8-bit classes do. "
            "For 32-bit state pass state_format='fp32', or set optim_bits in a group."
        )
    if keywords.get("optim_bits") == 8 and state_format != "8bit":
        raise ValueError(f"optim_bits=8 contradicts the state format {state_format!r}. Leave out one of the two.")
    if keywords.get("min_8bit_size") is not None:
        own["min_8bit_size"] = keywords["min_8bit_size"]
    return own | {"offload": True} if is_paged(keywords) else own


def is_paged(options: Mapping[str, Any]) -> bool:
    if options.get("is_paged", False) not in (False, True):
        raise ValueError(f"is_paged must be True or False, not {options['is_paged']!r}.")
    return bool(options.get("is_paged"))


def has_l2_decay(group: Group) -> bool:
    return bool(group.get("weight_decay")) and not group.get("decoupled_weight_decay", True)


def warn_of_l2_decay() -> None:
    warn_once(
        "This looks like a run of bitsandbytes, whose Adam8bit decays weights as AdamW does. lowbit's Adam classes add "
        "an L2 penalty to the gradient. Use AdamW8bit, or pass decoupled_weight_decay=True."
    )


def overrides_of(optimizer: torch.optim.Optimizer, ref: ParamRef) -> dict[str, Any]:
    """What `GlobalOptimManager` holds for this parameter. `StableEmbedding` registers its weight there."""
    overrides = without_unsupported(registered_for(optimizer, ref.param))
    if others := sorted(overrides.keys() - {*PEER_OPTIONS}):
        raise ValueError(
            f"bitsandbytes' GlobalOptimManager overrides {others} for {ref}, and lowbit follows it only for "
            f"{list(PEER_OPTIONS)}. Remove the override, and give the parameter a group of its own with those options."
        )
    check_peer_options(overrides)
    return overrides


def registered_for(optimizer: torch.optim.Optimizer, param: Tensor) -> dict[str, Any]:
    found = dict(vars(optimizer).get(REMEMBERED_OVERRIDES, {}).get(param, {}))
    if manager := _manager():
        found |= manager.pid2config.get(id(param), {})
        for module, name, config in manager.module_weight_config_triple:
            found |= config if getattr(module, name, None) is param else {}
    return found


def count_of_overrides() -> int:
    """It grows when one is registered, and is cheap enough for every step."""
    manager = _manager()
    return sum(map(len, manager.pid2config.values())) + len(manager.module_weight_config_triple) if manager else 0


def _manager() -> Any:
    """A program that has not imported bitsandbytes has registered nothing."""
    cls = getattr(sys.modules.get("bitsandbytes.optim"), "GlobalOptimManager", None)
    return cls.get_instance() if cls else None
