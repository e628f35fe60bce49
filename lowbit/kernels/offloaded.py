"""Runs jobs on a GPU whose state is in pinned host memory.

State passes through a few buffers on the device, a large piece at a time. Uploads and downloads have a stream each,
so while the kernel works on one piece, the next arrives and the last leaves.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.layout import BLOCK_SIZES, ceil_div
from lowbit.kernels.job import Job, Operand, buffers_of
from lowbit.kernels.packed import Packed
from lowbit.kernels.program import Program
from lowbit.kernels.staging import part_of

PIECE_BYTES = 1 << 25
_SLOTS = 3
_ALIGNMENT = 256


def is_pinned_for(buffer: Tensor, device: torch.device) -> bool:
    return device.type == "cuda" and buffer.is_cpu and buffer.is_pinned()


def can_stream(job: Job) -> bool:
    if not (job.is_offloaded and job.layout.numel and all(map(compat.is_plain_memory, job.buffers))):
        return False
    on_host = [is_pinned_for(buffer, job.device) for buffer in job.buffers]
    return any(on_host) and all(is_pinned or x.device == job.device for x, is_pinned in zip(job.buffers, on_host))


@torch.no_grad()
def run_streamed(program: Program, jobs: Sequence[Job], launch: Callable[[Job], object]) -> None:
    """Later work on the current stream sees the results. The host has to wait for that stream before it reads them."""
    device, pieces = jobs[0].device, [piece for job in jobs for piece in _pieces(job)]
    current, (up, down) = torch.cuda.current_stream(device), _streams(device)
    size = max(sum(map(_padded_size, _host_buffers(piece))) for piece in pieces)
    slots = torch.empty(min(_SLOTS, len(pieces)), size, dtype=torch.uint8, device=device)
    downloads: list[Any] = []
    up.wait_stream(current)  # which may still use the slots' memory, or write the state
    try:
        for number, piece in enumerate(pieces):
            copies = _copies_in(slots[number % _SLOTS], piece)
            if number >= _SLOTS:
                up.wait_event(downloads[number - _SLOTS])
            with torch.cuda.stream(up):
                for name, copy in copies.items():
                    _copy(copy, piece.operands[name])
            current.wait_stream(up)
            launch(piece._replace(operands={**piece.operands, **copies}, is_offloaded=False))
            down.wait_stream(current)
            with torch.cuda.stream(down):
                for name in copies.keys() & program.written_operands:
                    _copy(piece.operands[name], copies[name])
            downloads.append(down.record_event())
    finally:  # the allocator may reuse the slots for the current stream
        current.wait_stream(up)
        current.wait_stream(down)


@functools.cache
def _streams(device: torch.device) -> tuple[Any, Any]:
    return torch.cuda.Stream(device), torch.cuda.Stream(device)


def _pieces(job: Job) -> Iterator[Job]:
    layout, multiple = job.layout, BLOCK_SIZES[-1]
    elements = PIECE_BYTES * layout.numel // sum(buffer.nbytes for buffer in _host_buffers(job))
    for region in layout.regions(max(elements // multiple, 1) * multiple):
        operands: Any = {name: part_of(x, layout, region) for name, x in job.operands.items()}
        yield job._replace(layout=region.layout, operands=operands, noise=job.noise.within(layout, region))


def _host_operands(job: Job) -> dict[str, Operand]:
    """Of a weight, only the last buffer is there, which is its residual."""
    return {name: x for name, x in job.operands.items() if is_pinned_for(buffers_of(x)[-1], job.device)}


def _host_buffers(job: Job) -> list[Tensor]:
    return [buffer for buffer in job.buffers if is_pinned_for(buffer, job.device)]


def _padded_size(buffer: Tensor) -> int:
    return ceil_div(buffer.nbytes, _ALIGNMENT) * _ALIGNMENT


def _copies_in(slot: Tensor, job: Job) -> dict[str, Operand]:
    """Room in the slot for each operand that is on the host."""
    used = 0

    def room_for(buffer: Tensor) -> Tensor:
        nonlocal used
        if not is_pinned_for(buffer, job.device):
            return buffer
        start, used = used, used + _padded_size(buffer)
        return slot[start : start + buffer.nbytes].view(buffer.dtype).view(buffer.shape)

    return {name: x.map(room_for) if isinstance(x, Packed) else room_for(x) for name, x in _host_operands(job).items()}


def _copy(target: Operand, source: Operand) -> None:
    for own, other in zip(buffers_of(target), buffers_of(source)):
        if own is not other:
            own.copy_(other, non_blocking=True)
