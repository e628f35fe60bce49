"""LLVM vector instructions for each operation of an `Expr`."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils, registry

from lowbit.ir import Expr, Op

BYTE, INT16, INT32, INT64 = map(ir.IntType, (8, 16, 32, 64))
FLOAT = ir.FloatType()
TYPES = {"float": FLOAT, "int": INT32, "bool": ir.IntType(1)}

_INTEGER_OPERATIONS = {Op.AND: "and_", Op.OR: "or_", Op.SHR: "ashr"}
_COMPARISONS = {Op.LESS: "<", Op.AT_MOST: "<=", Op.EQUAL: "=="}
_REDUCTIONS = {"max": "smax", "min": "smin", "and": "and"}
_CASTS = {Op.AS_INT: "bitcast", Op.AS_FLOAT: "bitcast", Op.TO_FLOAT: "sitofp", Op.TRUNCATE: "fptosi"}


@functools.cache
def has_avx512() -> bool:
    return "+avx512f" in registry.cpu_target.target_context.codegen().magic_tuple()[-1]


def allocate(builder: ir.IRBuilder, count: int) -> ir.Value:
    """Room on the stack for that many values of 32 bits, from the start of a cache line."""
    memory = cgutils.alloca_once(builder, INT32, size=count)
    memory.align = 64
    return memory


@contextmanager
def loop(builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: int) -> Iterator[ir.Value]:
    with cgutils.for_range_slice(builder, start, stop, INT64(step)) as (position, _):
        yield position


class Lanes:
    """Emits operations on `count` values at once. No fast-math flag is set, so results are exact."""

    def __init__(self, builder: ir.IRBuilder, count: int) -> None:
        self.builder, self.count = builder, count
        self._masks: dict[ir.Value, ir.Value] = {}

    def type(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType(element, self.count)

    def constant(self, element: ir.Type, value: int) -> ir.Constant:
        return self.type(element)([value] * self.count)

    def splat(self, scalar: ir.Value) -> ir.Value:
        single = self.builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, INT32(0))
        return self._shuffle(single, single, [0] * self.count)

    def first(self, vector: ir.Value) -> ir.Value:
        return self.builder.extract_element(vector, INT32(0))

    def counting_from(self, start: ir.Value) -> ir.Value:
        return self.builder.add(self.splat(start), self.type(INT32)(list(range(self.count))))

    def apply(self, node: Expr, args: Sequence[ir.Value]) -> ir.Value:
        builder, op = self.builder, node.op
        if op is Op.WHERE:
            return builder.select(*args)
        if op in (Op.SQRT, Op.FMA):
            return self._call(f"llvm.{op.value}.v{self.count}f32", args[0].type, args)
        if op is Op.LOOKUP:
            return self._lookup(node.detail, args[0])
        if op in _CASTS:
            return getattr(builder, _CASTS[op])(args[0], self.type(TYPES[node.kind]))
        if node.args[0].kind == "bool" and self.count > 1 and _compares_floats(node) and not has_avx512():
            mask = getattr(builder, _INTEGER_OPERATIONS.get(op, op.value))(*map(self._mask_of, args))
            result = builder.icmp_signed("<", mask, self.constant(INT32, 0))
            self._masks[result] = mask
            return result
        on_floats = node.args[0].kind == "float"
        compare = builder.fcmp_ordered if on_floats else builder.icmp_signed
        if op in _COMPARISONS:
            return compare(_COMPARISONS[op], *args)
        if op in (Op.MIN, Op.MAX):  # the form of x86's own instructions
            return builder.select(compare("<" if op is Op.MIN else ">", args[1], args[0]), args[1], args[0])
        if op is Op.LIMIT:
            below = builder.select(compare("<", args[1], args[0]), args[1], args[0])
            return builder.select(compare(">", lowest := builder.fneg(args[1]), below), lowest, below)
        return getattr(builder, f"f{op.value}" if on_floats else _INTEGER_OPERATIONS.get(op, op.value))(*args)

    def fma(self, *args: ir.Value) -> ir.Value:
        return self._call(f"llvm.fma.v{self.count}f32", args[0].type, args)

    def totals(self, vectors: list[ir.Value]) -> ir.Value:
        """A lane for each vector of floats, with the sum of its lanes. Their number is a power of two."""
        count = len(vectors)
        while len(vectors) > 1 or vectors[0].type.count > count:
            pairs = list(zip(vectors[::2], vectors[1::2])) or [(vectors[0], vectors[0])]
            length = vectors[0].type.count * min(len(vectors), 2)
            vectors = [
                self.builder.fadd(*(self._shuffle(*pair, range(first, length, 2)) for first in (0, 1)))
                for pair in pairs
            ]
        return vectors[0]

    def combine(self, how: str, left: ir.Value, right: ir.Value) -> ir.Value:
        """The "max" or "min" of two integers."""
        return self.builder.select(self.builder.icmp_signed(">" if how == "max" else "<", left, right), left, right)

    def fold(self, how: str, vector: ir.Value, count: int) -> ir.Value:
        """Combine halves until `count` lanes are left."""
        while (half := vector.type.count // 2) >= count:
            halves = (self._shuffle(vector, vector, range(first, first + half)) for first in (0, half))
            vector = self.combine(how, *halves)
        return vector

    def reduce(self, how: str, vector: ir.Value) -> ir.Value:
        element = vector.type.element
        return self._call(f"llvm.vector.reduce.{_REDUCTIONS[how]}.v{self.count}{element}", element, [vector])

    def transpose(self, rows: list[ir.Value]) -> list[ir.Value]:
        """Of a square. Each round swaps the off-diagonal quarters of ever larger squares."""
        for side in (1 << power for power in range(self.count.bit_length() - 1)):
            upper = [lane - side + self.count if lane & side else lane for lane in range(self.count)]
            lower = [lane + side for lane in upper]
            rows = [
                self._shuffle(rows[row & ~side], rows[row | side], lower if row & side else upper)
                for row in range(self.count)
            ]
        return rows

    def read(self, base: ir.Value, position: ir.Value, element: ir.Type) -> ir.Value:
        return self.builder.load(self._pointer(base, position, element), align=1)

    def write(self, base: ir.Value, position: ir.Value, vector: ir.Value) -> None:
        self.builder.store(vector, self._pointer(base, position, vector.type.element), align=1)

    def prefetch(self, base: ir.Value, position: ir.Value, bits: int) -> None:
        """Start to fetch what `load` would read. An address past the end does no harm."""
        first = self.builder.ashr(self.builder.mul(position, INT64(bits)), INT64(3))
        for line in range(0, self.count * bits // 8, 64):
            address = self.builder.gep(base, [self.builder.add(first, INT64(line))])
            self._call("llvm.prefetch.p0", ir.VoidType(), [address, INT32(0), INT32(3), INT32(1)])

    def load(self, base: ir.Value, position: ir.Value, bits: int) -> ir.Value:
        """Unsigned integers of `bits` bits, widened to 32."""
        builder = self.builder
        if bits >= 8:
            return builder.zext(self.read(base, position, ir.IntType(bits)), self.type(INT32))
        byte = builder.udiv(position, INT64(8 // bits))
        if self.count == 1:
            items = builder.lshr(self.read(base, byte, BYTE), self._shift_in_byte(position, bits))
            return builder.and_(builder.zext(items, self.type(INT32)), self.constant(INT32, (1 << bits) - 1))
        # Several lanes each get a copy of one word, and shift their own code to its top.
        first, word, lanes = builder.gep(base, [byte]), Lanes(builder, 1), min(self.count, 32 // bits)
        words = (word.load(first, INT64(n), lanes * bits) for n in range(self.count // lanes))
        copies = [self._shuffle(each, each, [0] * lanes) for each in words]
        while len(copies) > 1:
            copies = [self._shuffle(a, b, range(2 * a.type.count)) for a, b in zip(copies[::2], copies[1::2])]
        raised = builder.shl(copies[0], self.type(INT32)([32 - bits - n % lanes * bits for n in range(self.count)]))
        return builder.lshr(raised, self.constant(INT32, 32 - bits))

    def load_repeated(self, base: ir.Value, position: ir.Value, bits: int, times: int) -> ir.Value:
        """As if each integer were stored `times` times in a row. `position` is a multiple of the number of lanes."""
        items = Lanes(self.builder, max(self.count // times, 1)).load(
            base, self.builder.udiv(position, INT64(times)), bits
        )
        return self._shuffle(items, items, [lane // times for lane in range(self.count)])

    def look_up_nibbles(self, table: ir.Value, base: ir.Value, position: ir.Value) -> ir.Value:
        """With AVX-512, `table[code]` for sixteen 4-bit codes, in the order of `in_order_of_nibbles`."""
        builder = self.builder
        words = Lanes(builder, 1).read(base, builder.lshr(position, INT64(4)), INT64)
        copies = builder.bitcast(self._shuffle(words, words, [0] * 8), self.type(INT32))
        codes = builder.lshr(copies, self.type(INT32)([lane // 2 * 4 for lane in range(16)]))
        return self._call("llvm.x86.avx512.permvar.sf.512", table.type, [table, codes])  # it ignores the higher bits

    def in_order_of_nibbles(self, vector: ir.Value) -> ir.Value:
        return self._shuffle(vector, vector, [lane // 2 + lane % 2 * 8 for lane in range(16)])

    def store(self, base: ir.Value, position: ir.Value, bits: int, vector: ir.Value) -> None:
        """Store the low `bits` bits of each integer."""
        builder = self.builder
        if bits >= 8:
            self.write(base, position, builder.trunc(vector, self.type(ir.IntType(bits))))
            return
        byte, lanes, mask = builder.udiv(position, INT64(8 // bits)), self, (1 << bits) - 1
        codes = builder.trunc(builder.and_(vector, self.constant(INT32, mask)), self.type(BYTE))
        if self.count == 1:
            shift = self._shift_in_byte(position, bits)
            others = builder.and_(
                self.read(base, byte, BYTE), builder.not_(builder.shl(self.constant(BYTE, mask), shift))
            )
            codes = builder.or_(others, builder.shl(codes, shift))
        while self.count > 1 and bits < 8:  # each round joins neighbours
            lanes = Lanes(builder, lanes.count // 2)
            wide = builder.bitcast(codes, lanes.type(INT16))
            joined = builder.or_(wide, builder.lshr(wide, lanes.constant(INT16, 8 - bits)))
            codes, bits = builder.trunc(joined, lanes.type(BYTE)), 2 * bits
        lanes.write(base, byte, codes)

    def _mask_of(self, condition: ir.Value) -> ir.Value:
        """32 bits for each bool. Without the fence, LLVM would pack them into bytes to combine them."""
        if condition not in self._masks:
            bits = self.builder.bitcast(self.builder.sext(condition, self.type(INT32)), self.type(FLOAT))
            fenced = self._call(f"llvm.arithmetic.fence.v{self.count}f32", bits.type, [bits])
            self._masks[condition] = self.builder.bitcast(fenced, self.type(INT32))
        return self._masks[condition]

    def _lookup(self, entries: Sequence[float], indices: ir.Value) -> ir.Value:
        """Eight lanes at a time, a pattern that LLVM turns into one permutation where the CPU has it."""
        builder = self.builder
        if self.count > 8:
            half = Lanes(builder, self.count // 2)
            parts = [self._shuffle(indices, indices, range(first, first + half.count)) for first in (0, half.count)]
            return self._shuffle(half._lookup(entries, parts[0]), half._lookup(entries, parts[1]), range(self.count))
        table = ir.VectorType(FLOAT, 8)([entries[position % len(entries)] for position in range(8)])
        result = self.type(FLOAT)(None)
        for lane in map(INT32, range(self.count)):
            entry = builder.extract_element(table, builder.extract_element(indices, lane))
            result = builder.insert_element(result, entry, lane)
        return result

    def _shift_in_byte(self, position: ir.Value, bits: int) -> ir.Value:
        return self.splat(self.builder.and_(self.builder.mul(self.builder.trunc(position, BYTE), BYTE(bits)), BYTE(7)))

    def _pointer(self, base: ir.Value, position: ir.Value, element: ir.Type) -> ir.Value:
        first = self.builder.gep(self.builder.bitcast(base, element.as_pointer()), [position])
        return self.builder.bitcast(first, self.type(element).as_pointer())

    def _shuffle(self, left: ir.Value, right: ir.Value, order: Sequence[int]) -> ir.Value:
        return self.builder.shuffle_vector(left, right, ir.VectorType(INT32, len(order))(list(order)))

    def _call(self, name: str, result: ir.Type, args: Sequence[ir.Value]) -> ir.Value:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), args)


def _compares_floats(node: Expr) -> bool:
    """Comparisons of codes are best left to LLVM, which does them on the bytes."""
    return any(arg.kind == "float" or (arg.kind == "bool" and _compares_floats(arg)) for arg in node.args)
