"""What a recipe changes in TRL's trainers: the chunked loss and vLLM's weights."""

import inspect
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lowbit.nn.loss import token_statistics
from lowbit.notices import warn_once
from lowbit.pretrained.methods import replaced
from lowbit.tensor.ops.layers import served

_NAME = "_ChunkedLogProbFunction"
_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_ARGUMENTS = (
    *("hidden", "weight", "bias", "targets", "temperature", "chunk_size", "final_logit_softcapping", "logit_scale"),
    *("outputs", "support_ids", "score_ids", "vocab_size"),
)


def is_trainer(trainer: Any) -> bool:
    return any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__)


def kind_of(trainer: Any) -> str | None:
    """As `lowbit.plan` names it."""
    names = {cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")}
    kinds = {
        "SFTTrainer": "sft",
        "DPOTrainer": "dpo",
        "KTOTrainer": "dpo",
        "GRPOTrainer": "grpo",
        "RLOOTrainer": "grpo",
    }
    return next((kind for name, kind in kinds.items() if name in names), None)


def serve_to_vllm(trainer: Any) -> None:
    """vLLM copies a weight's memory. So it gets the served values, one weight at a time."""
    generation = getattr(trainer, "vllm_generation", None)
    if weights := getattr(generation, "_iter_model_params", None):
        vars(generation)["_iter_model_params"] = lambda: ((name, served(each).contiguous()) for name, each in weights())
    elif getattr(trainer.args, "use_vllm", False):
        warn_once("lowbit cannot decode the weights that this release of TRL sends to vLLM. Use TRL 1.21.")


def lean_loss() -> AbstractContextManager[None]:
    """TRL's adds up the head's gradient in FP32, and then copies it. A release with other arguments keeps its own."""
    module: Any = sys.modules.get("trl.trainer.utils")
    original = getattr(module, _NAME, None)
    arguments = original and tuple(inspect.signature(original.forward).parameters)[1:]
    if (arguments, getattr(inspect.getmodule(original), "OPTIONAL_OUTPUTS", None)) == (_ARGUMENTS, _OUTPUTS):
        return replaced(module, _NAME, _LogProbs(original))
    warn_once(
        "lowbit cannot replace the loss in this release of TRL, so TRL's own is used. The result is the same, and the "
        "peak is higher by up to 8 bytes for each weight of the head. TRL 1.21 has the loss that lowbit knows."
    )
    return nullcontext()


class _LogProbs:
    def __init__(self, original: Any) -> None:
        self._original, self.forward = original, original.forward

    def apply(self, *args: Any) -> tuple[Any, ...]:
        given = dict(zip(_ARGUMENTS, args))
        is_usual = all(given.get(name) is None for name in ("support_ids", "score_ids", "vocab_size"))
        if not is_usual or not {"log_probs", "entropy", "is_top1"}.issuperset(given.get("outputs", _OUTPUTS)):
            return self._original.apply(*args)
        temperature, cap = given["temperature"], given["final_logit_softcapping"]
        hidden, weight, bias, targets = args[:4]
        scale, cap = given["logit_scale"] / temperature, cap and cap / temperature
        losses, entropy, is_top = token_statistics(hidden, weight, bias, targets, scale, cap)
        found = {"entropy": entropy, "is_top1": is_top}
        return -losses, *(found[name] if name in given["outputs"] else None for name in _OUTPUTS), None
