"""lowbit in Hugging Face's `Trainer`, and in those that derive from it, such as TRL's `SFTTrainer` and `DPOTrainer`."""

import math
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from lowbit import compat
from lowbit.insight.diagnosis import diagnose
from lowbit.insight.report import memory_report
from lowbit.insight.sizes import format_size
from lowbit.integrations.transformers.arguments import pass_on_arguments
from lowbit.nn.gradients import GradientQuantizer, quantize_gradients_, quantizes_gradients
from lowbit.notices import warn_once
from lowbit.optim.hooks.backward import StepInBackward, can_step_alone, step_in_backward
from lowbit.optim.step.base import unwrapped

__all__ = ["LowbitCallback"]

_MODES = ("auto", "gradients", "backward", "plain")


class LowbitCallback(TrainerCallback):
    """Cuts the memory of the gradients while a `Trainer` trains, as far as its loop allows.

    It also gives a lowbit optimizer the Trainer's `learning_rate`, betas and epsilon, where it was built without them.

    Args:
        mode: "gradients" holds them in 8 bits, and the Trainer clips and accumulates as always. "backward" steps each
            parameter during the last backward pass, and clips to `max_grad_norm` by `step_in_backward`'s rule.
            "auto" is "backward" where there is no clipping and the first step shows one backward pass, and
            otherwise "gradients". "plain" leaves them as they are.
        diagnose_every: Every so many steps, log the headline figures of `lowbit.diagnose` as "lowbit/...", and warn
            of the parameters that are at risk.
        communicate: On several ranks, send the gradients between them in 8 bits too.

    Example:
        >>> from lowbit.integrations.transformers import LowbitCallback
        >>> callbacks = [LowbitCallback()]  # for Trainer(..., callbacks=callbacks)
    """

    def __init__(self, mode: str = "auto", diagnose_every: int | None = None, *, communicate: bool = False) -> None:
        if communicate and mode in ("backward", "plain"):
            raise ValueError(f"communicate=True is for gradients in 8 bits, which mode={mode!r} rules out.")
        if mode not in _MODES:
            raise ValueError(f"Unknown mode {mode!r}. Choose one of {', '.join(map(repr, _MODES))}.")
        if diagnose_every is not None and (type(diagnose_every) is not int or diagnose_every < 1):
            raise ValueError(f"diagnose_every must be a number of steps from 1 up, or None, not {diagnose_every!r}.")
        self.mode, self.diagnose_every, self.communicate = mode, diagnose_every, communicate
        self.sets_up_gradients = True  # unless a recipe does
        self._figures: dict[str, float] = {}
        self._gradients: GradientQuantizer | None = None
        self._stepping: StepInBackward | None = None
        self._is_sending = self._is_under_ddp = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self._remove()  # an earlier run may have ended in an exception
        if args.deepspeed:
            raise ValueError(
                "DeepSpeed keeps the gradients itself, so LowbitCallback cannot act. Use one or the other."
            )
        if not state.global_step:  # a resumed run has its options from the checkpoint
            pass_on_arguments(args, unwrapped(parts["optimizer"]), parts.get("lr_scheduler"))
        if self.sets_up_gradients:
            self._set_up_gradients(args, parts["model"], parts["optimizer"])
        if self._stepping or self.diagnose_every:
            self._go_first()

    def _set_up_gradients(self, args: TrainingArguments, model: nn.Module, optimizer: Any) -> None:
        clips, accumulates = (args.max_grad_norm or 0) > 0, args.gradient_accumulation_steps > 1
        is_free = not accumulates and not clips
        if self.mode == "backward" or (
            self.mode == "auto" and is_free and _allows_stepping_in_backward(args, optimizer)
        ):
            self._stepping = step_in_backward(optimizer, max_norm=args.max_grad_norm if clips else math.inf)
            if self.mode == "auto":
                self._stepping.fall_back_silently()
        if self.communicate and quantizes_gradients(model):
            raise ValueError("communicate=True has to quantize the gradients itself. Leave out quantize_gradients_.")
        if self.mode == "plain" or (self._stepping and not accumulates) or quantizes_gradients(model):
            return
        self._is_sending = self.communicate and args.world_size > 1
        wrappers = compat.reducing_wrappers(set(map(id, model.parameters())))
        self._is_under_ddp = any(isinstance(each, nn.parallel.DistributedDataParallel) for each in wrappers)
        if self._is_under_ddp and args.should_log:
            warn_once(_savings_of_fsdp2(model, optimizer, args.world_size))
        if self._is_sending or not self._is_under_ddp:
            self._hold_gradients(model, optimizer)

    def _hold_gradients(self, model: nn.Module, optimizer: Any) -> None:
        self._gradients = quantize_gradients_(model, "8bit", communicate=self._is_sending)

    def describe(self, args: TrainingArguments) -> str:
        """What happens to the gradients, in a few words."""
        clipping = f", clipped to {args.max_grad_norm}" * ((args.max_grad_norm or 0) > 0)
        if self._stepping:
            return "applied and freed during backward" + (clipping and f"{clipping} by the norms of the steps before")
        held = "held in 8 bits" if self._gradients and not self._is_under_ddp else "plain"
        return held + ", sent in 8 bits" * self._is_sending + clipping

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        if self.mode == "auto" and self._stepping and not self._stepping.is_active:
            self._stepping.remove()
            self._stepping = None
            if not quantizes_gradients(parts["model"]):
                self._hold_gradients(parts["model"], parts["optimizer"])
        if self.diagnose_every and state.global_step % self.diagnose_every == 0:
            found = diagnose(parts["model"], parts["optimizer"], max(state.max_steps, 1))
            self._figures, control.should_log = {f"lowbit/{name}": x for name, x in found.summary().items()}, True
            for problem in dict.fromkeys(found.problems.values()):
                warn_once(f"lowbit.diagnose finds a parameter at risk, as {problem}")

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Any = None, **_: Any
    ) -> None:
        if self._figures and logs is not None:
            for each in (logs, state.log_history[-1]):
                each.update(self._figures)
            self._figures = {}
        # The Trainer has measured the gradients that were left after backward, which are none.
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
        """Loggers come before a user's callbacks, and would miss what this logs. A callback is not told its list."""
        if handler := compat.calling_object(compat.Need.HANDLER):
            handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)


def _allows_stepping_in_backward(args: TrainingArguments, optimizer: torch.optim.Optimizer) -> bool:
    is_alone = args.world_size == 1 and getattr(optimizer, "scaler", None) is None
    may_drop_batch = args.auto_find_batch_size  # after part of its backward pass
    return is_alone and not (args.torch_compile or may_drop_batch) and can_step_alone(unwrapped(optimizer))


def _savings_of_fsdp2(model: nn.Module, optimizer: Any, ranks: int) -> str:
    sizes = memory_report(model, unwrapped(optimizer)).bytes
    trained = [param for param in model.parameters() if param.requires_grad]
    shared = sizes["weights"] + sizes["state"] + sizes["masters"]
    now = shared + sum(param.numel() * param.element_size() for param in trained)
    then = (shared + sum(param.numel() for param in trained)) // ranks
    return (
        f"Under DDP lowbit cannot hold gradients in 8 bits. Weights, gradients and state take {format_size(now)} on "
        f"each rank, and would take {format_size(then)} under FSDP2. To switch, pass fsdp=True to TrainingArguments."
    )
