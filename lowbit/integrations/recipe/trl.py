"""TRL's chunked loss adds up the head's gradient in FP32, and then copies it. lowbit's writes it once."""

import inspect
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lowbit.integrations.methods import replaced
from lowbit.nn.loss import token_statistics

_NAME = "_ChunkedLogProbFunction"
_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_ARGUMENTS = (
    *("hidden", "weight", "bias", "targets", "temperature", "chunk_size", "final_logit_softcapping", "logit_scale"),
    *("outputs", "support_ids", "score_ids", "vocab_size"),
)


def lean_loss() -> AbstractContextManager[None]:
    """A release of TRL whose function has other arguments or outputs keeps its own."""
    module: Any = sys.modules.get("trl.trainer.utils")
    original = getattr(module, _NAME, None)
    if original is None or tuple(inspect.signature(original.forward).parameters)[1:] != _ARGUMENTS:
        return nullcontext()
    if getattr(inspect.getmodule(original), "OPTIONAL_OUTPUTS", None) != _OUTPUTS:
        return nullcontext()
    return replaced(module, _NAME, _LogProbs(original))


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
