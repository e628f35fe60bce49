"""The Triton statements that run one graph on consecutive blocks.

Values have a row for each cell, which is the program's smallest block. Triton would spread a long row over a whole
warp, and leave each thread only a few elements for its share of the work on the block. So each cell is cut into parts,
and each part has variables of its own.
"""

import functools
from collections.abc import Iterable, Mapping

from lowbit.ir import NEUTRAL, SIGN_BIT, UNIFORM, Expr, Op, dependents, in_order
from lowbit.ir.guards import Bound, split_guards
from lowbit.kernels.job import address_item
from lowbit.kernels.program import Graph, Program
from lowbit.kernels.trace import Field
from lowbit.kernels.triton.dialects import Dialect
from lowbit.kernels.triton.tiling import ALIGNMENT, Rows, Tiling, late_reductions

_TYPES = {1: "tl.uint8", 2: "tl.uint8", 4: "tl.uint8", 8: "tl.uint8", 16: "tl.uint16", 32: "tl.int32"}
_COMBINATIONS = {"max": "tl.maximum({}, {})", "min": "tl.minimum({}, {})"}
_SAME_SHAPES = (Op.FMA, Op.DIV)  # these do not broadcast by themselves


class Body:
    """Each method returns lines. In them, `@` stands for the prefix that keeps two bodies' variables apart."""

    def __init__(
        self, prefix: str, program: Program, items: Mapping[str, str], rows: Rows, tiling: Tiling, dialect: Dialect
    ) -> None:
        self._prefix, self._scalar_names, self._items = prefix, program.scalar_names, items
        self._rows, self._dialect, self._block, self._cell = rows, dialect, tiling.block, tiling.cell
        self._cells, self._vector = tiling.size // tiling.cell, tiling.vector
        self._parts = range(min(tiling.per_thread, tiling.cell) // tiling.vector)
        self._width = tiling.cell // len(self._parts)
        self._numbers: dict[Expr, int] = {}
        self._known: set[str] = set()
        self._stores: Mapping[Field, Expr] = {}

    def name(self, node: Expr, part: int = 0) -> str:
        return f"{self._prefix}{self._numbers[node]}" + (f"_{part}" if node.span == 1 else "")

    def start(self, graph: Graph, first: str, count: str) -> list[str]:
        """Find up to `count` blocks from number `first` on. The loads come now, so that all are in flight together."""
        self._stores, per_block = graph.stores, self._block // self._cell
        lines = [
            f"@cell = tl.arange(0, {self._cells})[:, None]",
            f"@lane = tl.arange(0, {self._width})[None, :]",
            *(self._find_whole_cells if self._rows is Rows.WHOLE else self._find_cells)(first, count, per_block),
        ]
        lines += self.compute(node for node in graph.nodes if node.op is Op.LOAD)
        return self._own([*lines, "tl.debug_barrier()  # no thread stores before all have read"])

    def compute(self, roots: Iterable[Expr], parts: Iterable[int] | None = None) -> list[str]:
        """What `roots` need and is not known yet."""
        lines, nodes = list[str](), in_order(roots, lambda node: node.op is Op.REDUCE)
        self._numbers |= {node: number for number, node in enumerate(dict.fromkeys([*self._numbers, *nodes]))}
        for node in nodes:
            for part in self._parts if node.op is Op.REDUCE else ():  # one after the other, so that few values are live
                lines += self.compute(node.args, [part])
            for part in (parts or self._parts) if node.span == 1 else [0]:
                if (name := self.name(node, part)) not in self._known:
                    self._known.add(name)
                    lines += (
                        self._load(node, part) if node.op is Op.LOAD else [f"{name} = {self._expression(node, part)}"]
                    )
        return self._own(lines)

    def check(self, graph: Graph, result: str) -> list[str]:
        """Whether the guards hold in the whole tile. What lies outside the tensor does not count."""
        bounds, others = split_guards(graph.guards)
        late = late_reductions(graph)
        waiting = dependents(graph.nodes, late)
        early = set(in_order(node for node in graph.nodes if node.op is Op.REDUCE and node not in waiting))
        # Each bound is checked near the other uses of its value, so that the codes need not stay live.
        lines, terms = ["@holds = @cell >= 0"], ["@holds"]
        lines += self._check_bounds([bound for bound in bounds if bound.value in early])
        lines += self.compute(node for node in in_order(late) if node.span > 1 and node not in waiting)
        # Codes that are ready wait for the late reductions in fewer registers once they are packed.
        ready = [field for field, value in graph.stores.items() if field.span == 1 and value not in waiting]
        for part in self._parts if late else ():
            lines += self.compute([node.args[0] for node in late], [part])
            lines += [line for field in ready for line in self._pack(field, part)]
        lines += self._check_bounds([bound for bound in bounds if bound.value not in early]) + self.compute(others)
        for guard in others:
            if guard.span == 1:
                terms.append(f"({self._over_cell(guard, 'min', 'tl.where({}, 1, 0)')}[:, None] != 0)")
            else:
                terms.append(self.name(guard))
        holds = functools.reduce(self._dialect.both_hold.format, terms)
        holds = holds if self._rows is Rows.WHOLE else f"({holds}) | (@length == 0)"
        return self._own([*lines, f"{result} = tl.min(tl.min(tl.where({holds}, 1, 0), 1), 0) != 0"])

    def finish(self, graph: Graph) -> list[str]:
        """The work on blocks has branches. After it, each part is done before the next, so that few values are live."""
        lines = self.compute(node for node in in_order(graph.stores.values()) if node.span > 1)
        for field in graph.stores:
            lines += [*self._pack(field, 0), self._store(field, 0)] if field.span > 1 else []
        fields = [field for field in graph.stores if field.span == 1]
        for part in self._parts if fields else ():
            own = [line for field in fields for line in self._pack(field, part)]
            own += [self._store(field, part) for field in fields]
            # This always holds. Without a branch between them, the compilers would interleave the parts again.
            lines += [f"if scalars_at.to(tl.int32) != {-part}:", *(f"    {line}" for line in own)] if part else own
        return self._own(lines)

    def _own(self, lines: list[str]) -> list[str]:
        return [line.replace("@", f"{self._prefix}_") for line in lines]

    def _find_whole_cells(self, first: str, count: str, per_block: int) -> list[str]:
        """Past the end, threads repeat the last block and store the same bytes. So nothing needs a mask."""
        return [
            f"@block = {first} + tl.minimum(@cell // {per_block}, {count} - 1)",
            f"@cell_number = @block * {per_block} + @cell % {per_block}",
            f"@index = origin.to(tl.int32) + @cell_number * {self._cell}",
        ]

    def _find_cells(self, first: str, count: str, per_block: int) -> list[str]:
        return [
            f"@first_row = {first} // per_row",
            f"@block = ({first} - @first_row * per_row).to(tl.int32) + @cell // {per_block}",
            "@row_step = @block // per_row.to(tl.int32)",
            "@row = @first_row + @row_step",
            f"@column = (@block - @row_step * per_row.to(tl.int32)).to(tl.int64) * {self._block}",
            f"@column += @cell % {per_block} * {self._cell}",
            "@index = (origin + @row * pitch + @column).to(tl.int32)",
            f"@length = tl.maximum(tl.minimum(columns - @column, {self._cell}), 0).to(tl.int32)",
            "@length = tl.where(@row < rows, @length, 0)",
            *([f"@length = @length // {ALIGNMENT} * {ALIGNMENT}"] if self._rows is Rows.ALIGNED else []),
            *(f"@inside{part} = @lane + {part * self._width} < @length" for part in self._parts),
        ]

    def _expression(self, node: Expr, part: int) -> str:
        args = [self.name(arg, part) for arg in node.args]
        load, form = _as_load(node)
        if template := load is not None and self._dialect.unpacking.get((load.detail.bits, form)):
            return template.format(f"{self.name(load, part)}_raw")
        if fusion := self._dialect.fuse(node):
            return fusion[0].format(*(self.name(each, part) for each in fusion[1]))
        match node.op:
            case Op.CONSTANT:
                return f"tl.full((), {node.detail}, {'tl.int1' if node.kind == 'bool' else 'tl.int32'})"
            case Op.SCALAR:
                return f"tl.load(scalars + {self._scalar_names.index(node.detail)})"
            case Op.KEY | Op.STEP:
                return f"{node.op.value}.to(tl.int32)"
            case Op.INDEX:
                return f"@index + (@lane + {part * self._width})"
            case Op.LOOKUP:
                return self._dialect.lookup(node.detail, args[0])
            case Op.REDUCE:
                return self._reduce(node)
        if node.op in _SAME_SHAPES and node.span != UNIFORM:
            args = [f"tl.broadcast_to({arg}, {(self._cells, self._width if node.span == 1 else 1)})" for arg in args]
        return self._dialect.template_for(node).format(*args)

    def _load(self, node: Expr, part: int) -> list[str]:
        name, bits, (pointers, mask) = self.name(node, part), node.detail.bits, self._place(node.detail, part)
        template = self._dialect.unpacking.get((bits, "low")) if node.span == 1 else None
        lines = [f"{name}_raw = tl.load({pointers}{f', {mask}, 0' if mask else ''})"]
        if template:
            return [*lines, f"{name} = {template.format(f'{name}_raw')}"]
        lines.append(f"{name} = {name}_raw")
        for half in (half for half in (4, 2, 1) if half >= bits):
            lines.append(f"{name} = tl.interleave({name} & {(1 << half) - 1}, {name} >> {half})")
        return [*lines, f"{name} = {name}.to(tl.int32)"]

    def _over_cell(self, node: Expr, how: str, as_int: str = "{}") -> str:
        parts = [as_int.format(self.name(node, part)) for part in self._parts]
        if how == "max" and self._rows is Rows.WHOLE and len(parts) > 1 and (signed := _as_magnitude(node)) is not None:
            # A GPU takes the magnitude of a float for free.
            floats = [f"tl.abs({self.name(signed, part)})" for part in self._parts]
            largest = functools.reduce(self._dialect.templates[Op.MAX].format, floats)
            parts = [self._dialect.templates[Op.AS_INT].format(largest)]
        if self._rows is not Rows.WHOLE:
            neutral = f"tl.full((), {NEUTRAL[how]}, tl.int32)"
            parts = [f"tl.where(@inside{part}, {name}, {neutral})" for part, name in enumerate(parts)]
        while len(parts) > 2 and how in self._dialect.of_three:
            parts[:3] = [self._dialect.of_three[how].format(*parts[:3])]
        return f"tl.{how}({functools.reduce(_COMBINATIONS[how].format, parts)}, 1)"

    def _reduce(self, node: Expr) -> str:
        how, result = node.detail, f"{self._over_cell(node.args[0], node.detail)}[:, None]"
        if (per_block := node.span // self._cell) == 1:
            return result
        # Only a reshape of all the elements keeps each in its thread. Otherwise each thread does every cell's work.
        cells, blocks = (self._cells, self._width), (self._cells // per_block, per_block * self._width)
        by_block = f"tl.{how}(tl.reshape(tl.broadcast_to({result}, {cells}), {blocks}), 1)[:, None]"
        return f"tl.max(tl.reshape(tl.broadcast_to({by_block}, {blocks}), {cells}), 1)[:, None]"

    def _place(self, field: Field, part: int) -> tuple[str, str | None]:
        """Pointers and their mask."""
        base = f"{self._items[address_item(field.buffer)]}.to(tl.pointer_type({_TYPES[field.bits]}))"
        is_whole, skipped = self._rows is Rows.WHOLE, part * self._width
        if field.span > 1:
            shift = field.span.bit_length() - 1
            if is_whole:
                block = f"(@cell_number >> {(field.span // self._cell).bit_length() - 1})"
                return f"{base} + {block} * {field.planes} + {field.plane}", None
            block = f"@row * ((columns + {field.span - 1}) >> {shift}) + (@column >> {shift})"
            return f"{base} + ({block}) * {field.planes} + {field.plane}", "@length > 0"
        if self._rows is not Rows.RAGGED:  # or Triton would give a thread more than a vector of the narrow codes
            base = f"tl.multiple_of({base}, {min(ALIGNMENT, self._vector * field.bits // 8)})"
        if field.bits >= 8:
            cell = f"@cell_number * {self._cell}" if is_whole else "@row * columns + @column"
            return f"{base} + ({cell} + @lane) + {skipped}", None if is_whole else f"@inside{part}"
        count = 8 // field.bits  # in a byte
        byte = f"tl.arange(0, {self._width // count})[None, :]"
        if is_whole:
            return f"{base} + (@cell_number * {self._cell // count} + {byte}) + {skipped // count}", None
        in_bytes = f"{{}} // {count}" if self._rows is Rows.ALIGNED else f"({{}} + {count - 1}) // {count}"
        cell = f"(@row * ({in_bytes.format('columns')}) + @column // {count})"
        return (
            f"{base} + {cell} + {byte} + {skipped // count}",
            f"{byte} + {skipped // count} < {in_bytes.format('@length')}",
        )

    def _pack(self, field: Field, part: int) -> list[str]:
        """Compute a field's items, in the type that is stored."""
        name, node, dropped = self._packed_name(field, part), self._stores[field], 0
        if name in self._known:
            return []
        self._known.add(name)
        packing = self._dialect.packing if field.span == node.span == 1 else {}
        if node.op is Op.SHR and (field.bits, node.args[1].detail) in packing:
            node, dropped = node.args[0], node.args[1].detail
        lines, values, template = self.compute([node], [part]), [self.name(node, part)], "{0}"
        width, bits = self._width, field.bits
        if bits < 8 and self._rows is Rows.RAGGED:
            values = [f"tl.where(@inside{part}, {values[0]}, 0)"]
        while bits < 8:  # each round joins neighbours
            codes = template.format(*values)
            lines.append(f"@even{bits}, @odd{bits} = tl.split(tl.reshape({codes}, {(self._cells, width // 2, 2)}))")
            values, template = [f"@even{bits}", f"@odd{bits}"], f"(({{0}} & {(1 << bits) - 1}) | ({{1}} << {bits}))"
            width, bits = width // 2, 2 * bits
        template = packing.get((field.bits, dropped)) or f"{template}.to({_TYPES[field.bits]})"
        return [*lines, f"{name} = {template.format(*values)}"]

    def _packed_name(self, field: Field, part: int) -> str:
        return f"@packed{list(self._stores).index(field)}_{part}"

    def _store(self, field: Field, part: int) -> str:
        """All cells of a block store its scales, and the same ones."""
        pointers, mask = self._place(field, part)
        return f"tl.store({pointers}, {self._packed_name(field, part)}{f', {mask}' if mask else ''})"

    def _check_bounds(self, bounds: list[Bound]) -> list[str]:
        lines = self.compute(bound.value for bound in bounds)
        for value, how, limit in bounds:
            lines.append(f"@holds &= {self._over_cell(value, how)}[:, None] {'<' if how == 'max' else '>'} {limit}")
        return lines


def _as_load(node: Expr) -> tuple[Expr | None, str]:
    """The load whose bits this node only moves to the "top", or extends with their sign."""
    raised = node.args[0] if node.op is Op.SHR else node
    if raised.op is not Op.SHL or (load := raised.args[0]).op is not Op.LOAD or load.span > 1:
        return None, ""
    fits = raised.args[1].detail == node.args[1].detail == 32 - load.detail.bits
    return load if fits else None, "top" if raised is node else "signed"


def _as_magnitude(node: Expr) -> Expr | None:
    """The float whose bits this node is, without the sign."""
    is_magnitude = node.op is Op.AND and node.args[0].op is Op.AS_INT and node.args[1].detail == ~SIGN_BIT
    return node.args[0].args[0] if is_magnitude else None
