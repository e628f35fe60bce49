"""Writes a product with a quantized weight as a Triton kernel.

An instance takes a few rows of one matrix. Each thread loads sixteen consecutive codes of each row as whole words, and
decodes them in registers. So all values have one shape, and the threads exchange nothing until their sums are added.
"""

import functools
from collections.abc import Callable

import torch

from lowbit.formats.layout import ceil_div
from lowbit.ir import UNIFORM, Expr, Op, in_order
from lowbit.kernels.product import COLUMN_MULTIPLE, Conversion, Launch, Product, ProductJob
from lowbit.kernels.triton import jit
from lowbit.kernels.triton.dialects import INTERPRETED, PORTABLE, Dialect

_ROWS, _THREADS, _CELL = 4, 64, COLUMN_MULTIPLE
PRODUCT_OPTIONS = {"num_warps": _THREADS // 32, "enable_fp_fusion": False}


@functools.cache
def product_launch(product: Product, device: torch.device) -> Launch:
    source = product_source(product, INTERPRETED if jit.IS_INTERPRETED else PORTABLE)
    with jit.COMPILING:
        run = jit.launcher(jit.from_source(source), device, PRODUCT_OPTIONS)
    return lambda job, addresses: run((ceil_div(job.rows, _ROWS) * job.matrices, 1, 1), *job, *addresses)


def product_source(product: Product, dialect: Dialect) -> str:
    """Defines `kernel(*job, *addresses)`. Every argument is an int64."""
    names = [*ProductJob._fields, *(f"buffer{n}" for n in range(len(product.decode.program.buffers) - 1))]
    inputs, writer = range(product.rows_at_once), _Writer(dialect)
    # Past the end, the last row and the last input are computed again, and not stored.
    lines = [
        *(f"{name} = {name}.to(tl.int64)" for name in names),
        f"tiles = (rows + {_ROWS - 1}) // {_ROWS}",
        "matrix = tl.program_id(0) // tiles",
        f"own_row = tl.program_id(0) % tiles * {_ROWS} + tl.arange(0, {_ROWS})[:, None]",
        "row = matrix * rows + tl.minimum(own_row, rows - 1)",
        f"thread = tl.arange(0, {_THREADS})[None, :]",
        f"bounds = {_pointer('ends', 32)} + matrix",
        "start = tl.maximum(tl.load(bounds - 1, (ends != 0) & (matrix > 0), 0).to(tl.int64), 0)",
        "stop = tl.where(ends != 0, tl.minimum(tl.load(bounds, ends != 0, 0).to(tl.int64), input_rows), input_rows)",
        "while start < stop:",
    ]
    body = [f"sums{n} = tl.zeros(({_ROWS}, {_THREADS}), tl.float32)" for n in inputs]
    body += ["done = columns * 0", "while done < columns:", *_indented(_add_products(product, writer))]
    body += [line for n in inputs for line in _store(product, writer, n)] + [f"start += {len(inputs)}"]
    return "\n".join([f"def kernel({', '.join(names)}):", *_indented([*lines, *_indented(body)]), ""])


def _add_products(product: Product, writer: "_Writer") -> list[str]:
    decode, (input_load,), inputs = product.decode, product.widen.loads, range(product.rows_at_once)
    lines = [
        f"is_inside = done + thread * {_CELL} < columns",
        f"column = tl.where(is_inside, done + thread * {_CELL}, 0)",
    ]
    shared: dict[Expr, str] = {}
    readers: dict[Expr, Callable[[int], str]] = {}
    for load in decode.loads:
        buffer, (_, bits, span, *_) = f"buffer{decode.buffer_number(load)}", load.detail
        if span == 1:
            readers[load] = _load_cell(lines, writer, buffer, "row * columns + column", bits)
        else:
            place = f"row * ((columns + {span - 1}) // {span}) + column // {span}"
            shared[load] = writer.assign(lines, f"tl.load({_pointer(buffer, bits)} + {place}).to(tl.int32)")
    for node in in_order([decode.result]):
        if node.span > 1:
            writer.evaluate(lines, node, shared)
    places = [f"tl.minimum(start + {n}, stop - 1) * columns + column" for n in inputs]
    cells = [_load_cell(lines, writer, "inputs", place, input_load.detail.bits) for place in places]
    lines += [f"part{n} = tl.zeros(({_ROWS}, {_THREADS}), tl.float32)" for n in inputs]
    for lane in range(_CELL):
        codes = {load: writer.assign(lines, read(lane)) for load, read in readers.items()}
        weight = writer.as_float(lines, decode, shared | codes)
        for n, read in enumerate(cells):
            value = writer.as_float(lines, product.widen, {input_load: writer.assign(lines, read(lane))})
            lines.append(f"part{n} = tl.fma({weight}, tl.broadcast_to({value}, ({_ROWS}, {_THREADS})), part{n})")
    return [*lines, *(f"sums{n} += tl.where(is_inside, part{n}, 0.0)" for n in inputs), f"done += {_THREADS * _CELL}"]


def _load_cell(lines: list[str], writer: "_Writer", buffer: str, first: str, bits: int) -> Callable[[int], str]:
    """Loads a thread's items from element `first` on. The result gives the expression for each."""
    word_bits = min(_CELL * bits, 64)
    per_word = word_bits // bits
    pointer = writer.assign(lines, f"{_pointer(buffer, word_bits)} + ({first}) // {per_word}")
    halves = []
    for number in range(_CELL // per_word):
        word = writer.assign(lines, f"tl.load({pointer} + {number})")
        halves += [writer.assign(lines, f"({word} >> {shift}).to(tl.int32)") for shift in range(0, word_bits, 32)]
    if bits == 32:
        return halves.__getitem__
    return lambda lane: f"({halves[lane * bits // 32]} >> {lane * bits % 32}) & {(1 << bits) - 1}"


def _store(product: Product, writer: "_Writer", n: int) -> list[str]:
    (load,), lines = product.widen.loads, list[str]()
    bits = load.detail.bits
    given = f"tl.load({_pointer('bias', bits)} + own_row, own_row < tl.where(bias != 0, rows, 0), 0).to(tl.int32)"
    bias = writer.as_float(lines, product.widen, {load: writer.assign(lines, given)})
    total = writer.assign(lines, f"(tl.sum(sums{n}, 1)[:, None] + {bias}).to(tl.int32, bitcast=True)")
    result = writer.evaluate(lines, product.narrow.result, {product.narrow.loads[0]: total})
    place = f"{_pointer('output', bits)} + (start + {n}) * rows + own_row"
    return [*lines, f"tl.store({place}, {result}.to({_type(bits)}), own_row < tl.where(start + {n} < stop, rows, 0))"]


class _Writer:
    """Gives each value a variable of its own."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._count = dialect, 0

    def assign(self, lines: list[str], expression: str) -> str:
        self._count += 1
        lines.append(f"v{self._count} = {expression}")
        return f"v{self._count}"

    def evaluate(self, lines: list[str], root: Expr, names: dict[Expr, str]) -> str:
        """`names` has the loads, and gets every node that is computed."""
        for node in in_order([root], names.__contains__):
            if node not in names:
                names[node] = self.assign(lines, self._expression(node, [names[arg] for arg in node.args]))
        return names[root]

    def as_float(self, lines: list[str], conversion: Conversion, names: dict[Expr, str]) -> str:
        return self.assign(lines, f"{self.evaluate(lines, conversion.result, names)}.to(tl.float32, bitcast=True)")

    def _expression(self, node: Expr, args: list[str]) -> str:
        if node.op is Op.CONSTANT:
            return f"tl.full((), {node.detail}, {'tl.int1' if node.kind == 'bool' else 'tl.int32'})"
        if node.op is Op.LOOKUP:
            return self._dialect.lookup(node.detail, args[0])
        if node.op in (Op.FMA, Op.DIV) and node.span != UNIFORM:  # these do not broadcast by themselves
            args = [f"tl.broadcast_to({arg}, ({_ROWS}, {_THREADS}))" for arg in args]
        return self._dialect.template_for(node).format(*args)


def _type(bits: int) -> str:
    return f"tl.{'int' if bits >= 32 else 'uint'}{bits}"


def _pointer(address: str, bits: int) -> str:
    return f"{address}.to(tl.pointer_type({_type(bits)}))"


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
