"""Jobs that are prepared once and launched together at every step."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from lowbit import compat
from lowbit.formats.codec import Encoding
from lowbit.kernels.backends import Backend, Scalars
from lowbit.kernels.job import Job, Operand, address_item, buffers_of, entry_items
from lowbit.kernels.program import Program

Columns = Mapping[str, Sequence[Any]]  # for each operand's name, its tensor or `Packed` in every job

_FORM = operator.attrgetter("form")
_BUFFERS = operator.attrgetter("buffers")


class BoundJobs:
    """A table of jobs with one program, on one device.

    It holds addresses and no tensor, so it keeps no memory alive. The price is that `follow` has to confirm the
    addresses before each launch. That runs for every tensor in every step, so its loops are all inside `map`.
    """

    def __init__(self, program: Program, jobs: Sequence[Job], columns: Columns, backend: Backend) -> None:
        self._program, self._backend, self._device = program, backend, jobs[0].device
        self._packed = [name for name, storage in program.storages.items() if isinstance(storage, Encoding)]
        self._forms, buffers = self._forms_of(columns), self._buffers_of(columns, program.storages)
        self._written = [name for name in program.storages if name in program.written_operands]
        self._written_addresses = self._addresses_of(columns, self._written)
        self._inputs = [name for name in program.storages if name not in program.written_operands]
        self._plain = [name for name in program.storages if name not in self._packed]
        self._has_same_metadata = {name: compat.metadata_guard(tensors) for name, tensors in buffers.items()}
        self._addresses = {name: list(map(Tensor.data_ptr, tensors)) for name, tensors in buffers.items()}
        self._sizes = {name: [tensor.nbytes for tensor in tensors] for name, tensors in buffers.items()}
        self._places = {name: entry_items(program).index(address_item(name)) for name in buffers}
        entries = [
            job.entry(addresses, number * len(program.scalar_names))
            for number, (job, addresses) in enumerate(zip(jobs, zip(*self._addresses.values())))
        ]
        self._table = np.array(entries, np.int64)
        self._launch = backend.bind(program, self._device, self._table)

    @property
    def can_run(self) -> bool:
        """False if the back end has rejected its own kernel."""
        return self._launch is not None

    def follow(self, columns: Columns) -> bool:
        """Whether the table suits these operands. Inputs that have only moved, as gradients do, are patched in."""
        if self._forms_of(columns) != self._forms:
            return False
        # A `Packed` has checked its own buffers. A written operand that has moved may overlap another job's.
        if not all(self._has_same_metadata[name](*columns[name]) for name in self._plain):
            return False
        if self._addresses_of(columns, self._written) != self._written_addresses:
            return False
        has_moved = False
        for name, tensors in self._buffers_of(columns, self._inputs).items():
            addresses = list(map(Tensor.data_ptr, tensors))
            if addresses != self._addresses[name]:
                if not self._has_same_metadata[name](*tensors) or not compat.all_fit(tensors, self._sizes[name]):
                    return False
                self._addresses[name], has_moved = addresses, True
                self._table[:, self._places[name]] = addresses
        if has_moved and self._backend.name != "cpu":  # a CPU's kernel reads the table itself
            self._launch = self._backend.bind(self._program, self._device, self._table)
        return self.can_run

    def run(self, scalars: Scalars) -> None:
        assert self._launch is not None
        self._launch(scalars)

    def _forms_of(self, columns: Columns) -> list[Any]:
        return list(map(_FORM, chain.from_iterable(map(columns.__getitem__, self._packed))))

    def _addresses_of(self, columns: Columns, names: list[str]) -> list[int]:
        tensors = list[Tensor]()
        for name in names:
            tensors += chain.from_iterable(map(_BUFFERS, columns[name])) if name in self._packed else columns[name]
        return list(map(Tensor.data_ptr, tensors))

    def _buffers_of(self, columns: Columns, names: Iterable[str]) -> dict[str, Sequence[Tensor]]:
        buffers: dict[str, Sequence[Tensor]] = {}
        for name in names:
            if isinstance(storage := self._program.storages[name], Encoding):
                own = [f"{name}.{each}" for each in storage.codec.buffer_names]
                buffers.update(zip(own, zip(*map(_BUFFERS, columns[name]))))
            else:
                buffers[name] = columns[name]
        return buffers


def overlapping(program: Program, jobs: Sequence[Job]) -> set[int]:
    """The numbers of the jobs that write memory which another one writes. They must not run side by side."""

    def written(job: Job) -> list[Operand]:
        return [job.operands[name] for name in program.written_operands]

    extents = sorted(
        (buffer.data_ptr(), buffer.nbytes, number)
        for number, job in enumerate(jobs)
        for operand in written(job)
        for buffer in buffers_of(operand)
    )
    found, reached, owner = set(), 0, 0
    for start, size, number in extents:
        if start < reached:
            found |= {number, owner}
        if start + size > reached:
            reached, owner = start + size, number
    return found
