"""Functions that choose which modules `quantize_` converts."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from lowbit.compat import ADAPTER_NAMES, TRANSPOSED_EXPERTS, TRANSPOSED_LINEARS, output_embeddings

__all__ = ["matrices"]

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_ROUTER_NAMES = ("gate", "router", "gating", "shared_expert_gate", "wg")
_HEAD_NAMES = ("lm_head", "classifier", "score", "qa_outputs")
_LAST_HEAD_NAMES = ("head", "heads", "fc", "output")  # inner layers have these names too
_sensitive_modules: ContextVar[frozenset[nn.Module]] = ContextVar("lowbit_sensitive_modules", default=frozenset())


def is_linear(module: nn.Module, name: str) -> bool:
    return isinstance(module, nn.Linear | nn.MultiheadAttention) or any(map(is_transposed_linear, type(module).__mro__))


def is_transposed_linear(cls: type) -> bool:
    return (cls.__module__.partition(".")[0], cls.__name__) in TRANSPOSED_LINEARS


def has_inputs_first(module: nn.Module) -> bool:
    """Whether its weights are (inputs, outputs), as in GPT-2's linear layers and gpt-oss's experts."""
    is_known = is_transposed_linear(type(module)) or type(module).__name__ in TRANSPOSED_EXPERTS
    return is_known or bool(getattr(module, "is_transposed", False))


def matrices(module: nn.Module, name: str) -> bool:
    """The default `filter_fn` of `quantize_`. It chooses linear layers, fused experts and convolutions.

    It leaves out embeddings, a head that is tied to one, the routers of experts and adapters. For formats of 8 bits
    or fewer, it leaves out every output head and classifier head. Rounding those costs most.

    Args:
        module: One of the model's modules.
        name: Its name in the model.

    Example:
        >>> def all_but_the_first(module, name):
        ...     return name != "0" and lowbit.filters.matrices(module, name)
        >>> type(lowbit.quantize_(model, "int8", all_but_the_first)[0].weight).__name__
        'Parameter'
    """
    if module in _sensitive_modules.get() or isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return False
    if not ADAPTER_NAMES.isdisjoint(name.split(".")):
        return False
    holds_experts = "expert" in f"{name} {type(module).__name__}".lower()
    return is_linear(module, name) or isinstance(module, _CONVOLUTIONS) or holds_experts


@contextmanager
def looking_at(model: nn.Module, bits: int) -> Iterator[None]:
    """A filter is given one module at a time, but ties, heads and routers can be seen only from the whole model."""
    modules = list(model.modules())
    tables = {each.weight for each in modules if isinstance(each, nn.Embedding | nn.EmbeddingBag)}
    sensitive = {each for each in modules if not tables.isdisjoint(each.parameters(recurse=False))}
    sensitive |= {part for each in modules for router in _routers_in(each) for part in router.modules()}
    if bits <= 8:
        sensitive |= {part for head in heads_of(model) for part in head.modules()}
    token = _sensitive_modules.set(frozenset(sensitive))
    try:
        yield
    finally:
        _sensitive_modules.reset(token)


def reasons_to_leave_plain(model: nn.Module) -> dict[Tensor, str]:
    """For each parameter, why `quantize_` would have left it plain."""
    modules, reasons = dict(model.named_modules()), dict[Tensor, str]()
    kinds: dict[str, list[nn.Module]] = {
        "as it is an output head": heads_of(model),
        "as it routes tokens to experts": [router for each in modules.values() for router in _routers_in(each)],
        "as it is an embedding": [
            each for each in modules.values() if isinstance(each, nn.Embedding | nn.EmbeddingBag)
        ],
        "as it is an adapter's": [each for name, each in modules.items() if name.rpartition(".")[2] in ADAPTER_NAMES],
    }
    for reason, owners in kinds.items():
        reasons |= {param: reason for owner in owners for param in owner.parameters()}
    usual = {param: "as it is no matrix" if param.dim() < 2 else None for param in model.parameters()}
    return {param: reason or reasons.get(param, "as quantize_ did not choose it") for param, reason in usual.items()}


def heads_of(model: nn.Module) -> list[nn.Module]:
    heads = [module for name, module in model.named_modules() if name.rpartition(".")[2] in _HEAD_NAMES]
    heads += [head for module in model.modules() if (head := output_embeddings(module)) is not None]
    children = [(name, child) for name, child in model.named_children() if next(child.parameters(), None) is not None]
    return heads + [child for name, child in children[1:][-1:] if name in _LAST_HEAD_NAMES]


def _routers_in(module: nn.Module) -> list[nn.Module]:
    """Some dense MLPs have a "gate" too, so that name counts only beside experts."""
    children = dict(module.named_children())
    has_experts = any("expert" in name for name in children)
    return [
        child
        for name, child in children.items()
        if type(child).__name__.endswith(("Router", "Gating")) or (has_experts and name in _ROUTER_NAMES)
    ]


def own_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """Under a parametrization, that is the largest tensor that the weight is computed from. A gain stays plain."""
    if isinstance(module, parametrize.ParametrizationList):
        return {}
    own = dict(module.named_parameters(recurse=False))
    weights = {name: x for name, x in own.items() if not (name.endswith("_g") and f"{name[:-2]}_v" in own)}
    parametrized: Any = module.parametrizations if parametrize.is_parametrized(module) else {}
    for name, originals in parametrized.items():
        if params := list(originals.parameters(recurse=False)):
            weights[name] = max(reversed(params), key=Tensor.numel)
    return weights
