"""Makes a failure on one rank a failure on all, so that none waits for ever."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch.distributed as dist


@contextmanager
def failing_together(group: Any) -> Iterator[None]:
    """The block must use no collective itself."""
    if not (dist.is_available() and dist.is_initialized()):
        yield
        return
    failure: Exception | None = None
    try:
        yield
    except Exception as error:
        failure = error
    messages: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(messages, failure and f"{type(failure).__name__}: {failure}", group)
    if failures := {rank: RuntimeError(message) for rank, message in enumerate(messages) if message}:
        raise failure or _on_rank(*next(iter(failures.items())))


def raise_failure(failures: dict[int, BaseException]) -> NoReturn:
    rank, cause = next(iter(failures.items()))
    raise _on_rank(rank, cause) if dist.is_available() and dist.is_initialized() else cause


def _on_rank(rank: int, cause: BaseException) -> RuntimeError:
    return RuntimeError(f"The checkpoint failed on rank {rank}: {cause}")
