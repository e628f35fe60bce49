"""Keeps a TRL trainer's reference model rounded as its policy is, so that the two differ only by what was learnt."""

import sys
import zlib
from typing import Any

import torch
from torch import nn

from lowbit import compat
from lowbit.conversion import quantize_like_
from lowbit.pretrained.load import load_pretrained
from lowbit.pretrained.load.source import ATTRIBUTE
from lowbit.pretrained.save_pretrained import is_packed, is_sharded
from lowbit.tensor import QuantizedWeight, access

_ROUNDED = "-lowbit-"  # in the name of a cache


def references_of(trainer: Any) -> list[nn.Module]:
    """In self-distillation, the teacher is a copy of the policy too."""
    names = ["ref_model", *["teacher_model"] * hasattr(trainer.args, "teacher_model_kind")]
    models = (getattr(trainer, name, None) for name in names)
    return [each for each in models if isinstance(each, nn.Module) and each is not trainer.model]


def round_like_policy(trainer: Any, reference: nn.Module) -> bool:
    """Returns whether anything changed."""
    is_sharded(reference)  # which gives up what FSDP2 has left gathered
    if is_changed := quantize_like_(reference, trainer.model):
        _rename_cache(trainer)
    return is_changed


def take_over_packed(trainer: Any) -> bool:
    """TRL loads a reference from the policy's folder. Another library then holds its layers, and computes otherwise."""
    policy: Any = trainer.model
    reference: Any = getattr(trainer, "ref_model", None)
    is_foreign = hasattr(reference, "hf_quantizer") and not is_packed(reference) and is_packed(policy)
    if not is_foreign or type(reference) is not type(policy) or reference.name_or_path != policy.name_or_path:
        return False
    if is_sharded(reference) or not getattr(vars(policy).get(ATTRIBUTE), "layout", None):
        return False
    config, theirs = reference.config, dict(policy.named_parameters(remove_duplicate=False))
    loaded = load_pretrained(
        config.name_or_path, None, type(reference), dtype=policy.dtype, revision=getattr(config, "_commit_hash", None)
    )
    for name, layer in loaded.requires_grad_(False).named_modules():
        weights = {key: x for key, x in layer.named_parameters(name, recurse=False) if isinstance(x, QuantizedWeight)}
        for key, weight in weights.items():
            own = compat.local(theirs.get(key))
            if isinstance(own, QuantizedWeight) and not access.has_same_format(own, weight):
                weight.data = access.in_format_of(access.served_alias(own, own.dtype), weight)
        if weights:
            reference.set_submodule(name, layer.to(reference.device))
    compat.remove_forward_pre_hooks(reference)  # compressed-tensors would unpack it before its first pass
    del reference.hf_quantizer
    return True


def rehash_policy(trainer: Any) -> bool:
    """Returns whether a quantized policy has changed since DPO or KTO took the log-probabilities from it."""
    taken_from = getattr(trainer, "_precompute_model_hash", None)
    is_quantized = any(isinstance(x, QuantizedWeight) for x in trainer.model.parameters())
    if not (taken_from and is_quantized) or _ROUNDED in taken_from or trainer.state.global_step or trainer.ref_model:
        return False
    trainer._precompute_model_hash = sys.modules["trl.trainer.utils"].hash_module(trainer.model)
    return bool(trainer._precompute_model_hash != taken_from)


def _rename_cache(trainer: Any) -> None:
    """TRL names its cache of log-probabilities after the weights as they were before any rounding."""
    if getattr(trainer, "_precompute_model_hash", None):
        shards = {name: compat.local(param) for name, param in trainer.model.named_parameters()}
        formats = {name: access.storage_of(x) for name, x in shards.items() if isinstance(x, QuantizedWeight)}
        trainer._precompute_model_hash += f"{_ROUNDED}{zlib.crc32(repr(formats).encode())}"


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
