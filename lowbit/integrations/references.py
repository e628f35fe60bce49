"""Keeps a TRL trainer's reference model rounded as its policy is, so that the two differ only by what was learnt."""

import zlib
from typing import Any

import torch
from torch import nn

from lowbit import compat
from lowbit.conversion import quantize_like_
from lowbit.tensor import QuantizedWeight, access


def references_of(trainer: Any) -> list[nn.Module]:
    """In self-distillation, the teacher is a copy of the policy too."""
    names = ["ref_model", *["teacher_model"] * hasattr(trainer.args, "teacher_model_kind")]
    models = (getattr(trainer, name, None) for name in names)
    return [each for each in models if isinstance(each, nn.Module) and each is not trainer.model]


def round_like_policy(trainer: Any, reference: nn.Module) -> bool:
    """Returns whether anything changed."""
    if is_changed := quantize_like_(reference, trainer.model):
        _rename_cache(trainer)
    return is_changed


def _rename_cache(trainer: Any) -> None:
    """TRL names its cache of log-probabilities after the weights as they were before any rounding."""
    if getattr(trainer, "_precompute_model_hash", None):
        shards = {name: compat.local(param) for name, param in trainer.model.named_parameters()}
        formats = {name: access.storage_of(x) for name, x in shards.items() if isinstance(x, QuantizedWeight)}
        trainer._precompute_model_hash += f"-lowbit-{zlib.crc32(repr(formats).encode())}"


def precompute_again(trainer: Any) -> None:
    """DPO and KTO have taken the reference's log-probabilities from weights that have since been rounded."""
    args = trainer.args
    if not getattr(args, "precompute_ref_log_probs", False):
        return
    if not hasattr(trainer, "_precompute_model_hash"):
        raise RuntimeError(
            "This release of TRL cannot compute the reference's log-probabilities again for the rounded weights. "
            "Call lowbit.quantize_ before you build the trainer, or set precompute_ref_log_probs=False."
        )
    _rename_cache(trainer)

    def again(data: Any, name: str, batch_size: int) -> Any:
        if data is None or isinstance(data, dict):
            return data and {key: again(each, key, batch_size) for key, each in data.items()}
        stale = [column for column in data.column_names if column.startswith("ref_") and column.endswith("logps")]
        return trainer._precompute_ref_logps(
            data.remove_columns(stale), name, args.precompute_ref_batch_size or batch_size
        )

    trainer.train_dataset = again(trainer.train_dataset, "train", args.per_device_train_batch_size)
    trainer.eval_dataset = again(trainer.eval_dataset, "eval", args.per_device_eval_batch_size)


def take_over_syncing(trainer: Any) -> None:
    """TRL scales the reference and then adds the policy, after which some formats have other scales than the policy."""
    for callback in (each for each in trainer.callback_handler.callbacks if hasattr(each, "sync_target_model")):
        own, other = ([x.shape for x in model.parameters()] for model in (trainer.model, callback.ref_model))
        if own != other:
            raise ValueError(
                "The reference holds its weights in another form than the policy, so it cannot follow it. Load "
                "ref_model with lowbit.load_pretrained too, or set sync_ref_model=False."
            )
        callback.sync_target_model = _sync


@torch.no_grad()
def _sync(model: nn.Module, reference: nn.Module, alpha: float) -> None:
    for target, source in zip(reference.parameters(), model.parameters(), strict=True):
        own, other = compat.local(target.data), compat.local(source.data)
        if not (isinstance(own, QuantizedWeight) and access.has_same_format(own, other) and own.shape == other.shape):
            target.data.mul_(1 - alpha).add_(source.data, alpha=alpha)
            continue
        mixed = access.exact_values(own).float().lerp_(access.exact_values(other, own.device).float(), alpha)
        own.copy_(other)
        if alpha != 1:
            access.round_into(own, mixed)
