"""The GPU back end: one pass over memory, with many tensors to a launch and no wait for the device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowbit.kernels import trial
from lowbit.kernels.job import Header, Job, address_item, entry_items
from lowbit.kernels.program import Program
from lowbit.kernels.triton.compiler import IS_INTERPRETED, entry_writer, kernel_for, launcher, options_for
from lowbit.kernels.triton.source import ALIGNMENT, Variant, tile_count
from lowbit.notices import warn_once

# A kernel instance has to search the table for its job. That is not worth it for a tensor this large.
_OWN_LAUNCH_SIZE = 1 << 24

_verdicts: dict[tuple[Program, Variant, torch.device], bool] = {}


def launch(program: Program, job: Job, addresses: Sequence[int]) -> bool:
    entry, device = job.entry(addresses), job.device
    variant = Variant(_is_aligned(program, entry), has_table=False)
    if not _passes_trial(program, variant, device):
        return False
    _launch_alone(program, variant, device, entry, _upload_scalars(job.scalars, device))
    return True


def bind(program: Program, device: torch.device, table: np.ndarray) -> Callable[[Any], None] | None:
    batches: dict[Variant, list[list[int]]] = {}
    for entry in table.tolist():
        header = Header._make(entry[: len(Header._fields)])
        has_table = len(table) > 1 and header.rows * header.columns < _OWN_LAUNCH_SIZE
        batches.setdefault(Variant(_is_aligned(program, entry), has_table), []).append(entry)
    if not all(_passes_trial(program, variant, device) for variant in batches):
        return None
    launches = [each for variant, entries in batches.items() for each in _launches(program, variant, device, entries)]

    def run(scalars: Any) -> None:
        on_device = _upload_scalars(scalars, device)
        for each in launches:
            each(on_device)

    return run


def _launches(program: Program, variant: Variant, device: torch.device, entries: list[list[int]]) -> list[Any]:
    if variant.has_table:
        return [_TableLaunch(program, variant, device, entries)]
    return [functools.partial(_launch_alone, program, variant, device, entry) for entry in entries]


def _launch_alone(
    program: Program, variant: Variant, device: torch.device, entry: list[int], scalars: Tensor | None
) -> None:
    """The entry travels in the kernel's arguments, so nothing is allocated or uploaded for it."""
    _launcher(program, variant, device)(tile_count(program, entry), _address(scalars), *entry)


class _TableLaunch:
    def __init__(self, program: Program, variant: Variant, device: torch.device, entries: list[list[int]]) -> None:
        self._device, self._launch = device, _launcher(program, variant, device)
        self._entries: list[list[int]] = []
        self._tiles = 0
        for entry in entries:
            self._entries.append([*entry, self._tiles])
            self._tiles += tile_count(program, entry)
        # Loading a kernel is not allowed while a CUDA graph is being captured, so this one is loaded beforehand.
        self._write_entry = _entry_launcher(len(self._entries[0]), device)
        self._table: Tensor | None = None

    def __call__(self, scalars: Tensor | None) -> None:
        if _is_capturing(self._device):  # the graph outlives this object, so it fills a table of its own
            table = torch.empty(len(self._entries), len(self._entries[0]), dtype=torch.int64, device=self._device)
            for row, entry in zip(table, self._entries):
                self._write_entry(1, row.data_ptr(), *entry)
        elif self._table is None:
            table = self._table = _upload(torch.from_numpy(np.array(self._entries, np.int64)), self._device)
        else:
            table = self._table
        self._launch(self._tiles, _address(scalars), table.data_ptr(), len(self._entries))


@functools.cache
def _launcher(program: Program, variant: Variant, device: torch.device) -> Callable[..., None]:
    return launcher(kernel_for(program, variant), device, options_for(program))


@functools.cache
def _entry_launcher(size: int, device: torch.device) -> Callable[..., None]:
    return launcher(entry_writer(size), device, {})


def _passes_trial(program: Program, variant: Variant, device: torch.device) -> bool:
    """Try each kernel on each device once, against the reference, before it touches real weights."""
    verdict = _verdicts.get((program, variant, device))
    if verdict is None:
        if _is_capturing(device):
            raise RuntimeError("lowbit checks its kernels on first use. Take one step before you capture a CUDA graph.")
        problem = _problem_with(program, variant, device)
        verdict = _verdicts[program, variant, device] = problem is None
        if problem:
            warn_once(
                f"One of lowbit's Triton kernels {problem} on {device}. Plain PyTorch takes its place, and is "
                "much slower. Please report this, with the output of `python -m lowbit`."
            )
    return verdict


def _problem_with(program: Program, variant: Variant, device: torch.device) -> str | None:
    def launch_all(jobs: list[Job]) -> None:
        count = len(program.scalar_names)
        entries = [job.entry([each.data_ptr() for each in job.buffers], n * count) for n, job in enumerate(jobs)]
        scalars = _upload_scalars(np.array([job.scalars for job in jobs], np.float32), device)
        for each in _launches(program, variant, device, entries):
            each(scalars)

    layouts = trial.ALIGNED_LAYOUTS if variant.is_aligned else trial.RAGGED_LAYOUTS
    try:
        return None if trial.agrees_with_reference(launch_all, program, device, layouts) else "gives wrong results"
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:
        return f"does not compile or run ({type(error).__name__}: {error})"


def _is_aligned(program: Program, entry: list[int]) -> bool:
    remainders = 0
    for position in _aligned_items(program):
        remainders |= entry[position] % ALIGNMENT
    return not remainders


@functools.cache
def _aligned_items(program: Program) -> list[int]:
    return [entry_items(program).index(name) for name in ("columns", *map(address_item, program.element_buffers))]


def _upload_scalars(values: Any, device: torch.device) -> Tensor | None:
    if isinstance(values, Tensor):
        return values
    if not len(values):
        return None
    if _is_capturing(device):
        raise RuntimeError("A CUDA graph would repeat this very step. Build the optimizer with capturable=True.")
    return _upload(torch.from_numpy(np.array(values, np.float32)), device)


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory the copy is queued, and PyTorch keeps that memory until it is done."""
    if device.type == "cpu" or not tensor.numel():
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda" or IS_INTERPRETED:
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
