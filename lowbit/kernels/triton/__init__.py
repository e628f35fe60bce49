"""The GPU back end: one pass over memory, with many tensors to a launch and no wait for the device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.layout import Layout
from lowbit.kernels import trial
from lowbit.kernels.job import Job
from lowbit.kernels.program import Program
from lowbit.kernels.triton import jit
from lowbit.kernels.triton.dialects import Dialect
from lowbit.kernels.triton.product import product_launch as product_launch
from lowbit.kernels.triton.tiling import ALIGNMENT, Rows, Tiling, Variant, rows_of, tiling_of
from lowbit.notices import warn_once

_MOST_GRID_ROWS = 65535

obstacle = jit.obstacle


class _Kernel(NamedTuple):
    """Compiled, and loaded on its device."""

    tiling: Tiling
    variant: Variant
    device: torch.device
    launch: Callable[..., None]


_kernels: dict[tuple[Program, Variant, torch.device], _Kernel | None] = {}  # None for one that failed its trial


def launch(program: Program, job: Job, addresses: Sequence[int]) -> bool:
    entry, device = job.entry(addresses), job.device
    kernel = _kernel(program, Variant(rows_of(program, entry), has_table=False), device)
    if kernel:
        _launch_alone(kernel, entry, _upload_scalars(job.scalars, device))
    return kernel is not None


def prepare(program: Program, layout: Layout, device: torch.device) -> Callable[[list[int]], bool]:
    header = Job(layout, {}).entry([])

    def run(addresses: list[int]) -> bool:
        entry = header + addresses
        if kernel := _kernel(program, Variant(rows_of(program, entry), has_table=False), device):
            _launch_alone(kernel, entry, None)
        return kernel is not None

    return run


def bind(program: Program, device: torch.device, table: np.ndarray) -> Callable[[Any], None] | None:
    batches: dict[Variant, list[list[int]]] = {}
    for entry in table.tolist():
        batches.setdefault(Variant(rows_of(program, entry), len(table) > 1), []).append(entry)
    launches = []
    for variant, entries in batches.items():
        if not (kernel := _kernel(program, variant, device)):
            return None
        launches += _launches(kernel, entries)

    def run(scalars: Any) -> None:
        on_device = _upload_scalars(scalars, device)
        for each in launches:
            each(on_device)

    return run


def _launches(kernel: _Kernel, entries: list[list[int]]) -> list[Any]:
    if kernel.variant.has_table:
        return [_TableLaunch(kernel, entries)]
    return [functools.partial(_launch_alone, kernel, entry) for entry in entries]


def _launch_alone(kernel: _Kernel, entry: list[int], scalars: Tensor | None) -> None:
    """The entry travels in the kernel's arguments, so nothing is allocated or uploaded for it."""
    kernel.launch((kernel.tiling.count(entry), 1, 1), _address(scalars), *entry)


class _TableLaunch:
    def __init__(self, kernel: _Kernel, entries: list[list[int]]) -> None:
        tiling, _, self._device, self._launch = kernel
        self._entries = sorted(entries, key=tiling.count, reverse=True)
        self._grids = _grids(list(map(tiling.count, self._entries)))
        # Loading a kernel is not allowed while a CUDA graph is being captured, so this one is loaded beforehand.
        self._write_entry = _entry_launcher(len(self._entries[0]), self._device)
        self._table: Tensor | None = None

    def __call__(self, scalars: Tensor | None) -> None:
        if _is_capturing(self._device):  # the graph outlives this object, so it fills a table of its own
            table = torch.empty(len(self._entries), len(self._entries[0]), dtype=torch.int64, device=self._device)
            for row, entry in zip(table, self._entries):
                self._write_entry((1, 1, 1), row.data_ptr(), *entry)
        elif self._table is None:
            table = self._table = _upload(torch.from_numpy(np.array(self._entries, np.int64)), self._device)
        else:
            table = self._table
        address = table.data_ptr()
        for tiles, jobs in self._grids:
            self._launch((tiles, jobs, 1), _address(scalars), address)
            address += jobs * table.stride(0) * table.itemsize


def _grids(falling_counts: list[int]) -> list[list[int]]:
    """The tiles and the jobs of each launch. Jobs of about one size share it, so that few instances are idle."""
    grids: list[list[int]] = []
    for count in falling_counts:
        if grids and grids[-1][0] - count <= max(grids[-1][0] // 8, 32) and grids[-1][1] < _MOST_GRID_ROWS:
            grids[-1][1] += 1
        else:
            grids.append([count, 1])
    return grids


@functools.cache
def _entry_launcher(size: int, device: torch.device) -> Callable[..., None]:
    with jit.COMPILING:
        return jit.launcher(jit.entry_writer(size), device, {})


def _kernel(program: Program, variant: Variant, device: torch.device) -> _Kernel | None:
    key = program, variant, device
    if key not in _kernels:
        if _is_capturing(device):
            raise RuntimeError("lowbit checks its kernels on first use. Take one step before you capture a CUDA graph.")
        with jit.COMPILING:
            if key not in _kernels:
                _kernels[key] = _first_sound_kernel(*key)
    return _kernels[key]


def _first_sound_kernel(program: Program, variant: Variant, device: torch.device) -> _Kernel | None:
    """Try each kernel on each device once, against the reference, before it touches real weights."""
    dialects = jit.dialects_on(device)
    for dialect in dialects:
        outcome = _tried(program, variant, device, dialect)
        if isinstance(outcome, _Kernel):
            return outcome
        substitute = "Plain PyTorch takes its place, and is much" if dialect is dialects[-1] else "The next one is"
        warn_once(
            f"One of lowbit's Triton kernels ({dialect.name}) {outcome} on {device}. {substitute} slower. "
            "Please report this, with the output of `python -m lowbit`."
        )
    return None


def _tried(program: Program, variant: Variant, device: torch.device, dialect: Dialect) -> _Kernel | str:
    """The kernel, or what is wrong with it."""

    def launch_all(jobs: list[Job]) -> None:
        count = len(program.scalar_names)
        entries = [job.entry([each.data_ptr() for each in job.buffers], n * count) for n, job in enumerate(jobs)]
        scalars = _upload_scalars(np.array([job.scalars for job in jobs], np.float32), device)
        for each in _launches(kernel, entries):
            each(scalars)

    tiling = tiling_of(program, dialect)
    layouts = trial.layouts_for(
        {Rows.WHOLE: tiling.block, Rows.ALIGNED: ALIGNMENT, Rows.RAGGED: 1}[variant.rows], tiling.size
    )
    try:
        source, options = (
            jit.kernel_for(program, variant, dialect),
            jit.options_for(program, variant, dialect),
        )
        kernel = _Kernel(tiling, variant, device, jit.launcher(source, device, options))
        return kernel if trial.agrees_with_reference(launch_all, program, device, layouts) else "gives wrong results"
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:
        return f"does not compile or run ({type(error).__name__}: {error})"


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
    return not jit.IS_INTERPRETED and compat.is_capturing(device)
