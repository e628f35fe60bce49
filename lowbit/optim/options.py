"""The options that lowbit adds to each parameter group, and the checks on options in general."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

from lowbit.formats.catalog import STATE_FORMATS, check_format
from lowbit.formats.layout import check_block_size
from lowbit.notices import warn_once
from lowbit.optim.params import Group
from lowbit.optim.peer_options import PEER_OPTIONS, without_unsupported

GIVEN_BY_GROUP = "_lowbit_given_by_group"  # an attribute of an optimizer: the names of each group's own options

_Function = TypeVar("_Function", bound=Callable[..., Any])


def storage_options(
    state_format: str,
    state_formats: dict[str, str] | None = None,
    block_size: int | None = None,
    master_weight_bits: int | None = None,
    bf16_stochastic_round: bool = True,
    seed: int = 0,
    offload: bool = False,
) -> Group:
    return {
        "state_format": state_format,
        "state_formats": dict(state_formats or {}),
        "block_size": block_size,
        "master_weight_bits": master_weight_bits,
        "bf16_stochastic_round": bf16_stochastic_round,
        "seed": seed,
        "offload": offload,
        "format_version": 1,  # no later version has changed an optimizer's state
    }


STORAGE_OPTIONS = tuple(storage_options("fp32"))
MINIMAL_OFFLOADED_SIZE = "minimal_offloaded_size"  # only the groups of a `CPUOffloadOptimizer` have this key
OPTIONAL_KEYS = (*PEER_OPTIONS, MINIMAL_OFFLOADED_SIZE)
OWN_OPTIONS = (*STORAGE_OPTIONS, *OPTIONAL_KEYS, "granularity")  # those that a stock optimizer does not know


def check_storage_options(group: Group) -> None:
    if not isinstance(group["state_formats"], dict):
        raise ValueError(f"state_formats must be a dict from keys to formats, not {group['state_formats']!r}.")
    for format in (group["state_format"], *group["state_formats"].values()):
        check_format(format, [*STATE_FORMATS, "fp32"])
    if group["block_size"] is not None:
        check_block_size(group["block_size"])
    if group["master_weight_bits"] not in (None, 24, 32):
        raise ValueError(f"master_weight_bits must be 32, 24 or None, not {group['master_weight_bits']!r}.")
    if type(group["seed"]) is not int:
        raise ValueError(f"seed must be an int, not {group['seed']!r}.")
    if group.get("offload") not in (None, False, True):
        raise ValueError(f"offload must be True or False, not {group['offload']!r}.")


def warn_of_misspelt_keys(group: Group, defaults: Group) -> None:
    """A group may hold keys of the user's or a scheduler's own, so only a near miss is worth a word."""
    for key in group.keys() - defaults.keys() - {*OWN_OPTIONS}:
        if isinstance(key, str) and (option := _nearest(key, tuple(defaults), cutoff=0.85)):
            warn_once(f"lowbit ignores the group key {key!r}. Did you mean {option!r}?")


def refusing_unknown_keywords(function: _Function) -> _Function:
    """Python's own error would not name the option that was meant."""
    known = tuple(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        kwargs = without_unsupported(kwargs)
        check_keywords(function.__name__, kwargs, known)
        return function(*args, **kwargs)

    return cast(_Function, checked)


def check_keywords(owner: str, given: Collection[str], known: tuple[str, ...]) -> None:
    for keyword in given:
        if keyword not in known:
            option = _nearest(keyword, known, cutoff=0.6)
            hint = f"Did you mean {option!r}?" if option else f"help({owner}) lists those that it takes."
            raise TypeError(f"{owner} got an unexpected keyword argument {keyword!r}. {hint}")


@functools.lru_cache(maxsize=1024)
def _nearest(word: str, options: tuple[Any, ...], cutoff: float) -> str | None:
    names = [option for option in options if isinstance(option, str)]
    return next(iter(difflib.get_close_matches(word.lower(), names, n=1, cutoff=cutoff)), None)


def require_non_negative(group: Group, *names: str) -> None:
    for name in names:
        is_on_device = not getattr(group[name], "is_cpu", True)  # reading it would wait for the device
        if not is_on_device and not float(group[name]) >= 0:
            raise ValueError(f"{name} must be zero or more, not {group[name]}.")


def require_momentum(group: Group) -> None:
    if not 0 <= group["momentum"] < 1:
        raise ValueError(f"momentum must be from 0 up to but excluding 1, not {group['momentum']}.")


def require_betas(group: Group, count: int = 2) -> None:
    if len(group["betas"]) != count or not all(0 <= float(beta) < 1 for beta in group["betas"]):
        raise ValueError(f"betas must be {count} numbers from 0 up to but excluding 1, not {group['betas']}.")
