"""Turns a program into vector loops over one tile: a piece of a row that stays in the first-level cache."""

import functools

from llvmlite import ir
from numba.core import cgutils

from lowbit.ir import NEUTRAL, Expr, Op, in_order
from lowbit.kernels.cpu.lanes import BYTE, FLOAT, INT32, INT64, TYPES, Lanes, allocate, loop
from lowbit.kernels.cpu.sweeps import Sweep, plan_sweeps
from lowbit.kernels.job import Header, address_item, entry_items
from lowbit.kernels.program import Graph, Program
from lowbit.kernels.trace import Field

# Several registers wide, because one chain of dependent operations leaves most of a core idle.
# The narrower loops finish a ragged row.
_WIDTHS = (32, 8, 1)
_MIN_TILE = 2048
_PADDING = 80  # or the same place in each array would compete for one set of the cache
_RUNNING_WIDTH = 8  # of a running maximum. Wider ones would not stay in registers

Values = dict[Expr, ir.Value]


@functools.cache
def tile_size(program: Program) -> int:
    return max([_MIN_TILE, *program.block_sizes])


def emit_tile(builder: ir.IRBuilder, program: Program, *arguments: ir.Value) -> None:
    """Emit the body of a tile function. `_Tile` names its arguments."""
    tile = _Tile(builder, program, *arguments)
    general, done = builder.append_basic_block("general"), builder.append_basic_block("done")
    if program.general.skip_if is not None:
        _GraphEmitter(tile, program.general, on_failed_guard=done).require_false(program.general.skip_if)
    if program.speculative.guards:
        _GraphEmitter(tile, program.speculative, on_failed_guard=general).emit()
        builder.branch(done)
    else:
        builder.branch(general)
    builder.position_at_end(general)
    _GraphEmitter(tile, program.general).emit()
    builder.branch(done)
    builder.position_at_end(done)


class _Tile:
    """Where a tile lies. Positions count from its first element."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        program: Program,
        entry: ir.Value,
        scalars: ir.Value,
        row: ir.Value,
        column: ir.Value,
    ) -> None:
        self.builder, self.size, self._row, self._column = builder, tile_size(program), row, column
        self._entry, self._items = builder.inttoptr(entry, INT64.as_pointer()), entry_items(program)
        self._scalars, self._scalar_names = builder.inttoptr(scalars, FLOAT.as_pointer()), program.scalar_names
        self.header = {name: self._entry_item(name) for name in Header._fields}
        self.length = self.smaller(builder.sub(self.header["columns"], column), INT64(self.size))
        row_index = builder.add(self.header["origin"], builder.mul(row, self.header["pitch"]))
        self.first_index = builder.add(row_index, column)

    def base(self, field: Field) -> ir.Value:
        """The address of the tile's first value in a field's buffer."""
        builder = self.builder
        elements, size = (8 // field.bits, 1) if field.bits < 8 else (field.span, field.bits // 8 * field.planes)
        per_row = builder.udiv(builder.add(self.header["columns"], INT64(elements - 1)), INT64(elements))
        first = builder.add(builder.mul(self._row, per_row), builder.udiv(self._column, INT64(elements)))
        address = builder.add(self._entry_item(address_item(field.buffer)), builder.mul(first, INT64(size)))
        return builder.inttoptr(address, BYTE.as_pointer())

    def block_position(self, field: Field, position: ir.Value) -> ir.Value:
        block = self.builder.udiv(position, INT64(field.span))
        return self.builder.add(self.builder.mul(block, INT64(field.planes)), INT64(field.plane))

    def smaller(self, left: ir.Value, right: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed("<", left, right), left, right)

    def scalar(self, name: str) -> ir.Value:
        position = self.builder.add(self.header["scalars_at"], INT64(self._scalar_names.index(name)))
        return self.builder.load(self.builder.gep(self._scalars, [position]))

    def _entry_item(self, name: str) -> ir.Value:
        return self.builder.load(self.builder.gep(self._entry, [INT64(self._items.index(name))]))


class _GraphEmitter:
    def __init__(self, tile: _Tile, graph: Graph, on_failed_guard: ir.Block | None = None) -> None:
        self.tile, self.graph, self.on_failed_guard = tile, graph, on_failed_guard
        self.builder, self.scalar = tile.builder, Lanes(tile.builder, 1)
        loaded = [node.detail for node in graph.nodes if node.op is Op.LOAD]
        self.bases = {field: tile.base(field) for field in [*loaded, *graph.stores]}
        self.sweeps = plan_sweeps(graph)
        carried = [node for sweep in self.sweeps for node in sweep.inputs if node.span == 1]
        reductions = [node for sweep in self.sweeps for node in sweep.reductions]
        self.stack = {
            node: allocate(self.builder, tile.size // node.span + _PADDING)
            for node in dict.fromkeys(carried + reductions)
        }

    def emit(self) -> None:
        for sweep in self.sweeps:
            self._emit_sweep(sweep)
        # Last, because any sweep may read the old scales.
        for span in sorted({field.span for field in self.graph.stores} - {1}):
            stores = {field: value for field, value in self.graph.stores.items() if field.span == span}
            with loop(self.builder, INT64(0), self.tile.length, span) as start:
                values = self._per_block(list(stores.values()), start)
                for field, value in stores.items():
                    position = self.tile.block_position(field, start)
                    self.scalar.store(self.bases[field], position, field.bits, values[value])

    def require_false(self, uniform: Expr) -> None:
        self._require(self.scalar, [self.builder.not_(self._per_block([uniform], INT64(0))[uniform])])

    def _emit_sweep(self, sweep: Sweep) -> None:
        builder, tile = self.builder, self.tile
        per_block = [node for node in sweep.inputs if node.span > 1]
        cell = min([tile.size, *(node.span for node in [*per_block, *sweep.reductions])])
        for node in sweep.reductions:
            with loop(self.builder, INT64(0), INT64(tile.size // node.span), 1) as block:
                self.scalar.write(self.stack[node], block, self.scalar.constant(INT32, NEUTRAL[node.detail]))
        with loop(self.builder, INT64(0), tile.length, cell) as start:
            values = self._per_block(per_block, start)
            if not sweep.computed and sweep.guards:
                self._require(self.scalar, [values[guard] for guard in sweep.guards])
                return
            end = tile.smaller(builder.add(start, INT64(cell)), tile.length)
            for width in _WIDTHS:
                stop = builder.add(start, builder.and_(builder.sub(end, start), INT64(-width)))
                with builder.if_then(builder.icmp_signed("<", start, stop), likely=width == _WIDTHS[0]):
                    lanes = Lanes(builder, width)
                    shared = {node: lanes.splat(lanes.first(values[node])) for node in per_block}
                    self._emit_loop(sweep, lanes, start, stop, shared)
                start = stop

    def _emit_loop(self, sweep: Sweep, lanes: Lanes, start: ir.Value, stop: ir.Value, values: Values) -> None:
        builder = self.builder
        narrow = Lanes(builder, min(lanes.count, _RUNNING_WIDTH))
        running = {
            node: cgutils.alloca_once_value(builder, narrow.constant(INT32, NEUTRAL[node.detail]))
            for node in sweep.reductions
        }
        with loop(self.builder, start, stop, lanes.count) as position:
            for node in sweep.inputs:
                if node.span == 1:
                    values[node] = lanes.read(self.stack[node], position, FLOAT)
            for node in sweep.computed:
                values[node] = self._per_element(lanes, node, position, values)
                if node in self.stack:
                    lanes.write(self.stack[node], position, values[node])
            if sweep.stores and lanes.count == _WIDTHS[0]:
                # The longest sweep reads little, so it has time to fetch the next tile.
                for field in self.bases:
                    if field.span == 1:
                        lanes.prefetch(self.bases[field], builder.add(position, self.tile.length), field.bits)
            if sweep.guards:
                self._require(lanes, [values[guard] for guard in sweep.guards])
            for node, so_far in running.items():
                folded = lanes.fold(node.detail, values[node.args[0]], narrow.count)
                builder.store(narrow.combine(node.detail, builder.load(so_far), folded), so_far)
            for field, value in sweep.stores.items():
                lanes.store(self.bases[field], position, field.bits, values[value])
        for node, so_far in running.items():
            block = builder.udiv(start, INT64(node.span))
            found = self.scalar.splat(narrow.reduce(node.detail, builder.load(so_far)))
            earlier = self.scalar.read(self.stack[node], block, INT32)
            self.scalar.write(self.stack[node], block, self.scalar.combine(node.detail, earlier, found))

    def _per_element(self, lanes: Lanes, node: Expr, position: ir.Value, values: Values) -> ir.Value:
        if node.op is Op.LOAD:
            return lanes.load(self.bases[node.detail], position, node.detail.bits)
        if node.op is Op.INDEX:
            return lanes.counting_from(self.builder.trunc(self.builder.add(self.tile.first_index, position), INT32))
        return lanes.apply(node, [values[arg] for arg in node.args])

    def _per_block(self, wanted: list[Expr], start: ir.Value) -> Values:
        builder, scalar, tile = self.builder, self.scalar, self.tile
        values: Values = {}
        for node in in_order(wanted, lambda node: node.op is Op.REDUCE):
            match node.op:
                case Op.CONSTANT:
                    value = scalar.constant(TYPES[node.kind], node.detail)
                case Op.SCALAR:
                    value = scalar.splat(tile.scalar(node.detail))
                case Op.KEY | Op.STEP:
                    value = scalar.splat(builder.trunc(tile.header[node.op.value], INT32))
                case Op.LOAD:
                    value = scalar.load(
                        self.bases[node.detail], tile.block_position(node.detail, start), node.detail.bits
                    )
                case Op.REDUCE:
                    value = scalar.read(self.stack[node], builder.udiv(start, INT64(node.span)), INT32)
                case _:
                    value = scalar.apply(node, [values[arg] for arg in node.args])
            values[node] = value
        return values

    def _require(self, lanes: Lanes, guards: list[ir.Value]) -> None:
        holds = guards[0]
        for guard in guards[1:]:
            holds = self.builder.and_(holds, guard)
        onward = self.builder.append_basic_block("guarded")
        self.builder.cbranch(lanes.reduce("and", holds), onward, self.on_failed_guard)
        self.builder.position_at_end(onward)
