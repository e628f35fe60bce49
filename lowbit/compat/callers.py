"""The one table of cases in which a quantized tensor behaves differently for a certain caller.

PyTorch and other libraries move weights with the same operators that a model uses for activations, such as
`weight.new_zeros`, and offer no hook that tells the two apart. So for these cases lowbit reads the call stack.
`test/test_callers.py` runs the real caller of each row.
"""

import enum
import sys
from typing import Any, NamedTuple


class Need(enum.Enum):
    """What a caller needs in place of the usual behaviour."""

    SAME_FORMAT = "new_zeros and new_empty keep the weight's format, where they usually give a plain tensor"
    PADDING = "a view's copy has its whole payload, where it usually has only the blocks that it shows"
    NEAREST = "copy_ from a plain tensor rounds to nearest, where it may take it for an update"
    EXACT_TRANSFER = "cat and broadcast use FP32, where they usually use the apparent dtype"
    EXACT_GATHER = "a gathered DTensor has the exact values, where it usually has those that layers see"
    PLAIN_STATE_DICT = "state_dict() holds plain FP32 weights, where it usually holds the quantized ones"
    DEFERRED_STATE_DICT = "those plain weights are decoded only when they are read"
    EXACT_STATE_DICT = "those plain weights have their exact values, where they usually have those that layers see"
    PLAIN_COPY = "a deep copy of a parameter is a plain one"
    STORAGE_NAME = "untyped_storage() leaves such a weight undecoded, as only its address and size are wanted"
    ROUNDING_NOTICE = "a write to a weight warns that it is rounded again"
    APPARENT_STATE_DICT = "state_dict() holds plain weights of the apparent dtype"
    QUANTIZED_STATE_DICT = "state_dict() stays quantized, though the rest of the caller's library needs it plain"
    RAW_VALUES = "view(-1), view(dtype) and numpy() give decoded values, whose memory the caller reads"
    DISTINCT_ADDRESS = "data_ptr() is the address of the codes, where it is usually 0"
    STORAGE_ERROR = "untyped_storage() raises an error that names the remedy"
    REFUSAL = "a quantized weight raises an error when the caller inspects it, before it can be flattened"
    UNSCALING_STEP = "an optimizer says that it unscales gradients, for which Lightning would refuse to clip them"
    MUON_ERROR = "Muon raises an error if it finds no matrix, where it usually takes AdamW for vectors"


class Caller(NamedTuple):
    need: Need
    module: str  # also stands for its submodules
    reason: str
    function: str | None = None  # any, unless one is named

    def matches(self, frame: Any) -> bool:
        return _is_in(frame, self.module) and self.function in (None, frame.f_code.co_name)


_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_param"
_FSDP1 = "torch.distributed.fsdp._init_utils"
_FULL_STATE_DICTS = "torch.distributed._state_dict_utils"
_DCP = "torch.distributed.checkpoint"
_DDP = "torch.distributed.utils"
_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"

# `lowbit.integrations` adds the rows for Hugging Face's libraries.
CALLERS = [
    Caller(Need.SAME_FORMAT, _FSDP, "FSDP2 pads each shard by copying it into new_zeros"),
    Caller(Need.PADDING, _FSDP, "FSDP2 uploads an offloaded shard, and all ranks send one size", "all_gather_inputs"),
    Caller(Need.RAW_VALUES, "torch.nn.parallel.comm", "DataParallel hands NCCL an address", "broadcast_coalesced"),
    Caller(Need.SAME_FORMAT, _FULL_STATE_DICTS, "async_save with a writer stages each weight in a new tensor"),
    Caller(Need.SAME_FORMAT, f"{_DCP}._state_dict_stager", "async_save stages each weight in new_empty"),
    Caller(Need.NEAREST, "torch.nn.init", "orthogonal_ and trunc_normal_ copy their result in"),
    Caller(Need.NEAREST, "torch.nn.modules", "convolutions copy their initial values in", "reset_parameters"),
    Caller(Need.NEAREST, "torch.nn.modules.module", "load_state_dict copies weights in", "_load_from_state_dict"),
    Caller(Need.NEAREST, _DCP, "dcp.load copies saved shards in"),
    Caller(Need.NEAREST, _FULL_STATE_DICTS, "set_state_dict copies slices of a full state dict in"),
    Caller(Need.NEAREST, _DDP, "DDP copies rank 0's weights in", "_sync_params_and_buffers"),
    Caller(Need.EXACT_TRANSFER, _DDP, "DDP makes replicas equal when it starts", "_sync_params_and_buffers"),
    Caller(Need.EXACT_TRANSFER, _ZERO, "ZeRO makes replicas equal after each step", "_broadcast_params_from_rank"),
    Caller(Need.EXACT_GATHER, _FULL_STATE_DICTS, "a run resumes from a full state dict", "_gather_state_dict"),
    Caller(Need.REFUSAL, _FSDP1, "FSDP1 joins weights into one plain tensor", "_get_orig_params"),
    Caller(Need.UNSCALING_STEP, "torch.amp.grad_scaler", "it then does not wait for the device"),
    Caller(Need.MUON_ERROR, "deepspeed.runtime.zero", "DeepSpeed's ZeRO steps flat copies of the parameters"),
    Caller(Need.MUON_ERROR, "deepspeed.runtime.bf16_optimizer", "so does its stage 1 with FP32 gradients"),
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


def is_called_by(need: Need) -> bool:
    """Whether the first caller outside lowbit and `torch.nn` has this need. This is for plain Python methods."""
    frame = sys._getframe(1)
    while frame.f_back is not None and (_is_in(frame, "lowbit") or _is_in(frame, "torch.nn")):
        frame = frame.f_back
    return any(caller.need is need and caller.matches(frame) for caller in CALLERS)


def _is_in(frame: Any, module: str) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(f"{module}.")
