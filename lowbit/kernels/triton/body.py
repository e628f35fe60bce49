"""The Triton statements that run one graph on consecutive blocks.

Values have a row for each cell, which is the program's smallest block. Triton would spread a long row over a whole
warp, and leave each thread only a few elements for its share of the work on the block. So each cell is cut into parts,
and each part has variables of its own.
"""

import functools
from collections.abc import Iterable, Mapping

from lowbit.ir import NEUTRAL, UNIFORM, Expr, Op, in_order
from lowbit.ir.guards import split_guards
from lowbit.kernels.job import address_item
from lowbit.kernels.program import Graph, Program
from lowbit.kernels.trace import Field
from lowbit.kernels.triton.dialects import Dialect
from lowbit.kernels.triton.tiling import ALIGNMENT, Rows, Tiling

_TYPES = {4: "tl.uint8", 8: "tl.uint8", 16: "tl.uint16", 32: "tl.int32"}
_COMBINATIONS = {"max": "tl.maximum({}, {})", "min": "tl.minimum({}, {})", "sum": "{} + {}"}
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

    def name(self, node: Expr, part: int = 0) -> str:
        return f"{self._prefix}{self._numbers[node]}" + (f"_{part}" if node.span == 1 else "")

    def start(self, graph: Graph, first: str, count: str) -> list[str]:
        """Find up to `count` blocks from number `first` on. The loads come now, so that all are in flight together."""
        per_block = self._block // self._cell
        lines = [
            f"@cell = tl.arange(0, {self._cells})[:, None]",
            f"@lane = tl.arange(0, {self._width})[None, :]",
            f"@pair = tl.arange(0, {self._width // 2})[None, :]",
            f"@within = @cell % {per_block} * {self._cell}",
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
        lines, terms = self.compute(bound.value for bound in bounds), ["@holds"]
        lines.append("@holds = @cell >= 0")
        for value, how, limit in bounds:  # these come first, so that the codes need not stay live
            lines.append(f"@holds &= {self._over_cell(value, how)}[:, None] {'<' if how == 'max' else '>'} {limit}")
        lines += self.compute(others)
        for guard in others:
            if guard.span == 1:
                terms.append(f"({self._over_cell(guard, 'min', 'tl.where({}, 1, 0)')}[:, None] != 0)")
            else:
                terms.append(self.name(guard))
        holds = " & ".join(terms) if self._rows is Rows.WHOLE else f"({' & '.join(terms)}) | (@length == 0)"
        return self._own([*lines, f"{result} = tl.min(tl.min(tl.where({holds}, 1, 0), 1), 0) != 0"])

    def finish(self, graph: Graph) -> list[str]:
        """The work on blocks has branches. After it, each part is done before the next, so that few values are live."""
        lines = self.compute(node for node in in_order(graph.stores.values()) if node.span > 1)
        for field, value in graph.stores.items():
            lines += self._store(field, self.name(value), 0) if field.span > 1 else []
        stores = {field: value for field, value in graph.stores.items() if field.span == 1}
        for part in self._parts if stores else ():
            own = self.compute(stores.values(), [part])
            own += [
                line for field, value in stores.items() for line in self._store(field, self.name(value, part), part)
            ]
            # This always holds. Without a branch between them, the compilers would interleave the parts again.
            lines += [f"if scalars_at.to(tl.int32) != {-part}:", *(f"    {line}" for line in own)] if part else own
        return self._own(lines)

    def _own(self, lines: list[str]) -> list[str]:
        return [line.replace("@", f"{self._prefix}_") for line in lines]

    def _find_whole_cells(self, first: str, count: str, per_block: int) -> list[str]:
        """Past the end, threads repeat the last block and store the same bytes. So nothing needs a mask."""
        return [
            f"@start = {first} * {self._block}",
            f"@offset = tl.minimum(@cell // {per_block}, {count} - 1) * {self._block} + @within",
            "@index = (origin + @start).to(tl.int32) + @offset",
        ]

    def _find_cells(self, first: str, count: str, per_block: int) -> list[str]:
        return [
            f"@first_row = {first} // per_row",
            f"@block = ({first} - @first_row * per_row).to(tl.int32) + @cell // {per_block}",
            "@row_step = @block // per_row.to(tl.int32)",
            "@row = @first_row + @row_step",
            f"@column = (@block - @row_step * per_row.to(tl.int32)).to(tl.int64) * {self._block} + @within",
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
        lines.append(f"{name} = {(template or '{}.to(tl.int32)').format(f'{name}_raw')}")
        return lines + [f"{name} = tl.interleave({name} & 15, {name} >> 4)"] * (bits == 4)

    def _over_cell(self, node: Expr, how: str, as_int: str = "{}") -> str:
        parts = [as_int.format(self.name(node, part)) for part in self._parts]
        if self._rows is not Rows.WHOLE:
            neutral = f"tl.full((), {NEUTRAL[how]}, tl.int32)"
            parts = [f"tl.where(@inside{part}, {name}, {neutral})" for part, name in enumerate(parts)]
        return f"tl.{how}({functools.reduce(_COMBINATIONS[how].format, parts)}, 1)"

    def _reduce(self, node: Expr) -> str:
        how, result = node.detail, f"{self._over_cell(node.args[0], node.detail)}[:, None]"
        if (per_block := node.span // self._cell) == 1:
            return result
        # After a reshape, some releases of Triton give every thread a copy of all the cells, and of all their work.
        is_own = f"@cell // {per_block} == tl.arange(0, {self._cells // per_block})[None, :]"
        neutral = f"tl.full((), {NEUTRAL[how]}, tl.int32)"
        blocks = f"tl.{how}(tl.where({is_own}, {result}, {neutral}), 0)[None, :]"
        return f"tl.{how}(tl.where({is_own}, {blocks}, {neutral}), 1)[:, None]"

    def _place(self, field: Field, part: int) -> tuple[str, str | None]:
        """Pointers and their mask."""
        base = f"{self._items[address_item(field.buffer)]}.to(tl.pointer_type({_TYPES[field.bits]}))"
        is_whole, skipped = self._rows is Rows.WHOLE, part * self._width
        if field.span > 1:
            shift = field.span.bit_length() - 1
            if is_whole:
                base += f" + (@start >> {shift}) * {field.planes}"
                return f"{base} + (@offset >> {shift}) * {field.planes} + {field.plane}", None
            block = f"@row * ((columns + {field.span - 1}) >> {shift}) + (@column >> {shift})"
            return f"{base} + ({block}) * {field.planes} + {field.plane}", "@length > 0"
        if self._rows is not Rows.RAGGED:  # or Triton would give a thread more than a vector of the narrow codes
            base = f"tl.multiple_of({base}, {min(ALIGNMENT, self._vector * field.bits // 8)})"
        if field.bits != 4:
            cell = "@start + @offset" if is_whole else "(@row * columns + @column)"
            return f"{base} + {cell} + @lane + {skipped}", None if is_whole else f"@inside{part}"
        if is_whole:
            return f"{base} + @start // 2 + @offset // 2 + @pair + {skipped // 2}", None
        half = "{} // 2" if self._rows is Rows.ALIGNED else "({} + 1) // 2"
        cell = f"(@row * ({half.format('columns')}) + @column // 2)"
        return f"{base} + {cell} + @pair + {skipped // 2}", f"@pair + {skipped // 2} < {half.format('@length')}"

    def _store(self, field: Field, value: str, part: int) -> list[str]:
        """All cells of a block store its scales, and the same ones."""
        (pointers, mask), lines = self._place(field, part), []
        if field.bits == 4:
            codes = f"tl.where(@inside{part}, {value}, 0)" if self._rows is Rows.RAGGED else value
            lines.append(f"@even, @odd = tl.split(tl.reshape({codes}, {(self._cells, self._width // 2, 2)}))")
            value = "((@even & 15) | (@odd << 4))"
        return [*lines, f"tl.store({pointers}, {value}.to({_TYPES[field.bits]}){f', {mask}' if mask else ''})"]


def _as_load(node: Expr) -> tuple[Expr | None, str]:
    """The load whose bits this node only moves to the "top", or extends with their sign."""
    raised = node.args[0] if node.op is Op.SHR else node
    if raised.op is not Op.SHL or (load := raised.args[0]).op is not Op.LOAD or load.span > 1:
        return None, ""
    fits = raised.args[1].detail == node.args[1].detail == 32 - load.detail.bits
    return load if fits else None, "top" if raised is node else "signed"
