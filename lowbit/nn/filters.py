"""Functions that choose which modules `quantize_` converts."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import nn

__all__ = ["matrices"]

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_ROUTER_NAMES = ("gate", "router", "gating", "shared_expert_gate", "wg")
_sensitive_modules: ContextVar[frozenset[nn.Module]] = ContextVar("lowbit_sensitive_modules", default=frozenset())

# Other libraries' layers that compute `x @ weight + bias`, each as its package and its name, so that none is imported.
TRANSPOSED_LINEARS: set[tuple[str, str]] = set()


def is_linear(module: nn.Module, name: str) -> bool:
    return isinstance(module, nn.Linear | nn.MultiheadAttention) or any(map(is_transposed_linear, type(module).__mro__))


def is_transposed_linear(cls: type) -> bool:
    return (cls.__module__.partition(".")[0], cls.__name__) in TRANSPOSED_LINEARS


def matrices(module: nn.Module, name: str) -> bool:
    """A `filter_fn` for `quantize_` that chooses linear layers, fused experts and convolutions.

    It leaves out embeddings, a head that is tied to one, and the routers of experts. Rounding those costs most.

    Args:
        module: One of the model's modules.
        name: Its name in the model.

    Example:
        >>> lowbit.quantize_(model, "int12", lowbit.filters.matrices)[0].weight.format
        'int12'
    """
    if module in _sensitive_modules.get() or isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return False
    holds_experts = "expert" in f"{name} {type(module).__name__}".lower()
    return is_linear(module, name) or isinstance(module, _CONVOLUTIONS) or holds_experts


@contextmanager
def looking_at(model: nn.Module) -> Iterator[None]:
    """A filter is given one module at a time, but ties and routers can be seen only from the whole model."""
    modules = list(model.modules())
    tables = {each.weight for each in modules if isinstance(each, nn.Embedding | nn.EmbeddingBag)}
    sensitive = {each for each in modules if not tables.isdisjoint(each.parameters(recurse=False))}
    sensitive |= {part for each in modules for router in _routers_in(each) for part in router.modules()}
    token = _sensitive_modules.set(frozenset(sensitive))
    try:
        yield
    finally:
        _sensitive_modules.reset(token)


def _routers_in(module: nn.Module) -> list[nn.Module]:
    """Some dense MLPs have a "gate" too, so that name counts only beside experts."""
    children = dict(module.named_children())
    has_experts = any("expert" in name for name in children)
    return [
        child
        for name, child in children.items()
        if type(child).__name__.endswith(("Router", "Gating")) or (has_experts and name in _ROUTER_NAMES)
    ]
