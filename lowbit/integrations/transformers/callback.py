"""lowbit in Hugging Face's `Trainer`, and in those that derive from it, such as TRL's `SFTTrainer` and `DPOTrainer`."""

import math
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from lowbit import compat
from lowbit.integrations.transformers.arguments import pass_on_arguments
from lowbit.nn.gradients import GradientQuantizer, quantize_gradients_, quantizes_gradients
from lowbit.optim.hooks.backward import StepInBackward, can_step_alone, step_in_backward
from lowbit.optim.step.base import unwrapped

__all__ = ["LowbitCallback"]

_MODES = ("auto", "gradients", "backward")


class LowbitCallback(TrainerCallback):
    """Cuts the memory of the gradients while a `Trainer` trains, as far as its loop allows.

    It also gives a lowbit optimizer the Trainer's `learning_rate`, betas and epsilon, where it was built without them.

    Args:
        mode: "gradients" holds them in 8 bits, and the Trainer clips and accumulates as always. "backward" steps each
            parameter during the last backward pass, and clips to `max_grad_norm` by `step_in_backward`'s rule.
            "auto" is "backward" where there is no clipping and the first step shows one backward pass, and
            otherwise "gradients".

    Example:
        >>> from lowbit.integrations.transformers import LowbitCallback
        >>> callbacks = [LowbitCallback()]  # for Trainer(..., callbacks=callbacks)
    """

    def __init__(self, mode: str = "auto") -> None:
        if mode not in _MODES:
            raise ValueError(f"Unknown mode {mode!r}. Choose one of {', '.join(map(repr, _MODES))}.")
        self.mode = mode
        self._gradients: GradientQuantizer | None = None
        self._stepping: StepInBackward | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self._remove()  # an earlier run may have ended in an exception
        if args.deepspeed:
            raise ValueError(
                "DeepSpeed keeps the gradients itself, so LowbitCallback cannot act. Use one or the other."
            )
        model: nn.Module = parts["model"]
        if not state.global_step:  # a resumed run has its options from the checkpoint
            pass_on_arguments(args, unwrapped(parts["optimizer"]), parts.get("lr_scheduler"))
        clips, accumulates = (args.max_grad_norm or 0) > 0, args.gradient_accumulation_steps > 1
        is_free = not clips and not accumulates and _allows_stepping_in_backward(args, parts["optimizer"])
        if self.mode == "backward" or (self.mode == "auto" and is_free):
            self._stepping = step_in_backward(parts["optimizer"], max_norm=args.max_grad_norm if clips else math.inf)
            self._go_first()
            if self.mode == "auto":
                self._stepping.fall_back_silently()
        if (accumulates or not self._stepping) and not quantizes_gradients(model):
            self._gradients = quantize_gradients_(model, "8bit")

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        if self.mode == "auto" and self._stepping and not self._stepping.is_active:
            self._remove()
            if not quantizes_gradients(parts["model"]):
                self._gradients = quantize_gradients_(parts["model"], "8bit")

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Any = None, **_: Any
    ) -> None:
        """The Trainer has measured the gradients that were left after backward, which are none."""
        if self._stepping and self._stepping.grad_norm is not None and "grad_norm" in (logs or ()):
            logs["grad_norm"] = state.log_history[-1]["grad_norm"] = self._stepping.grad_norm.item()

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._remove()

    def _remove(self) -> None:
        for handle in (self._gradients, self._stepping):
            if handle:
                handle.remove()
        self._gradients = self._stepping = None

    def _go_first(self) -> None:
        """Loggers come before a user's callbacks, and would report a norm of zero. A callback is not told its list."""
        for handler in compat.live_instances(CallbackHandler):
            handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)


def _allows_stepping_in_backward(args: TrainingArguments, optimizer: torch.optim.Optimizer) -> bool:
    is_alone = args.world_size == 1 and getattr(optimizer, "scaler", None) is None
    return is_alone and not args.torch_compile and can_step_alone(unwrapped(optimizer))
