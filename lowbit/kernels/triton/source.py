"""Writes a program as the source of a Triton kernel.

A kernel instance takes a tile of cells, where a cell is the program's smallest block. The blocks of all
rows are numbered through, so a tile may span rows and a ragged row wastes less than one block.
"""

from lowbit.formats.expr import NEUTRAL, UNIFORM, Expr
from lowbit.kernels.job import TABLE_HEADER
from lowbit.kernels.program import Field, Program

# The "aligned" variant promises row lengths that are multiples of this, and buffers at multiples of 16 bytes.
ALIGNMENT = 16

_MIN_TILE = 1024
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_TEMPLATES = {name: f"{{0}} {symbol} {{1}}" for name, symbol in (_OPERATORS | {"less": "<", "equal": "=="}).items()} | {
    "where": "tl.where({0}, {1}, {2})",
    "div": "tl.div_rn({0}, {1})",  # `/` and `tl.sqrt` are approximate on a GPU
    "sqrt": "tl.sqrt_rn({0})",
    "fma": "tl.fma({0}, {1}, {2})",
    "as_int": "{0}.to(tl.int32, bitcast=True)",
    "as_float": "{0}.to(tl.float32, bitcast=True)",
    "to_float": "{0}.to(tl.float32)",
    "truncate": "{0}.to(tl.int32)",
}
# The interpreter rounds the product of `tl.fma`, which hardware does not.
_INTERPRETED_FMA = "({0}.to(tl.float64) * {1}.to(tl.float64) + {2}.to(tl.float64)).to(tl.float32)"
_TYPES = {4: "tl.uint8", 8: "tl.uint8", 16: "tl.uint16", 32: "tl.int32"}


def tile_size(program: Program) -> int:
    return max([_MIN_TILE, *program.block_sizes])


def block_size(program: Program) -> int:
    """The largest block, in which rows are counted."""
    return max(program.block_sizes, default=256)


def kernel_source(program: Program, aligned: bool, interpreted: bool) -> str:
    """Defines `kernel(table, jobs, entry_size)`. Each entry of the table ends with the number of its first tile."""
    lines = _Writer(program, aligned, interpreted).lines
    return "def kernel(table, jobs, entry_size):\n" + "".join(f"    {line}\n" for line in lines)


class _Writer:
    def __init__(self, program: Program, aligned: bool, interpreted: bool) -> None:
        self.aligned, self.block = aligned, block_size(program)
        self.cell = min(program.block_sizes, default=self.block)
        self.cells = tile_size(program) // self.cell
        self.templates = _TEMPLATES | ({"fma": _INTERPRETED_FMA} if interpreted else {})
        self.lines = [*self._find_job(), *self._find_cells()]
        graph = program.general
        self.names = {node: f"v{number}" for number, node in enumerate(graph.nodes)}
        # Loads come first, so that they are all in flight together.
        for node in sorted(graph.nodes, key=lambda node: node.op != "load"):
            self.lines.append(f"{self.names[node]} = {self._expression(node)}")
        self.lines.append("tl.debug_barrier()  # every thread has read the old scales")
        for field, value in graph.stores.items():
            self._store(field, self.names[value])

    def _find_job(self) -> list[str]:
        return [
            "tile = tl.program_id(0)",
            "job = tile * 0",
            "candidates = jobs + job",
            "while candidates > 1:",
            "    half = candidates // 2",
            "    job = tl.where(tl.load(table + (job + half + 1) * entry_size - 1) <= tile, job + half, job)",
            "    candidates -= half",
            "entry = table + job * entry_size",
            *(f"{name} = tl.load(entry + {position})" for position, name in enumerate(TABLE_HEADER)),
            # Triton sees from this that whole vectors are inside a row, or outside it.
            *([f"columns = columns // {ALIGNMENT} * {ALIGNMENT}"] if self.aligned else []),
        ]

    def _find_cells(self) -> list[str]:
        block, cell, per_block = self.block, self.cell, self.block // self.cell
        return [
            f"per_row = (columns + {block - 1}) // {block}",
            f"first = (tile - tl.load(entry + entry_size - 1)) * {self.cells // per_block}",
            "first_row = first // per_row",
            f"cell = tl.arange(0, {self.cells})[:, None]",
            f"block = (first - first_row * per_row).to(tl.int32) + cell // {per_block}",
            "row_step = block // per_row.to(tl.int32)",
            "row = first_row + row_step",
            f"column = (block - row_step * per_row.to(tl.int32)).to(tl.int64) * {block} + cell % {per_block} * {cell}",
            f"length = tl.where(row < rows, tl.maximum(tl.minimum(columns - column, {cell}), 0), 0).to(tl.int32)",
            *([f"length = length // {ALIGNMENT} * {ALIGNMENT}"] if self.aligned else []),
            f"lane = tl.arange(0, {cell})[None, :]",
            f"pair = tl.arange(0, {cell // 2})[None, :]",
            "inside = lane < length",
        ]

    def _expression(self, node: Expr) -> str:
        args = [self.names[arg] for arg in node.args]
        match node.op:
            case "constant":
                return f"tl.full((), {node.detail}, {'tl.int1' if node.kind == 'bool' else 'tl.int32'})"
            case "scalar":
                return f"tl.load(scalars.to(tl.pointer_type(tl.float32)) + {node.detail})"
            case "key" | "step":
                return f"{node.op}.to(tl.int32)"
            case "index":
                return "(origin + row * pitch + column).to(tl.int32) + lane"
            case "load":
                return self._load(node.detail)
            case "lookup":
                return _select(node.detail, args[0])
            case "reduce":
                return self._reduce(node, args[0])
        if node.op in ("fma", "div") and node.span != UNIFORM:  # these do not broadcast by themselves
            shape = (self.cells, self.cell if node.span == 1 else 1)
            args = [f"tl.broadcast_to({arg}, {shape})" for arg in args]
        return self.templates[node.op].format(*args)

    def _reduce(self, node: Expr, argument: str) -> str:
        neutral = f"tl.full((), {NEUTRAL[node.detail]}, tl.int32)"
        result = f"tl.{node.detail}(tl.where(inside, {argument}, {neutral}), 1)"
        if (per_block := node.span // self.cell) > 1:
            shape = (self.cells // per_block, per_block)
            result = f"tl.broadcast_to(tl.{node.detail}(tl.reshape({result}, {shape}), 1)[:, None], {shape})"
            return f"tl.reshape({result}, {(self.cells, 1)})"
        return f"{result}[:, None]"

    def _place(self, field: Field) -> tuple[str, str]:
        """Pointers and their mask."""
        base = f"tl.load(entry + {len(TABLE_HEADER) + field.buffer}).to(tl.pointer_type({_TYPES[field.bits]}))"
        if field.span > 1:
            block = f"row * ((columns + {field.span - 1}) // {field.span}) + column // {field.span}"
            return f"{base} + ({block}) * {field.planes} + {field.plane}", "length > 0"
        if self.aligned:  # eight elements for each thread, which is one 128-bit load of BF16
            base = f"tl.multiple_of({base}, {min(16, field.bits)})"
        if field.bits != 4:
            return f"{base} + (row * columns + column) + lane", "inside"
        row_bytes, length = (f"{name} // 2" if self.aligned else f"({name} + 1) // 2" for name in ("columns", "length"))
        return f"{base} + (row * ({row_bytes}) + column // 2) + pair", f"pair < {length}"

    def _load(self, field: Field) -> str:
        pointers, mask = self._place(field)
        loaded = f"tl.load({pointers}, mask={mask}, other=0).to(tl.int32)"
        if field.bits != 4:
            return loaded
        self.lines.append(f"both = {loaded}")
        return "tl.interleave(both & 15, both >> 4)"

    def _store(self, field: Field, value: str) -> None:
        pointers, mask = self._place(field)
        if field.span > 1:
            mask = f"({mask}) & (column % {field.span} == 0)"
        elif field.bits == 4:
            shape = (self.cells, self.cell // 2, 2)
            self.lines.append(f"even, odd = tl.split(tl.reshape(tl.where(inside, {value} & 15, 0), {shape}))")
            value = "(even | (odd << 4))"
        self.lines.append(f"tl.store({pointers}, {value}.to({_TYPES[field.bits]}), mask={mask})")


def _select(table: tuple[float, ...], index: str) -> str:
    if len(table) == 1:
        return f"tl.full((), float('{table[0]!r}'), tl.float32)"
    half = len(table) // 2
    return f"tl.where(({index} & {half}) == 0, {_select(table[:half], index)}, {_select(table[half:], index)})"
