"""`FullyShardedDataParallel`, which flattens parameters, and marks those that it has with a private attribute."""

from collections.abc import Callable

from torch import Tensor

_MARK = "_fsdp_flattened"


def is_flattened_by_fsdp1(param: Tensor) -> bool:
    return bool(vars(param).get(_MARK))


def on_fsdp1_inspection(cls: type, notice: Callable[[], None]) -> None:
    """Before it flattens a parameter, FSDP1 asks whether it is flat already. Nothing else reads that attribute."""
    cls._is_flat_param = property(lambda _: notice())  # type: ignore[attr-defined]
