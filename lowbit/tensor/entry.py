"""A quantized weight as `state_dict()` gives it, to every caller alike."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.tensor import pickling
from lowbit.tensor.weight import QuantizedWeight

# Entries of one weight share their decoded values, so that a saver sees a tie. The key is the payload's id.
_decoded: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


@compat.as_parameter_becomes(QuantizedWeight)
class StateDictEntry(QuantizedWeight):
    """An alias of a weight. Pickles store it packed, and a saver that reads its memory finds the exact values there."""

    _memory: Tensor | None = None  # on the CPU, where it costs nothing until it is written

    __torch_function__ = compat.NO_TORCH_FUNCTION
    __tensor_flatten__ = compat.ABSENT  # or savers would plan their files by the packed sizes

    def _reserved(self) -> Tensor:
        if self._memory is None:
            known = _decoded.get(id(self._payload))
            if known is None or known.dtype != self.dtype:
                known = torch.empty(self._payload.packed.layout.numel, dtype=self.dtype, device="cpu")
            self._memory = _decoded[id(self._payload)] = known
        return self._memory.as_strided(self.shape, self.stride(), self.storage_offset())

    def _in_memory(self) -> Tensor:
        return self._reserved() if self.is_meta else compat.copy_across(self._reserved(), self._exact())

    def data_ptr(self) -> int:
        return 0 if self.is_meta or compat.is_within(compat.Need.SAME_FORMAT) else self._in_memory().data_ptr()

    def untyped_storage(self) -> Any:
        return (self._reserved() if compat.is_within(compat.Need.ADDRESS_ONLY) else self._in_memory()).untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, since a write to it would not reach the weight."""
        array = self._exact().to("cpu", self.dtype).numpy()
        array.flags.writeable = False
        return array

    def __reduce_ex__(self, protocol: Any) -> Any:
        return pickling.rebuild, (pickling.fields_of(self) | {pickling.ENTRY: True},)


class ShardEntry(StateDictEntry):
    """One inside a DTensor, whose operators would drop a `MarkedTensor`'s class. So its results are entries too."""


pickling.CLASSES[pickling.ENTRY] = StateDictEntry
