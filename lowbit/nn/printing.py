"""Makes `print(model)` show each quantized weight's format."""

import weakref
from typing import Any

from torch import nn

from lowbit import compat
from lowbit.tensor import QuantizedWeight


class Description:
    """A module's `extra_repr`. It holds the module weakly, as a cycle would keep the weights until a collection."""

    def __init__(self, module: nn.Module | None) -> None:
        self._module = None if module is None else weakref.ref(module)

    def __call__(self) -> str:
        if (module := self._module() if self._module else None) is None:  # this is a shallow copy of one that is gone
            return ""
        shards = {name: compat.local(param) for name, param in module.named_parameters(recurse=False)}
        weights = {name: shard for name, shard in shards.items() if isinstance(shard, QuantizedWeight)}
        formats = (f"{name}={x.format}(block_size={x.block_size!r})" for name, x in weights.items())
        return ", ".join(filter(None, [type(module).extra_repr(module), *formats]))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles of whole models name this class."""
        return Description, (self._module() if self._module else None,)


def update_description(module: nn.Module) -> None:
    if isinstance(vars(module).get("extra_repr"), Description):
        del vars(module)["extra_repr"]
    if any(isinstance(compat.local(param), QuantizedWeight) for param in module.parameters(recurse=False)):
        vars(module).setdefault("extra_repr", Description(module))
