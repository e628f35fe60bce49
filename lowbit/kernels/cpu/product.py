"""Vector loops for a product with a quantized weight.

Threads claim panels of the weight's rows. For each tile of columns, a thread copies the inputs to its stack in FP32,
where they stay in the first-level cache. It then takes a few of the panel's rows at a time: it computes their blocks'
scales, and decodes each vector of codes once for all the inputs.
"""

import functools
import itertools
from array import array
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lowbit.ir import UNIFORM, Expr, Op, in_order
from lowbit.kernels.cpu.cache import compile_c_function
from lowbit.kernels.cpu.lanes import BYTE, FLOAT, INT32, INT64, TYPES, Lanes, allocate, has_avx512, loop
from lowbit.kernels.cpu.threads import run_on_threads
from lowbit.kernels.product import Conversion, Launch, Product, ProductJob

_PANEL = 64  # rows of the weight
_ELEMENTS_PER_THREAD = 1 << 16
_WORK = ("next_panel", *ProductJob._fields)  # the int64s that the function gets, before the buffers' addresses

Values = dict[Expr, ir.Value]
_products: dict[str, Product] = {}


@functools.cache
def product_launch(product: Product, device: torch.device) -> Launch:
    digest = product.digest
    _products[digest] = product

    def multiply(work: int) -> None:
        _emit_product(digest, work)

    compiled = compile_c_function(multiply, types.void(types.int64), digest)

    def launch(job: ProductJob, addresses: list[int]) -> None:
        work = array("q", (0, *job, *addresses))
        threads = min(torch.get_num_threads(), job.matrices * job.rows * job.columns // _ELEMENTS_PER_THREAD)
        run_on_threads(compiled.address, work.buffer_info()[0], max(threads, 1), work)

    return launch


@intrinsic(prefer_literal=True)
def _emit_product(_: Any, digest: Any, work: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> None:
        _Emitter(builder, _products[digest.literal_value], args[1]).emit()

    return types.void(digest, work), emit


class _Emitter:
    def __init__(self, builder: ir.IRBuilder, product: Product, work: ir.Value) -> None:
        self.builder, self.product, self.inputs = builder, product, product.rows_at_once
        self.lanes = Lanes(builder, 16 if has_avx512() else 8)
        self.work = builder.inttoptr(work, INT64.as_pointer())
        self.job = {name: self._work_item(position) for position, name in enumerate(_WORK) if position}

        decode = product.decode
        self.bases = {load: self._work_item(len(_WORK) + decode.buffer_number(load)) for load in decode.loads}
        self.codes = [load for load in decode.loads if load.span == 1]
        used = [arg for node in in_order([decode.result]) if node.span == 1 for arg in node.args]
        self.block_values = [node for node in dict.fromkeys(used) if 1 < node.span < UNIFORM]
        self.block = min((load.span for load in decode.loads if load.span > 1), default=256)
        # AVX-512 looks sixteen floats up in one instruction, so a block of 4-bit codes is decoded as a table.
        self.is_tabulated = has_avx512() and [load.detail.bits for load in self.codes] == [4]

        self.rows_at_once = min(self.lanes.count // self.inputs, 4)  # their sums take half of the registers
        self.tile = max(512 * self.lanes.count // self.inputs, decode.program.block_sizes[-1])
        self.staged, self.sums = (
            allocate(self.builder, self.inputs * self.tile),
            allocate(self.builder, self.inputs * _PANEL),
        )
        self.per_block = {
            (row, node): allocate(self.builder, self.tile // self.block)
            for row in range(self.rows_at_once)
            for node in self.block_values
        }

    def emit(self) -> None:
        builder, job = self.builder, self.job
        panels = builder.udiv(builder.add(job["rows"], INT64(_PANEL - 1)), INT64(_PANEL))
        claim, run, done = (builder.append_basic_block(name) for name in ("claim", "run", "done"))
        builder.branch(claim)
        builder.position_at_end(claim)
        number = builder.atomic_rmw("add", self.work, INT64(1), "monotonic")
        builder.cbranch(builder.icmp_signed("<", number, builder.mul(panels, job["matrices"])), run, done)
        builder.position_at_end(run)
        matrix, row = builder.udiv(number, panels), builder.mul(builder.urem(number, panels), INT64(_PANEL))
        start, stop = (self._end_of(each) for each in (builder.sub(matrix, INT64(1)), matrix))
        with loop(self.builder, start, stop, self.inputs) as first_input:
            self._emit_panel(matrix, row, first_input, self._least(builder.sub(stop, first_input), INT64(self.inputs)))
        builder.branch(claim)
        builder.position_at_end(done)

    def _end_of(self, matrix: ir.Value) -> ir.Value:
        """Where its inputs end. A wrong number in `ends` must not lead outside them."""
        builder, job = self.builder, self.job
        is_real = builder.icmp_signed(">=", matrix, INT64(0))
        end = cgutils.alloca_once(builder, INT64)
        builder.store(builder.select(is_real, job["input_rows"], INT64(0)), end)
        with builder.if_then(builder.and_(is_real, builder.icmp_signed("!=", job["ends"], INT64(0)))):
            given = builder.load(builder.gep(builder.inttoptr(job["ends"], INT32.as_pointer()), [matrix]))
            builder.store(self._least(builder.zext(given, INT64), job["input_rows"]), end)
        return builder.load(end)

    def _emit_panel(self, matrix: ir.Value, row: ir.Value, first_input: ir.Value, inputs: ir.Value) -> None:
        builder, job = self.builder, self.job
        rows = self._least(builder.sub(job["rows"], row), INT64(_PANEL))
        first_row = builder.add(builder.mul(matrix, job["rows"]), row)
        cgutils.memset(builder, self.sums, INT64(4 * self.inputs * _PANEL), 0)
        with loop(self.builder, INT64(0), job["columns"], self.tile) as column:
            length = self._least(builder.sub(job["columns"], column), INT64(self.tile))
            for number in range(self.inputs):
                self._stage(number, builder.add(first_input, self._clamped(INT64(number), inputs)), column, length)
            with loop(self.builder, INT64(0), rows, self.rows_at_once) as done:
                offsets = (self._clamped(builder.add(done, INT64(each)), rows) for each in range(self.rows_at_once))
                is_last = builder.icmp_signed(">=", builder.add(done, INT64(self.rows_at_once)), rows)
                to_next_tile = builder.sub(INT64(self.tile), builder.mul(done, job["columns"]))
                ahead = builder.select(is_last, to_next_tile, builder.mul(job["columns"], INT64(self.rows_at_once)))
                totals = self._multiply([builder.add(first_row, each) for each in offsets], column, length, ahead)
                lanes, place = Lanes(builder, totals.type.count), builder.mul(done, INT64(self.inputs))
                lanes.write(self.sums, place, builder.fadd(lanes.read(self.sums, place, FLOAT), totals))
        with loop(self.builder, INT64(0), inputs, 1) as number, loop(self.builder, INT64(0), rows, 1) as done:
            total = Lanes(builder, 1).read(self.sums, builder.add(builder.mul(done, INT64(self.inputs)), number), FLOAT)
            self._write_output(builder.add(first_input, number), builder.add(row, done), total)

    def _stage(self, number: int, row: ir.Value, column: ir.Value, length: ir.Value) -> None:
        builder, lanes = self.builder, self.lanes
        first = builder.add(builder.mul(row, self.job["columns"]), column)
        with loop(self.builder, INT64(0), length, lanes.count) as position:
            values = self._widened(lanes, self.job["inputs"], builder.add(first, position))
            values = lanes.in_order_of_nibbles(values) if self.is_tabulated else values
            lanes.write(self.staged, self._staged_place(number, position), values)

    def _staged_place(self, number: int, position: ir.Value) -> ir.Value:
        return self.builder.add(self.builder.mul(position, INT64(self.inputs)), INT64(number * self.lanes.count))

    def _multiply(self, rows: list[ir.Value], column: ir.Value, length: ir.Value, ahead: ir.Value) -> ir.Value:
        """A vector with the tile's sum for each row and each input. The next call starts `ahead` elements on."""
        builder, lanes = self.builder, self.lanes
        starts = [{load: self._address(load, row, column) for load in self.bases} for row in rows]
        for number, bases in enumerate(starts):
            self._compute_block_values(number, bases, length, ahead)
        zeros = lanes.type(FLOAT)(None)
        sums = [[cgutils.alloca_once_value(builder, zeros) for _ in range(self.inputs)] for _ in rows]
        # Whole runs are unrolled, and a row may end in single vectors.
        run = min(self.block, 4 * lanes.count)
        whole = builder.and_(length, INT64(-run))
        for start, stop, step in ((INT64(0), whole, run), (whole, length, lanes.count)):
            with loop(self.builder, start, stop, step) as position:
                shared = [self._shared_by_block(number, position) for number in range(len(rows))]
                for bases, load in itertools.product(starts, self.codes):
                    Lanes(builder, step).prefetch(bases[load], builder.add(position, ahead), load.detail.bits)
                for offset in range(0, step, lanes.count):
                    self._add_products(sums, starts, shared, builder.add(position, INT64(offset)))
        return lanes.totals([builder.load(each) for row in sums for each in row])

    def _add_products(self, sums: list[Any], starts: list[Values], shared: list[Values], position: ir.Value) -> None:
        builder, lanes = self.builder, self.lanes
        weights = [self._decoded(bases, values, position) for bases, values in zip(starts, shared)]
        for number in range(self.inputs):
            inputs = lanes.read(self.staged, self._staged_place(number, position), FLOAT)
            for own, weight in zip(sums, weights):
                builder.store(lanes.fma(weight, inputs, builder.load(own[number])), own[number])

    def _compute_block_values(self, number: int, bases: Values, length: ir.Value, ahead: ir.Value) -> None:
        """For all the blocks of a row's tile, with a lane for each."""
        builder, start = self.builder, INT64(0)
        blocks = builder.udiv(builder.add(length, INT64(self.block - 1)), INT64(self.block))
        for count in (self.lanes.count, 1):
            lanes, stop = Lanes(builder, count), builder.and_(blocks, INT64(-count))
            with loop(self.builder, start, stop, count) as block:
                values = {}
                for load in (each for each in bases if each.span > 1):
                    bits, times = load.detail.bits, load.span // self.block
                    values[load] = lanes.load_repeated(bases[load], block, bits, times)
                    later = builder.add(builder.mul(block, INT64(self.block)), ahead)
                    lanes.prefetch(bases[load], builder.sdiv(later, INT64(load.span)), bits)
                for node in self.block_values:
                    value = _evaluate(lanes, node, values)
                    value = builder.zext(value, lanes.type(INT32)) if node.kind == "bool" else value
                    lanes.write(self.per_block[number, node], block, value)
            start = stop

    def _shared_by_block(self, number: int, position: ir.Value) -> Values:
        builder, lanes, values = self.builder, self.lanes, Values()
        block = builder.udiv(position, INT64(self.block))
        for node in self.block_values:
            stored = Lanes(builder, 1).read(
                self.per_block[number, node], block, FLOAT if node.kind == "float" else INT32
            )
            value = lanes.splat(lanes.first(stored))
            values[node] = builder.trunc(value, lanes.type(TYPES["bool"])) if node.kind == "bool" else value
        if self.is_tabulated:
            values[self.codes[0]] = lanes.counting_from(INT32(0))
            _evaluate(lanes, self.product.decode.result, values)
        return values

    def _decoded(self, bases: Values, shared: Values, position: ir.Value) -> ir.Value:
        lanes, result = self.lanes, self.product.decode.result
        if self.is_tabulated:
            return lanes.look_up_nibbles(self._as_float(shared[result]), bases[self.codes[0]], position)
        codes = {load: lanes.load(bases[load], position, load.detail.bits) for load in self.codes}
        return self._as_float(_evaluate(lanes, result, shared | codes))

    def _write_output(self, row: ir.Value, column: ir.Value, total: ir.Value) -> None:
        builder, job, scalar, narrow = self.builder, self.job, Lanes(self.builder, 1), self.product.narrow
        result = cgutils.alloca_once_value(builder, total)
        with builder.if_then(builder.icmp_signed("!=", job["bias"], INT64(0))):
            builder.store(builder.fadd(total, self._widened(scalar, job["bias"], column)), result)
        bits = _evaluate(
            scalar, narrow.result, {narrow.loads[0]: builder.bitcast(builder.load(result), scalar.type(INT32))}
        )
        place = builder.add(builder.mul(row, job["rows"]), column)
        scalar.store(self._bytes(job["output"]), place, self.product.widen.loads[0].detail.bits, bits)

    def _widened(self, lanes: Lanes, address: ir.Value, position: ir.Value) -> ir.Value:
        widen: Conversion = self.product.widen
        (load,) = widen.loads
        loaded = lanes.load(self._bytes(address), position, load.detail.bits)
        return self._as_float(_evaluate(lanes, widen.result, {load: loaded}))

    def _address(self, load: Expr, row: ir.Value, column: ir.Value) -> ir.Value:
        """Of the item that a load reads for this element."""
        builder, span = self.builder, load.span
        per_row = builder.udiv(builder.add(self.job["columns"], INT64(span - 1)), INT64(span))
        item = builder.add(builder.mul(row, per_row), builder.udiv(column, INT64(span)))
        return self._bytes(
            builder.add(self.bases[load], builder.lshr(builder.mul(item, INT64(load.detail.bits)), INT64(3)))
        )

    def _bytes(self, address: ir.Value) -> ir.Value:
        return self.builder.inttoptr(address, BYTE.as_pointer())

    def _as_float(self, bits: ir.Value) -> ir.Value:
        return self.builder.bitcast(bits, ir.VectorType(FLOAT, bits.type.count))

    def _least(self, left: ir.Value, right: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed("<", left, right), left, right)

    def _clamped(self, index: ir.Value, count: ir.Value) -> ir.Value:
        """Past the end, the last one is computed again, and not stored."""
        return self._least(index, self.builder.sub(count, INT64(1)))

    def _work_item(self, position: int) -> ir.Value:
        return self.builder.load(self.builder.gep(self.work, [INT64(position)]))


def _evaluate(lanes: Lanes, root: Expr, values: Values) -> ir.Value:
    """`values` has the loads, and gets every node that is computed."""
    for node in in_order([root], values.__contains__):
        if node.op is Op.CONSTANT:
            values[node] = lanes.constant(TYPES[node.kind], node.detail)
        elif node not in values:
            values[node] = lanes.apply(node, [values[arg] for arg in node.args])
    return values[root]
