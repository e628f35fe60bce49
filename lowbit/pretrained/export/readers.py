"""Finds the layers that a folder's readers could not use if they were packed."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Collection
from typing import Any, cast

import torch
from torch import nn
from transformers import PreTrainedModel, quantizers

# vLLM joins each of these into one layer, and so needs all of them in one scheme, or all plain.
_JOINED = (
    *(("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("gate_proj", "up_proj"), ("w1", "w3")),
    *(("q_a_proj", "kv_a_proj_with_mqa"), ("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a")),
)


def unpackable_layers(skeleton: Any, layers: Collection[str], keeps_weight: bool) -> dict[str, str]:
    """By name, with the reason. A packed layer's `weight` is bytes, or without `keeps_weight` is gone."""
    found = dict.fromkeys(_read_by_ancestors(skeleton, layers), "the model's own code reads its weight")
    if not keeps_weight and isinstance(skeleton, PreTrainedModel):
        reason = "the model's initialiser reads its weight, which this layout's readers remove"
        found |= dict.fromkeys(_read_by_initialisers(skeleton, layers), reason)
    in_fp32 = [
        *(skeleton._keep_in_fp32_modules or ()),
        *(getattr(skeleton, "_keep_in_fp32_modules_strict", None) or ()),
    ]
    return found | {x: "the model keeps it in FP32" for x in layers if any(f".{each}." in f".{x}." for each in in_fp32)}


def replaces_modules(skeleton: nn.Module, layout: str) -> bool:
    """For some layouts transformers builds a model of other modules, as for Llama 4's experts."""
    patched = getattr(quantizers.base, "MODULES_TO_PATCH_FOR_QUANTIZATION", {})
    rows = (patched.get(type(each).__name__, {}) for each in skeleton.modules())
    return any(layout in row.get("quantization_methods", ()) for row in rows)


def joined_with(name: str) -> list[str]:
    parent, dot, own = name.rpartition(".")
    return [parent + dot + other for names in _JOINED if own in names for other in names]


def _read_by_ancestors(skeleton: nn.Module, layers: Collection[str]) -> set[str]:
    """Those for which a module around them has code such as `self.wo.weight`, and so does not only call them."""
    found = set()
    for name in layers:
        parts = name.split(".")
        own = next(part for part in reversed(parts) if not part.isdigit())
        for depth in range(len(parts)):
            ancestor = skeleton.get_submodule(".".join(parts[:depth]))
            is_parent = all(part.isdigit() for part in parts[depth + 1 :])
            for path in (path for cls in type(ancestor).__mro__ for path in _weight_reads(cls)):
                inner = [part for part in parts[depth:] if not part.isdigit()]
                if path == ("self", *inner) or (path[-1] == own and path[0] != "self") or (is_parent and not path[1:]):
                    found.add(name)
    return found


@functools.cache
def _weight_reads(cls: type) -> set[tuple[str, ...]]:
    """The attributes that lead to each `.weight` in the class's methods, apart from those that set a model up."""
    if not issubclass(cls, nn.Module) or cls in (nn.Module, PreTrainedModel):
        return set()
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    except (OSError, TypeError, SyntaxError):
        return set()
    methods = [x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef) and not _sets_up(x.name)]
    reads = [x for method in methods for x in ast.walk(method) if isinstance(x, ast.Attribute) and x.attr == "weight"]
    return {path for read in reads if (path := _path_of(read.value)) and path != ("self",)}


def _sets_up(method: str) -> bool:
    return any(word in method for word in ("init", "reset", "resize", "tie", "weight_norm", "embeddings", "prune"))


def _path_of(node: ast.expr) -> tuple[str, ...]:
    match node:
        case ast.Attribute():
            return (*_path_of(node.value), node.attr)
        case ast.Subscript():
            return _path_of(node.value)
    return (node.id,) if isinstance(node, ast.Name) else ()


def _read_by_initialisers(skeleton: Any, layers: Collection[str]) -> set[str]:
    """`from_pretrained` runs them on a loaded model too, and they fail where a weight is gone."""
    names = {skeleton.get_submodule(name): name for name in layers}
    removed, found = {layer: layer.weight for layer in names}, set()

    def visit(module: nn.Module, model: Any) -> None:
        model = module if isinstance(module, PreTrainedModel) else model
        for child in module.children():
            visit(child, model)
        while missed := _missed_weight(model, module, removed):
            found.add(names[missed])
            missed.weight = removed.pop(missed)

    for layer in names:
        del layer.weight
    try:
        with torch.device("meta"):
            visit(skeleton, skeleton)
    finally:
        for layer, weight in removed.items():
            layer.weight = weight
    return found


def _missed_weight(model: Any, module: nn.Module, removed: Collection[nn.Module]) -> nn.Module | None:
    try:
        model._init_weights(module)
    except AttributeError as error:
        if error.name != "weight" or error.obj not in removed:
            raise
        return cast(nn.Module, error.obj)
    return None
