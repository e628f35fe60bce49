"""The collectives of saving and loading. They also work in a single process, and no failure leaves a rank waiting."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist


class Ranks:
    def __init__(self, group: Any, is_alone: bool = False) -> None:
        self._group = group
        self.is_distributed = not is_alone and dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank(group) if self.is_distributed else 0
        if self.rank < 0:
            raise ValueError("This rank is not in the process_group. Call this only on the ranks that are.")
        self.count = dist.get_world_size(group) if self.is_distributed else 1
        self._first = 0 if group is None or not self.is_distributed else dist.get_global_rank(group, 0)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises on one rank, raise on all. The block must use no collective itself."""
        try:
            yield
        except BaseException as error:
            # As text, since an exception may not survive pickling.
            self._exchange("".join(traceback.format_exception_only(error)).strip())
            raise
        for rank, failure in enumerate(self._exchange(None)):
            if failure:
                raise RuntimeError(f"The checkpoint failed on rank {rank}: {failure}")

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0, and an empty list elsewhere."""
        values = [value] * self.count if self.rank == 0 else []
        if self.count > 1:
            dist.gather_object(value, values or None, self._first, self._group)
        return values

    def scatter(self, values: list[Any]) -> Any:
        """This rank's item of rank 0's list."""
        own = values[:1] or [None]
        if self.count > 1:
            dist.scatter_object_list(own, values if self.rank == 0 else None, self._first, self._group)
        return own[0]

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value."""
        values = [value]
        if self.count > 1:
            dist.broadcast_object_list(values, self._first, self._group)
        return values[0]

    def _exchange(self, failure: str | None) -> list[str | None]:
        failures = [failure] * self.count
        if self.count > 1:
            dist.all_gather_object(failures, failure, self._group)
        return failures
