"""Vector code that transposes a row of a `channels_last` tensor, to row-major order or back."""

from llvmlite import ir
from numba.core import cgutils

from lowbit.kernels.cpu.lanes import BYTE, INT64, Lanes

_SIDE = 8  # of the squares that are transposed in registers


def emit_transpose(
    builder: ir.IRBuilder, bits: int, target: ir.Value, source: ir.Value, rows: ir.Value, columns: ir.Value
) -> None:
    """Transpose the matrix at the address `source`, whose elements have `bits` bits, into `target`."""
    element = ir.IntType(bits)
    target, source = (builder.inttoptr(address, element.as_pointer()) for address in (target, source))

    def squares(side: int, row_range: tuple[ir.Value, ir.Value], column_range: tuple[ir.Value, ir.Value]) -> None:
        lanes = Lanes(builder, side)

        def position(major: ir.Value, offset: int, length: ir.Value, minor: ir.Value) -> ir.Value:
            return builder.add(builder.mul(builder.add(major, INT64(offset)), length), minor)

        with (
            cgutils.for_range_slice(builder, *row_range, INT64(side)) as (row, _),
            cgutils.for_range_slice(builder, *column_range, INT64(side)) as (column, _),
        ):
            if side > 1:  # the next matrix, in the order of memory
                done = builder.add(builder.mul(row, columns), builder.mul(column, INT64(side)))
                ahead = builder.add(builder.mul(rows, columns), done)
                Lanes(builder, side * side).prefetch(builder.bitcast(source, BYTE.as_pointer()), ahead, bits)
            square = [lanes.read(source, position(row, offset, columns, column), element) for offset in range(side)]
            for offset, vector in enumerate(lanes.transpose(square)):
                lanes.write(target, position(column, offset, rows, row), vector)

    whole_rows, whole_columns = (builder.and_(length, INT64(-_SIDE)) for length in (rows, columns))
    squares(_SIDE, (INT64(0), whole_rows), (INT64(0), whole_columns))
    squares(1, (whole_rows, rows), (INT64(0), whole_columns))
    with cgutils.for_range_slice(builder, whole_columns, columns, INT64(1)) as (column, _):
        squares(1, (INT64(0), rows), (column, builder.add(column, INT64(1))))
