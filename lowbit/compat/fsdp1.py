"""`FullyShardedDataParallel`, which flattens parameters, and marks those that it has with a private attribute."""

from collections.abc import Callable

from torch import Tensor

_MARK = "_fsdp_flattened"


def is_flattened_by_fsdp1(param: Tensor) -> bool:
    return bool(vars(param).get(_MARK))


def on_fsdp1_inspection(cls: type, notice: Callable[[], None]) -> None:
    """FSDP1 reads the mark before it moves, broadcasts or flattens a parameter. No operator runs that early."""

    class Mark:
        def __get__(self, tensor: Tensor | None, owner: type | None = None) -> bool:
            notice()
            raise AttributeError(_MARK)  # Prodigy takes any parameter that has it for a sharded one

    setattr(cls, _MARK, Mark())
