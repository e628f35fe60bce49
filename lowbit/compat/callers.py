"""The one table of cases in which a quantized tensor behaves differently for a certain caller.

PyTorch and other libraries move weights with the same operators that a model uses for activations, such as
`weight.new_zeros`, and offer no hook that tells the two apart. So for these cases lowbit reads the call stack.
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
    NEAREST = "copy_ from a plain tensor rounds to nearest, where it may take it for an update"
    EXACT_TRANSFER = "the exact values travel in FP32, where those that layers see usually do"
    SERVED_TRANSFER = "the values that layers see travel in FP32, where a full state dict usually has the exact ones"
    PLAIN_PIECES = "split gives plain copies of the exact values, where it usually gives views"
    RAW_VALUES = "view(-1), view(dtype) and numpy() give decoded values, whose memory the caller reads"
    DISTINCT_ADDRESS = "data_ptr() is the address of the codes, where it is usually 0"
    NO_ADDRESS = "data_ptr() raises, where the caller's kernel would read from the address 0"
    STORAGE_NAME = "untyped_storage() leaves a deferred weight undecoded, as only its address and size are wanted"
    ROUNDING_NOTICE = "a write to a weight gives it no residual, and warns that it is rounded again"
    FLAT_COPIES = "quantized weights and master weights raise, as the caller steps flat FP32 copies of its own"
    # What `state_dict()` holds in place of the quantized weights:
    PLAIN_STATE_DICT = "the FP32 values that layers see, decoded when they are read"
    EXACT_STATE_DICT = "the exact values in their place"
    APPARENT_STATE_DICT = "plain weights of the apparent dtype"
    WIDE_STATE_DICT = "weights that appear as FP32, so that gathering or scattering them loses nothing"
    QUANTIZED_STATE_DICT = "the quantized weights, though the rest of the caller's library needs them plain"


class Caller(NamedTuple):
    need: Need
    module: str  # also stands for its submodules
    reason: str
    function: str | None = None  # any, unless one is named

    def matches(self, frame: Any) -> bool:
        return _is_in(frame, self.module) and self.function in (None, frame.f_code.co_name)


_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_param"
_FULL_STATE_DICTS = "torch.distributed._state_dict_utils"
_DCP = "torch.distributed.checkpoint"
_DDP = "torch.distributed.utils"
_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"

# `lowbit.integrations` adds the rows for Hugging Face's libraries.
CALLERS = [
    Caller(Need.SAME_FORMAT, _FSDP, "FSDP2 pads each shard by copying it into new_zeros"),
    Caller(Need.NO_ADDRESS, "triton", "Cut Cross-Entropy and Liger's fused experts pass weights to their kernels"),
    Caller(Need.RAW_VALUES, "torch.nn.parallel.comm", "DataParallel hands NCCL an address", "broadcast_coalesced"),
    Caller(Need.SAME_FORMAT, _FULL_STATE_DICTS, "async_save with a writer stages each weight in a new tensor"),
    Caller(Need.SAME_FORMAT, f"{_DCP}._state_dict_stager", "async_save stages each weight in new_empty"),
    Caller(Need.NEAREST, "torch.nn.modules.module", "load_state_dict copies weights in", "_load_from_state_dict"),
    Caller(Need.NEAREST, _DCP, "dcp.load copies saved shards in"),
    Caller(Need.NEAREST, _FULL_STATE_DICTS, "set_state_dict copies slices of a full state dict in"),
    Caller(Need.NEAREST, _DDP, "DDP copies rank 0's weights in", "_sync_params_and_buffers"),
    Caller(Need.WIDE_STATE_DICT, f"{_DCP}.state_dict", "it may gather them next", "_get_model_state_dict"),
    Caller(Need.PLAIN_PIECES, "torch.distributed.tensor.placement_types", "it scatters them", "_shard_tensor"),
    Caller(Need.EXACT_TRANSFER, _DDP, "DDP makes replicas equal when it starts", "_sync_params_and_buffers"),
    Caller(Need.EXACT_TRANSFER, _ZERO, "ZeRO makes replicas equal after each step", "_broadcast_params_from_rank"),
    Caller(Need.EXACT_TRANSFER, _FULL_STATE_DICTS, "a run resumes from a full state dict", "_gather_state_dict"),
    Caller(Need.EXACT_TRANSFER, f"{_DCP}.filesystem", "other ranks may cut the saved blocks anew", "_write_item"),
]


def is_within(need: Need) -> bool:
    """Whether a caller with this need is anywhere on the stack.

    This is for operators. They pass through any number of subclasses and dispatch modes on their way here, so their
    direct caller says nothing. The functions in these rows run no training code, so none is mistaken for them.
    """
    callers, frame = [caller for caller in CALLERS if caller.need is need], sys._getframe(1)
    while not any(caller.matches(frame) for caller in callers):
        if frame.f_back is None:
            return False
        frame = frame.f_back
    return True


def is_within_deepspeed() -> bool:
    return "deepspeed" in sys.modules and is_within(Need.FLAT_COPIES)


def needs_of_caller() -> set[Need]:
    """Those of the first caller outside lowbit and `torch.nn`, with those of any named function around it."""
    frame: Any = sys._getframe(1)
    while frame.f_back is not None and (_is_in(frame, "lowbit") or _is_in(frame, "torch.nn")):
        frame = frame.f_back
    needs = {caller.need for caller in CALLERS if caller.matches(frame)}
    while needs and (frame := frame.f_back):
        needs |= {caller.need for caller in CALLERS if caller.function and caller.matches(frame)}
    return needs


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
