"""TRL's chunked loss adds up the head's gradient in FP32, and then copies it. lowbit's writes it once."""

import inspect
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lowbit.nn.loss import token_statistics
from lowbit.notices import warn_once
from lowbit.pretrained.methods import replaced

_NAME = "_ChunkedLogProbFunction"
_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_ARGUMENTS = (
    *("hidden", "weight", "bias", "targets", "temperature", "chunk_size", "final_logit_softcapping", "logit_scale"),
    *("outputs", "support_ids", "score_ids", "vocab_size"),
)


def is_trainer(trainer: Any) -> bool:
    return any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__)


def lean_loss() -> AbstractContextManager[None]:
    """A release of TRL whose function has other arguments or outputs keeps its own."""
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
