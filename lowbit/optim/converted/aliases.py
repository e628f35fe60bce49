"""State that shares its memory with other state, with the weight or with the gradient.

lowbit stores each tensor of the state on its own. So it notes the aliases after a step, and restores them for the next.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.optim.state import storage
from lowbit.optim.state.spec import ALIASES

_WEIGHT, _GRADIENT = ("<weight>",), ("<gradient>",)
_MARK = "_lowbit_is_aliased"  # on a gradient. State follows only that very tensor, if it is refilled in place

Path = tuple[Any, ...]  # a key of the state, and the indices into any containers under it


def note_aliases(stored: dict[str, Any], state: dict[Any, Any], shown: Tensor | None, param: Tensor | None) -> None:
    """`state` and `shown` are what the class has seen in place of `stored` and `param`."""
    own = dict(_tensors_under((), state))
    tensors = _sources(shown, param) | own
    groups: dict[Any, list[Path]] = {}
    for path, tensor in tensors.items():
        groups.setdefault(_memory_of(compat.local(tensor)), []).append(path)
    found = []
    for paths in (each for each in groups.values() if len(each) > 1):
        source = max(paths, key=lambda path: (tensors[path].is_contiguous(), tensors[path].numel(), -len(path)))
        for path in (each for each in paths if each != source and each in own):
            if view := _view_of(compat.local(tensors[source]), compat.local(tensors[path])):
                found.append((path, source, *view))
    if param is not None and param.grad is not None and any(source == _GRADIENT for _, source, *_ in found):
        vars(param.grad)[_MARK] = True
    if found:
        stored[ALIASES] = found
    else:
        stored.pop(ALIASES, None)


def restore_aliases(stored: dict[str, Any], state: dict[Any, Any], shown: Tensor, param: Tensor) -> None:
    if ALIASES not in stored:
        return
    tensors = _sources(shown, param) | dict(_tensors_under((), state))
    for path, source, shape, strides, offset in stored[ALIASES]:
        base, old = tensors.get(tuple(source)), tensors.get(tuple(path))
        if base is None or old is None or (tuple(source) == _GRADIENT and not getattr(param.grad, _MARK, False)):
            continue
        view = base.detach()
        if shape is not None:
            view = view.as_strided(shape, strides, compat.local(view).storage_offset() + offset)
        _put(state, tuple(path), view)


def _sources(shown: Tensor | None, param: Tensor | None) -> dict[Path, Tensor]:
    """A 16-bit weight is shown in FP32. There `.float()` gives an alias, where the class means a copy."""
    if shown is None or param is None or param.dtype != torch.float32:
        return {}
    return {
        path: x
        for path, x in ((_WEIGHT, shown), (_GRADIENT, shown.grad))
        if storage.is_dense_float(x) and x is not None
    }


def _tensors_under(path: Path, value: Any) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(value, Tensor):
        if storage.is_dense_float(value) and value.dim() and compat.local(value).numel():
            yield path, value
    elif isinstance(value, dict) or type(value) in (list, tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_under((*path, key), item)


def _memory_of(shard: Tensor) -> Any:
    if compat.has_own_dispatch(shard) or shard.device.type not in ("cpu", "cuda"):
        return getattr(shard, "buffer", id(shard))  # a proxy's views share its buffer
    return shard.device, shard.untyped_storage().data_ptr()


def _view_of(base: Tensor, view: Tensor) -> tuple[Any, Any, int] | None:
    """The shape, strides and offset that give `view`, if it lies inside `base`. No shape means that it is all of it."""
    offset = int(view.storage_offset() - base.storage_offset())
    if (view.shape, view.stride(), offset) == (base.shape, base.stride(), 0):
        return None, None, 0
    is_inside = base.is_contiguous() and 0 <= offset <= base.numel() - compat.extent_of(view.shape, view.stride())
    return (tuple(view.shape), view.stride(), offset) if is_inside else None


def _put(container: Any, path: Path, tensor: Tensor) -> Any:
    item = _put(container[path[0]], path[1:], tensor) if path[1:] else tensor
    if isinstance(container, tuple):
        return (*container[: path[0]], item, *container[path[0] + 1 :])
    container[path[0]] = item
    return container
