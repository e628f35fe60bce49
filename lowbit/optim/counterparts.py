"""lowbit's class for the algorithm of one of bitsandbytes' or torchao's optimizers, whose steps cannot be converted."""

import inspect
from typing import Any

import torch

from lowbit.optim.adam import Adam8bit, AdamW8bit
from lowbit.optim.ademamix import AdEMAMix8bit
from lowbit.optim.converted import quantize_optimizer_
from lowbit.optim.lion import Lion8bit
from lowbit.optim.sgd import SGD8bit

# By a word in the class's name. The first that is found counts.
_CLASSES: dict[str, dict[str, Any]] = {
    "bitsandbytes": {
        "AdEMAMix": AdEMAMix8bit,
        "Adam": AdamW8bit,  # its Adam decays as AdamW does
        "Lion": Lion8bit,
        "SGD": SGD8bit,
        "RMSprop": torch.optim.RMSprop,
    },
    "torchao": {"AdamW": AdamW8bit, "Adam": Adam8bit},
}
# bitsandbytes holds these as the first of `betas`.
_FIRST_BETAS = {SGD8bit: "momentum", torch.optim.RMSprop: "alpha"}


def counterpart_of(
    optimizer: torch.optim.Optimizer, state_format: str, master_weight_bits: int | None
) -> torch.optim.Optimizer | None:
    """With the same groups and state. None if it is neither library's."""
    library, name = type(optimizer).__module__.partition(".")[0], type(optimizer).__name__
    if library not in _CLASSES:
        return None
    cls = next((cls for word, cls in _CLASSES[library].items() if word in name), None)
    if cls is None:
        raise TypeError(f"lowbit has no counterpart of {library}'s {name}. Choose a full-precision optimizer.")
    groups = [_group_for(cls, group) for group in optimizer.param_groups]
    if cls is torch.optim.RMSprop:
        new = quantize_optimizer_(cls(groups), state_format, master_weight_bits=master_weight_bits)
    else:
        new = cls(groups, state_format=state_format, master_weight_bits=master_weight_bits)
    if optimizer.state:
        new.load_state_dict(optimizer.state_dict())
    # A scheduler, a callback or the script may hold the old one, which from now on is another name for the new.
    optimizer.__class__, optimizer.__dict__ = type(new), vars(new)
    return new


def _group_for(cls: Any, group: dict[str, Any]) -> dict[str, Any]:
    own = {name: value for name, value in group.items() if name in inspect.signature(cls).parameters}
    # The rate is a tensor in torchao. Schedulers keep the other keys here.
    own |= {name: float(x) for name, x in group.items() if name == "lr" or name.endswith(("_lr", "_momentum"))}
    if cls in _FIRST_BETAS:
        own[_FIRST_BETAS[cls]] = group["betas"][0]
    return own
