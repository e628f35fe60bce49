"""Functions that choose which modules `quantize_` converts."""

from torch import nn

# Other libraries' linear layers, each as its package and its name, so that none has to be imported.
LINEAR_CLASSES: set[tuple[str, str]] = set()


def is_linear(module: nn.Module, name: str) -> bool:
    classes = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(module).__mro__}
    return isinstance(module, nn.Linear | nn.MultiheadAttention) or not classes.isdisjoint(LINEAR_CLASSES)
