"""The one table of cases in which lowbit reads the call stack, because a library offers no hook.

A row may choose a tensor's container or address, or raise. None changes which values are read, written or saved.
`test/test_callers.py` runs the real caller of each row.
"""

import enum
import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch


class Need(enum.Enum):
    """What a caller needs in place of the usual behaviour."""

    SAME_FORMAT = "new_zeros and new_empty keep the weight's format, where they usually give a plain tensor"
    PLAIN_PIECES = "split gives plain copies, where it usually gives views"
    DISTINCT_ADDRESS = "data_ptr() is the address of the codes, where it is usually 0"
    NO_ADDRESS = "data_ptr() raises, where the caller's kernel would read from the address 0"
    ADDRESS_ONLY = "untyped_storage() leaves an entry of a state dict undecoded, as only its address and size are read"
    FLAT_COPIES = "quantized weights and master weights raise, as the caller steps flat FP32 copies of its own"
    HANDLER = "a callback finds the list that it is in"


class Caller(NamedTuple):
    need: Need
    module: str  # also stands for its submodules
    reason: str
    function: str | None = None  # any, unless one is named

    def matches(self, frame: Any) -> bool:
        return _is_in(frame, self.module) and self.function in (None, frame.f_code.co_name)


_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_param"
_STAGER = "torch.distributed.checkpoint._state_dict_stager"

CALLERS = [
    Caller(Need.SAME_FORMAT, _FSDP, "FSDP2 pads each shard by copying it into new_zeros"),
    Caller(Need.SAME_FORMAT, "torch.distributed._state_dict_utils", "async_save with a writer stages each weight"),
    Caller(Need.SAME_FORMAT, _STAGER, "async_save stages each weight in new_empty"),
    Caller(Need.PLAIN_PIECES, "torch.distributed.tensor.placement_types", "it scatters them", "_shard_tensor"),
    Caller(Need.NO_ADDRESS, "triton", "Cut Cross-Entropy and Liger's fused experts pass weights to their kernels"),
    Caller(Need.DISTINCT_ADDRESS, "accelerate", "under FSDP2, prepare tells parameters apart by their addresses"),
    Caller(Need.ADDRESS_ONLY, "safetensors.torch", "it finds ties by address and size"),
    Caller(Need.ADDRESS_ONLY, "huggingface_hub.serialization._torch", "it plans the files by address and size"),
    Caller(Need.FLAT_COPIES, "deepspeed.runtime.engine", "it moves the model first", "_configure_distributed_model"),
    Caller(Need.FLAT_COPIES, "deepspeed.runtime.engine", "it steps the optimizer", "_take_model_step"),
    Caller(Need.HANDLER, "transformers.trainer_callback", "loggers come before a user's callbacks", "call_event"),
]


def is_within(need: Need) -> bool:
    """Whether a caller with this need is anywhere on the stack.

    This is for operators. They pass through any number of subclasses and dispatch modes on their way here, so their
    direct caller says nothing. The functions in these rows run no training code, so none is mistaken for them.
    """
    return _frame_of(need) is not None


def calling_object(need: Need) -> Any:
    """The `self` of that caller, if there is one."""
    frame = _frame_of(need)
    return frame and frame.f_locals.get("self")


def _frame_of(need: Need) -> Any:
    callers = [caller for caller in CALLERS if caller.need is need]
    frame: Any = sys._getframe(1)
    while frame is not None and not any(caller.matches(frame) for caller in callers):
        frame = frame.f_back
    return frame


def is_within_deepspeed() -> bool:
    return "deepspeed" in sys.modules and is_within(Need.FLAT_COPIES)


def is_called_by(need: Need) -> bool:
    """Whether the first caller outside lowbit has this need."""
    frame: Any = sys._getframe(1)
    while frame.f_back is not None and _is_in(frame, "lowbit"):
        frame = frame.f_back
    return any(caller.need is need and caller.matches(frame) for caller in CALLERS)


def stale_callers() -> list[Caller]:
    """The rows that name code which an imported library no longer has."""
    is_older = torch.__version__ < "2.13"  # some rows are for code that it does not have yet
    rows = (each for each in CALLERS if not (is_older and each.module.startswith("torch.")))
    return [each for each in rows if sys.modules.get(each.module.rpartition(".")[0]) and not _exists(each)]


@functools.cache
def _exists(caller: Caller) -> bool:
    spec = importlib.util.find_spec(caller.module)
    if spec is None or caller.function is None or not str(spec.origin).endswith(".py"):
        return spec is not None
    return f"def {caller.function}(".encode() in Path(str(spec.origin)).read_bytes()


def _is_in(frame: Any, module: str) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(f"{module}.")
