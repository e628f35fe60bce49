"""Decides which weights an export packs, and in which scheme."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.formats.schemes import Scheme, scheme_of
from lowbit.nn.filters import has_inputs_first
from lowbit.pretrained.export import readers
from lowbit.pretrained.export.skeleton import Skeleton
from lowbit.pretrained.layouts.interface import Candidate, PublishedLayout
from lowbit.pretrained.load.source import Source
from lowbit.tensor import QuantizedWeight, access


class Packing(NamedTuple):
    scheme: Scheme
    pieces: dict[str, range]  # the file's matrices, each with its rows among all of the weight's
    needs_transposing: bool = False  # then none of its blocks survives

    def is_exact_for(self, weight: Tensor) -> bool:
        """Whether each of its tiles lies inside one of the weight's."""
        own = scheme_of(access.storage_of(compat.local(weight)))
        sides = zip(weight.shape[-2:], own.tile, self.scheme.tile)
        is_inside = all(not old or old >= whole or old % (new or whole) == 0 for whole, old, new in sides)
        return is_inside and own._replace(tile=self.scheme.tile) == self.scheme and not self.needs_transposing


def as_in_source(skeleton: Skeleton, tensors: dict[str, Tensor], source: Source) -> dict[str, Packing] | None:
    """None unless the source has each of the model's matrices, and in the same scheme or as plain as the model."""
    found, others = {}, {}
    for name, tensor in tensors.items():
        if isinstance(weight := compat.local(tensor), QuantizedWeight):
            pieces = {key_in(source, skeleton, x): y for x, y in (skeleton.pieces(name, tensor.shape) or {}).items()}
            found[name] = Packing(scheme_of(access.storage_of(weight)), pieces)
        elif tensor.dim() > 1 and name not in skeleton.tied:
            others[name] = torch.empty(tensor.shape, device="meta")
    schemes = {key: each.scheme for each in found.values() for key in each.pieces}
    is_same = schemes.items() <= source.schemes.items() and all(each.pieces for each in found.values())
    are_plain = {key_in(source, skeleton, key) for key in skeleton.in_file(others)} <= {*source.plain_keys()}
    return found if is_same and are_plain else None


def key_in(source: Source, skeleton: Skeleton, key: str) -> str:
    """A file may leave out the base model's prefix."""
    bare = key.removeprefix(f"{getattr(skeleton.model, 'base_model_prefix', '')}.")
    is_known = [each in source.headers or each in source.schemes for each in (key, bare)]
    return bare if is_known == [False, True] else key


def for_layout(
    skeleton: Skeleton, tensors: dict[str, Tensor], layout: PublishedLayout, held_transposed: set[str]
) -> dict[str, Packing]:
    """Loaders want the head plain, and whatever is tied."""
    if readers.replaces_modules(skeleton.model, layout.name):
        return {}
    tied = {name for pair in skeleton.tied.items() for name in pair}
    candidates, packings = {}, {}
    for name, tensor in tensors.items():
        weight, module = compat.local(tensor), skeleton.owner(name)
        if not isinstance(weight, QuantizedWeight) or name in tied or module is skeleton.head:
            continue
        needs_transposing = has_inputs_first(module) and name not in held_transposed
        shape = (tensor.mT if needs_transposing else tensor).shape
        if _holds(layout, module, len(shape), skeleton.is_rearranged(name)) and (
            pieces := skeleton.pieces(name, shape)
        ):
            scheme, rows = scheme_of(access.storage_of(weight)), len(next(iter(pieces.values())))
            candidates[name] = Candidate(scheme, rows, shape[-1], is_experts=len(shape) == 3)
            packings[name] = pieces, needs_transposing
    candidates = {name: candidates[name] for name in _usable(skeleton, layout.schemes_for(candidates), layout)}
    return {name: Packing(scheme, *packings[name]) for name, scheme in layout.schemes_for(candidates).items()}


def _holds(layout: PublishedLayout, module: nn.Module, dims: int, is_rearranged: bool) -> bool:
    if has_inputs_first(module):
        return layout.holds_transposed and (dims == 2) == layout.holds_linears and not is_rearranged
    if dims == 3:
        return layout.holds_experts and is_rearranged
    return layout.holds_linears and type(module) is nn.Linear and not is_rearranged


def _usable(skeleton: Skeleton, chosen: dict[str, Any], layout: PublishedLayout) -> list[str]:
    """Those of the chosen weights that the folder's readers could use packed."""
    names, modules = list(chosen), dict(skeleton.model.named_modules())
    layers = {name.removesuffix(".weight") for name in names if name.endswith(".weight")}
    unusable = readers.unpackable_layers(skeleton.model, layers, layout.keeps_weight)
    while True:
        layers -= unusable
        names = [name for name in names if name.removesuffix(".weight") not in unusable]
        plain = skeleton.plain_layers(names)  # a name in this list also stands for those that end in it
        unusable = {name for name in layers if name.endswith(tuple(plain))}
        unusable |= {
            name for name in layers if any(x in modules and x not in layers for x in readers.joined_with(name))
        }
        if not unusable:
            return names
