"""Muon's Newton-Schulz iteration, on whole matrices even where they are sharded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from lowbit import compat
from lowbit.formats.layout import ceil_div
from lowbit.notices import warn_once

_SHORTEST_EXPERT_SIDE = 32  # a one-dimensional convolution has three dimensions too, and a shorter kernel


class Matrix(Protocol):
    @property
    def param(self) -> Tensor: ...

    @property
    def group(self) -> dict[str, Any]:
        """Muon's options."""


def is_stacked(ref: Matrix) -> bool:
    shape, stacked = ref.param.shape, ref.group["stacked"]
    return len(shape) > 2 and (
        len(shape) == 3 and min(shape[1:]) >= _SHORTEST_EXPERT_SIDE if stacked is None else stacked
    )


def matrix_shape(ref: Matrix) -> tuple[int, int]:
    rows, *rest = ref.param.shape[is_stacked(ref) :]
    return rows, torch.Size(rest).numel()


def newton_schulz(matrices: Tensor, group: dict[str, Any]) -> Tensor:
    """Moves the singular values of one BF16 matrix, or of a stack, close to 1. It overwrites its input."""
    is_tall, (a, b, c) = matrices.shape[-2] > matrices.shape[-1], group["ns_coefficients"]
    x, multiply_add = matrices.mT if is_tall else matrices, torch.addmm if matrices.dim() == 2 else torch.baddbmm
    x.div_(torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp(min=group["eps"]))
    for _ in range(group["ns_steps"]):
        gram = x @ x.mT
        x = multiply_add(x, multiply_add(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


def orthogonalised(
    refs: Sequence[Matrix], update_of: Callable[[Any], Tensor], apply: Callable[[Any, Tensor], None]
) -> None:
    """`update_of` and `apply` deal in this rank's shards. Ranks take turns, and each has one whole matrix at a time."""
    shared: dict[Any, list[Matrix]] = {}
    for ref in refs:
        if (group := _group_that_shares(ref)) is not None:
            shared.setdefault(group, []).append(ref)
        else:
            apply(ref, _alone(ref, update_of(ref)))
    for group, own in shared.items():
        own, ranks = sorted(own, key=lambda ref: ref.param.numel()), dist.get_world_size(group)  # so turns are as long
        for start in range(0, len(own), ranks):
            _one_each(own[start : start + ranks], group, update_of, apply)


def _of_whole(ref: Matrix, update: Tensor) -> Tensor:
    shape = (len(update), *matrix_shape(ref)) if is_stacked(ref) else matrix_shape(ref)
    return newton_schulz(update.reshape(shape), ref.group).reshape(update.shape).contiguous()


def _cuts(ref: Matrix) -> list[int]:
    """The dimensions of the mesh along which a matrix is in pieces."""
    placements = enumerate(compat.placements(ref.param) or ())
    return [dim for dim, each in placements if not each.is_replicate() and not (is_stacked(ref) and each.is_shard(0))]


def _group_that_shares(ref: Matrix) -> Any:
    param, cuts = ref.param, _cuts(ref)
    is_by_rows = len(cuts) == 1 and compat.placements(param)[cuts[0]].is_shard(0)
    return param.device_mesh.get_group(cuts[0]) if is_by_rows else None  # type: ignore[attr-defined]


def _alone(ref: Matrix, update: Tensor) -> Tensor:
    if not _cuts(ref):
        return _of_whole(ref, update) if update.numel() else update
    warn_once(
        "lowbit's Muon shares the work only for matrices that are sharded by rows. Every rank repeats the others'."
    )
    sharded: Any = compat.shard_like(ref.param, update)
    return compat.local(compat.placed_like(ref.param, _of_whole(ref, compat.gathered(sharded)))).contiguous()


def _one_each(
    refs: list[Matrix], group: Any, update_of: Callable[[Any], Tensor], apply: Callable[[Any, Tensor], None]
) -> None:
    """Matrix number i goes to rank i. Shards travel as bytes, padded to one size."""
    rank, ranks, buffers, whole = dist.get_rank(group), dist.get_world_size(group), [], None

    def pieces(owner: int) -> list[Tensor] | None:
        return list(whole.view(ranks, -1).view(torch.uint8)) if whole is not None and owner == rank else None

    for owner, ref in enumerate(refs):
        update = update_of(ref)
        padded = update.new_zeros(ceil_div(len(ref.param), ranks), *update.shape[1:])
        padded[: len(update)] = update
        buffers.append((padded, len(update)))
        if owner == rank:
            whole = padded.new_empty(ranks * len(padded), *padded.shape[1:])
        dist.gather(padded.view(-1).view(torch.uint8), pieces(owner), dist.get_global_rank(group, owner), group)
    if whole is not None:
        whole[: len(refs[rank].param)] = _of_whole(refs[rank], whole[: len(refs[rank].param)])
    for owner, (ref, (padded, rows)) in enumerate(zip(refs, buffers)):
        dist.scatter(padded.view(-1).view(torch.uint8), pieces(owner), dist.get_global_rank(group, owner), group)
        apply(ref, padded[:rows])
