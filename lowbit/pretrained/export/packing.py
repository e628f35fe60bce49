"""Decides which weights an export packs, and in which scheme."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.formats.schemes import Scheme, scheme_of
from lowbit.nn.filters import has_inputs_first
from lowbit.pretrained.export import readers
from lowbit.pretrained.export.places import Places
from lowbit.pretrained.export.skeleton import Skeleton
from lowbit.pretrained.layouts.interface import Candidate, PublishedLayout
from lowbit.tensor import QuantizedWeight, access


class Packing(NamedTuple):
    scheme: Scheme
    pieces: dict[str, range]  # the file's matrices, each with its rows among all of the weight's
    needs_transposing: bool = False  # then none of its blocks survives
    is_flipped: bool = False  # the file has the transposed codes and scales of its one piece

    def is_exact_for(self, weight: Tensor) -> bool:
        """Whether each of its tiles lies inside one of the weight's."""
        own = scheme_of(access.storage_of(compat.local(weight)))
        sides = zip(weight.shape[-2:], own.tile, self.scheme.tile)
        is_inside = all(not old or old >= whole or old % (new or whole) == 0 for whole, old, new in sides)
        return is_inside and own._replace(tile=self.scheme.tile) == self.scheme and not self.needs_transposing


def as_in_source(skeleton: Skeleton, tensors: dict[str, Tensor], places: Places) -> dict[str, Packing] | None:
    """None unless the source has each of the model's matrices, and in the same scheme or as plain as the model."""
    found, others, source = {}, {}, places.source
    for name, tensor in tensors.items():
        if isinstance(weight := compat.local(tensor), QuantizedWeight):
            pieces = places.pieces(name, tensor.shape)
            is_flipped = any(places.is_flipped(key, tensor.shape) for key in pieces)
            found[name] = Packing(scheme_of(access.storage_of(weight)), pieces, is_flipped=is_flipped)
        elif tensor.dim() > 1 and name not in skeleton.tied:
            others[name] = torch.empty(tensor.shape, device="meta")
    schemes = {key: each.scheme for each in found.values() for key in each.pieces}
    is_same = schemes.items() <= source.schemes.items() and all(each.pieces for each in found.values())
    return found if is_same and places.in_file(others).keys() <= {*source.plain_keys()} else None


def for_layout(
    skeleton: Skeleton, tensors: dict[str, Tensor], layout: PublishedLayout, held_transposed: set[str]
) -> tuple[dict[str, Packing], dict[str, str]]:
    """The weights that are packed, and for each other quantized one, why it is not."""
    tied = {name for pair in skeleton.tied.items() for name in pair}
    is_rebuilt = readers.replaces_modules(skeleton.model, layout.name)
    candidates, packings, reasons = {}, {}, {}
    for name, tensor in tensors.items():
        weight, module = compat.local(tensor), skeleton.owner(name)
        if not isinstance(weight, QuantizedWeight):
            continue
        needs_transposing = has_inputs_first(module) and name not in held_transposed
        shape = (tensor.mT if needs_transposing else tensor).shape
        if is_rebuilt:
            reasons[name] = "transformers builds this model of other modules for that layout"
        elif name in tied or module is skeleton.head:
            reasons[name] = "readers want the head plain, and whatever is tied"
        elif not _holds(layout, module, len(shape), skeleton.is_rearranged(name)):
            reasons[name] = f"the layout's readers do not take the weights of a {type(module).__name__}"
        elif not (pieces := skeleton.pieces(name, shape)):
            reasons[name] = "transformers reorders its values for the file"
        else:
            scheme, rows = scheme_of(access.storage_of(weight)), len(next(iter(pieces.values())))
            candidates[name] = Candidate(scheme, rows, shape[-1], is_experts=len(shape) == 3)
            packings[name] = pieces, needs_transposing
    schemes = layout.schemes_for(candidates)
    reasons |= dict.fromkeys(candidates.keys() - schemes.keys(), "its shape is no whole number of the layout's blocks")
    reasons |= _unusable(skeleton, schemes, layout)
    schemes = layout.schemes_for({name: each for name, each in candidates.items() if name not in reasons})
    return {name: Packing(scheme, *packings[name]) for name, scheme in schemes.items()}, reasons


def _holds(layout: PublishedLayout, module: nn.Module, dims: int, is_rearranged: bool) -> bool:
    if has_inputs_first(module):
        is_named = dims == 2 or getattr(module, "is_transposed", False)  # "mxfp4" has only gpt-oss's experts
        return layout.holds_transposed and (dims == 2) == layout.holds_linears and is_named and not is_rearranged
    if dims == 3:
        return layout.holds_experts and is_rearranged
    return layout.holds_linears and type(module) is nn.Linear and not is_rearranged


def _unusable(skeleton: Skeleton, schemes: dict[str, Scheme], layout: PublishedLayout) -> dict[str, str]:
    """Those of the chosen weights that the folder's readers could not use packed, each with the reason."""
    modules = dict(skeleton.model.named_modules())
    layers = {name.removesuffix(".weight"): scheme for name, scheme in schemes.items() if name.endswith(".weight")}
    found, new = dict[str, str](), readers.unpackable_layers(skeleton.model, layers, layout.keeps_weight)
    while True:
        found |= {f"{name}.weight": reason for name, reason in new.items()}
        layers = {name: scheme for name, scheme in layers.items() if name not in new}
        plain = tuple(skeleton.plain_layers(schemes.keys() - found.keys()))
        new = {name: "readers would take its name for that of a plain layer" for name in layers if name.endswith(plain)}
        new |= {
            name: "servers fuse it with a layer that is plain, or in another scheme"
            for name, scheme in layers.items()
            if any(other in modules and layers.get(other) != scheme for other in readers.joined_with(name))
        }
        if not new:
            return found
