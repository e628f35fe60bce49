"""The back end for any device: evaluates a program with plain PyTorch operations."""

import operator
from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from lowbit.formats.layout import ceil_div
from lowbit.ir import NEUTRAL, Expr, Op
from lowbit.kernels.job import Job
from lowbit.kernels.program import Program
from lowbit.kernels.trace import Field


def _as_fp32(value: float) -> float:
    return array("f", [value])[0]  # PyTorch would refuse a number that overflows


def _sqrt(x: Tensor) -> Tensor:
    # PyTorch's vectorised FP32 root on CPUs can be off in the last bit.
    return x.double().sqrt().float() if x.is_cpu else x.sqrt()


def _fma(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    # The product is exact in FP64. Apple GPUs have no FP64, and may differ in the last bit.
    wide = torch.float32 if x.is_mps else torch.float64
    return torch.addcmul(z.to(wide), x, y).float()


_OPERATIONS: dict[Op, Callable[..., Tensor]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.MIN: lambda x, limit: torch.where(limit < x, limit, x),
    Op.MAX: lambda x, limit: torch.where(limit > x, limit, x),
    Op.LIMIT: lambda x, limit: torch.where(limit < x.abs(), limit.copysign(x), x),
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.SHL: operator.lshift,
    Op.SHR: operator.rshift,
    Op.LESS: operator.lt,
    Op.AT_MOST: operator.le,
    Op.EQUAL: operator.eq,
    Op.WHERE: torch.where,
    Op.SQRT: _sqrt,
    Op.FMA: _fma,
    Op.AS_INT: lambda x: x.view(torch.int32),
    Op.AS_FLOAT: lambda x: x.view(torch.float32),
    Op.TO_FLOAT: lambda x: x.to(torch.float32),
    Op.TRUNCATE: lambda x: x.to(torch.int32),
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {"max": torch.amax, "min": torch.amin}
_INTEGERS = {1: torch.uint8, 2: torch.uint8, 4: torch.uint8, 8: torch.uint8, 16: torch.int16, 32: torch.int32}


def launch(program: Program, job: Job, addresses: Sequence[int]) -> bool:
    graph, grid = program.general, _Grid(program, job)
    last_reader = {arg: node for node in graph.nodes for arg in node.args}
    results = {*graph.stores.values(), graph.skip_if}
    values: dict[Expr, Tensor] = {}
    for node in graph.nodes:
        values[node] = grid.evaluate(node, [values[arg] for arg in node.args])
        for arg in set(node.args) - results:
            if last_reader[arg] is node:
                del values[arg]
    for field, value in graph.stores.items():
        is_kept = None if graph.skip_if is None else values[graph.skip_if]  # reading it would wait for the device
        grid.store(field, values[value] if is_kept is None else torch.where(is_kept, grid.load(field), values[value]))
    return True


class _Grid:
    """A job's elements as (rows, cells, cell), padded to whole blocks. A cell is the smallest block."""

    def __init__(self, program: Program, job: Job) -> None:
        self.job, self.buffers = job, dict(zip(program.buffers, job.buffers))
        self.device, self.scalar_names = job.device, program.scalar_names
        self.rows, self.columns = job.layout
        sizes = program.block_sizes or [self.columns]
        self.cell = sizes[0]
        self.width = ceil_div(self.columns, sizes[-1]) * sizes[-1]

    def evaluate(self, node: Expr, args: list[Tensor]) -> Tensor:
        match node.op:
            case Op.CONSTANT:
                return self._uniform(node.detail, torch.bool if node.kind == "bool" else torch.int32)
            case Op.SCALAR:
                value = self.job.scalars[self.scalar_names.index(node.detail)]
                return (
                    value.view(1, 1, 1) if isinstance(value, Tensor) else self._uniform(_as_fp32(value), torch.float32)
                )
            case Op.KEY | Op.STEP:
                return self._uniform(getattr(self.job.noise, node.op.value), torch.int32)
            case Op.INDEX:
                return self._index()
            case Op.LOAD:
                return self.load(node.detail)
            case Op.LOOKUP:
                return torch.tensor(node.detail, dtype=torch.float32, device=self.device)[args[0]]
            case Op.REDUCE:
                inside = pad(self._elements(args[0]), (0, self.width - self.columns), value=NEUTRAL[node.detail])
                reduced = _REDUCTIONS[node.detail](inside.view(self.rows, -1, node.span), dim=2)
                return self._spread(reduced.int(), node.span)
        return _OPERATIONS[node.op](*args)

    def store(self, field: Field, value: Tensor) -> None:
        target = self._raw(field)
        if field.span > 1:
            per_cell = value.expand(self.rows, self.width // self.cell, 1)
            target.copy_(per_cell[:, :: field.span // self.cell, 0][:, : target.shape[1]])
        elif (bits := field.bits) < 8:
            codes = pad(self._elements(value) & (1 << bits) - 1, (0, -self.columns % (8 // bits)))
            target.copy_(sum(codes[:, shift // bits :: 8 // bits] << shift for shift in range(0, 8, bits)))  # type: ignore[arg-type]
        else:
            target.copy_(self._elements(value))

    def load(self, field: Field) -> Tensor:
        value = self._raw(field).to(torch.int32, copy=True)
        if (bits := field.bits) < 8:
            value = torch.stack([value >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=2).flatten(1)
        elif field.bits == 16:
            value &= 0xFFFF
        value = pad(value, (0, self.width // field.span - value.shape[1]))
        return self._spread(value, field.span) if field.span > 1 else value.view(self.rows, -1, self.cell)

    def _raw(self, field: Field) -> Tensor:
        return (
            self.buffers[field.buffer].view(_INTEGERS[field.bits]).view(self.rows, -1, field.planes)[..., field.plane]
        )

    def _index(self) -> Tensor:
        noise = self.job.noise
        starts = torch.arange(self.rows, device=self.device) * (noise.pitch or self.columns) + noise.origin
        columns = torch.arange(self.width, dtype=torch.int32, device=self.device)
        return starts.to(torch.int32).view(-1, 1, 1) + columns.view(-1, self.cell)

    def _uniform(self, value: float, dtype: torch.dtype) -> Tensor:
        # Not 0-dimensional: GPUs divide by such a tensor through its reciprocal.
        return torch.full((1, 1, 1), value, dtype=dtype, device=self.device)

    def _spread(self, per_block: Tensor, block_size: int) -> Tensor:
        return per_block.repeat_interleave(block_size // self.cell, dim=1).unsqueeze(2)

    def _elements(self, value: Tensor) -> Tensor:
        whole = value.expand(self.rows, self.width // self.cell, self.cell)
        return whole.reshape(self.rows, -1)[:, : self.columns]
