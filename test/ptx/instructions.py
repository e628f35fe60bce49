"""What each instruction does. An instruction or a modifier that is not here raises, so none is silently wrong."""

import functools
import operator

import numpy as np

from ptx.parser import elements_of

INSTRUCTIONS = {}
_NAN = np.uint32(0x7FFFFFFF).view(np.float32)  # the only one that NVIDIA's arithmetic gives
_TYPES = {"pred", "f32", *(f"{kind}{bits}" for kind in "bus" for bits in (8, 16, 32, 64))}


@functools.cache
def dtype_of(type):
    return np.dtype({"b": "u", "u": "u", "s": "i", "f": "f"}[type[0]] + str(int(type[1:]) // 8))


def instruction(names, known=""):
    """Registers `function(machine, name, modifiers, *operands)`. Beside types, it knows these modifiers."""

    def register(function):
        def checked(name, machine, modifiers, *operands):
            if unknown := set(modifiers) - _TYPES - set(known.split()):
                raise NotImplementedError(f"{name} with {unknown}")
            function(machine, name, modifiers, *operands)

        INSTRUCTIONS.update({name: functools.partial(checked, name) for name in names.split()})

    return register


def _flushed(x, modifiers):
    return np.where(abs(x) < 2.0**-126, np.copysign(0, x), x).astype(x.dtype) if "ftz" in modifiers else x


def _float_extreme(name, modifiers, *values):
    """-0 is below +0. A NaN loses, unless the instruction says otherwise."""
    if "abs" in modifiers:
        signs = functools.reduce(operator.xor, map(np.signbit, values))
        magnitude = _float_extreme(name, set(modifiers) - {"abs"}, *map(abs, values))
        return np.where(signs & ("xorsign" in modifiers), -magnitude, magnitude)
    result = functools.reduce(getattr(np, f"{name}imum" if "NaN" in modifiers else f"f{name}"), values)
    signs = [np.signbit(x) & ~np.isnan(x) for x in values]
    is_negative = np.any(signs, 0) if name == "min" else np.all([x | np.isnan(y) for x, y in zip(signs, values)], 0)
    return np.where(result == 0, np.where(is_negative, -0.0, 0.0), result)


_FLOAT = {  # in FP64, which holds every product exactly
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda x, y, z: x * y + z,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_INTEGER = {
    **{name: _FLOAT[name] for name in ("add", "sub", "neg", "abs")},
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "rem": np.fmod,
    "div": lambda x, y: (x - np.fmod(x, y)) // y,
    "popc": np.bitwise_count,
}


@instruction(" ".join({*_FLOAT, *_INTEGER, "mad"}), "rn approx ftz NaN xorsign abs lo hi wide")
def _arithmetic(machine, name, modifiers, target, *sources):
    type = modifiers[-1]
    if type == "f32":
        values = [_flushed(machine.read(each, type), modifiers).astype(np.float64) for each in sources]
        result = _FLOAT[name](*values) if name in _FLOAT else _float_extreme(name, modifiers, *values)
        if name == "sqrt" and "approx" in modifiers:  # as wrong as the manual allows, in either direction
            result *= 1 + 2.0**-23 * (machine.thread % 3 - 1)
        result = np.where(np.isnan(result), _NAN, _flushed(result.astype(np.float32), modifiers))
    elif name in ("mul", "mad"):
        bits = int(type[1:])
        result_type = f"{type[0]}{2 * bits}" if "wide" in modifiers else type
        x, y = (machine.read(each, type).astype(dtype_of(f"{type[0]}64")) for each in sources[:2])
        assert "lo" in modifiers or bits < 64
        result = (x * y >> bits * ("hi" in modifiers)).astype(dtype_of(result_type))
        result = result + machine.read(sources[2], result_type) if name == "mad" else result
    else:
        result = _INTEGER[name](*(machine.read(each, type) for each in sources))
    machine.write(target, result)


@instruction("copysign")
def _copy_sign(machine, name, modifiers, target, sign, magnitude):
    machine.write(target, np.copysign(machine.read(magnitude, "f32"), machine.read(sign, "f32")))


@instruction("lop3")
def _look_up_bits(machine, name, modifiers, target, *sources):
    *values, table = (machine.read(each, "b32") for each in sources)
    result = np.zeros_like(table)
    for row in range(8):
        chosen = [value if row >> (2 - place) & 1 else ~value for place, value in enumerate(values)]
        result |= functools.reduce(operator.and_, chosen) * (table >> row & 1)
    machine.write(target, result)


@instruction("shl shr")
def _shift(machine, name, modifiers, target, source, count):
    """NumPy, like PTX, shifts everything out where the count is too large."""
    value = machine.read(source, modifiers[-1])
    count = np.minimum(machine.read(count, "u32"), 64).astype(value.dtype)
    machine.write(target, value << count if name == "shl" else value >> count)


def _joined(machine, low, high):
    return machine.read(low, "b32").astype(np.uint64) | machine.read(high, "b32").astype(np.uint64) << 32


@instruction("shf", "l r wrap clamp")
def _funnel_shift(machine, name, modifiers, target, low, high, count):
    both, count = _joined(machine, low, high), machine.read(count, "u32")
    count = count % 32 if "wrap" in modifiers else np.minimum(count, 32)
    machine.write(target, (both << count >> 32 if "l" in modifiers else both >> count).astype(np.uint32))


@instruction("bfe")
def _extract_field(machine, name, modifiers, target, source, start, length):
    value, start = machine.read(source, modifiers[-1]), int(start, 0)
    above = max(8 * value.itemsize - start - int(length, 0), 0)
    machine.write(target, value << above >> (above + start))


@instruction("bfi")
def _insert_field(machine, name, modifiers, target, field, base, start, length):
    field, base = (machine.read(each, modifiers[-1]) for each in (field, base))
    mask = base.dtype.type(2 ** int(length, 0) - 1) << int(start, 0)
    machine.write(target, base & ~mask | field << int(start, 0) & mask)


@instruction("prmt")
def _permute_bytes(machine, name, modifiers, target, low, high, selectors):
    both, result = _joined(machine, low, high), 0
    for place in range(4):
        selector = machine.read(selectors, "b32") >> 4 * place
        byte = both >> 8 * (selector & 7) & 255
        result |= np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
    machine.write(target, result)


@instruction("setp", "eq ne lt le gt ge lo ls hi hs equ neu ltu leu gtu geu num nan")
def _compare(machine, name, modifiers, target, left, right):
    how = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(modifiers[0], modifiers[0])
    x, y = (machine.read(each, modifiers[-1]) for each in (left, right))
    has_nan = (x != x) | (y != y)
    if_ordered = how == "num" if how in ("num", "nan") else getattr(operator, how[:2])(x, y)
    machine.write(target, np.where(has_nan, how == "nan" or how.endswith("u"), if_ordered))


@instruction("selp")
def _select(machine, name, modifiers, target, if_true, if_false, condition):
    choices = (machine.read(each, modifiers[-1]) for each in (if_true, if_false))
    machine.write(target, np.where(machine.read(condition, "pred"), *choices))


@instruction("cvt", "rn rzi")
def _convert(machine, name, modifiers, target, source):
    value, dtype = machine.read(source, modifiers[-1]), dtype_of(modifiers[-2])
    value = np.trunc(value) if "rzi" in modifiers else value
    if value.dtype.kind == "f" and dtype.kind != "f":
        value = np.nan_to_num(value.astype(np.float64)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    machine.write(target, value.astype(dtype))


@instruction("mov")
def _move(machine, name, modifiers, target, source):
    """It also packs several narrow registers into a wide one, and unpacks them."""
    if modifiers == ["pred"]:
        machine.write(target, machine.read(source, "pred"))
    else:
        bits, sources, targets = int(modifiers[-1][1:]), elements_of(source), elements_of(target)
        _write_bytes(machine, targets, f"b{bits // len(targets)}", _bytes_of(machine, sources, bits // len(sources)))


def _bytes_of(machine, registers, bits):
    return np.stack([machine.read(each, f"b{bits}") for each in registers], 1).view(np.uint8)


def _write_bytes(machine, registers, type, rows):
    for register, column in zip(registers, rows.view(dtype_of(type)).T, strict=True):
        machine.write(register, column)


def _space(modifiers):
    return "global" if "global" in modifiers else "shared"


@instruction("ld", "global shared shared::cta param volatile v2 v4 v8")
def _load(machine, name, modifiers, target, address):
    targets, type = elements_of(target), modifiers[-1]
    rows = np.zeros((len(machine.thread), len(targets) * dtype_of(type).itemsize), np.uint8)
    if "param" in modifiers:
        parameter, _, offset = address.strip("[]").partition("+")
        value = np.array([machine.arguments.get(parameter, 0)], np.int64)  # Triton adds some that no kernel here uses
        rows[:] = value.view(np.uint8)[int(offset or 0) :][: rows.shape[1]]
    else:
        addresses = machine.addresses(address, _space(modifiers))[machine.active]
        rows[machine.active] = machine.memories[_space(modifiers)].read(addresses, rows.shape[1])
    _write_bytes(machine, targets, type, rows)


@instruction("st", "global shared shared::cta v2 v4 v8")
def _store(machine, name, modifiers, address, source):
    addresses = machine.addresses(address, _space(modifiers))
    rows = _bytes_of(machine, elements_of(source), int(modifiers[-1][1:]))
    machine.memories[_space(modifiers)].write(addresses[machine.active], rows[machine.active])


@instruction("ldmatrix stmatrix", "sync aligned m8n8 x1 x2 x4 trans shared shared::cta")
def _move_matrices(machine, name, modifiers, first, second):
    """A register holds two items of an 8 × 8 matrix. Eight threads each give the address of one of its rows."""
    machine.require_whole_warps()
    registers, address = (first, second) if name == "ldmatrix" else (second, first)
    starts, memory, active = machine.addresses(address, "shared"), machine.memories["shared"], machine.active
    row, column = np.broadcast_arrays(machine.lane[:, None] // 4, machine.lane[:, None] % 4 * 2 + np.arange(2))
    row, column = (column, row) if "trans" in modifiers else (row, column)
    for number, register in enumerate(elements_of(registers)):
        addresses = (starts[(machine.thread - machine.lane)[:, None] + 8 * number + row] + 2 * column)[active].ravel()
        rows = _bytes_of(machine, [register] if name == "stmatrix" else ["0"], 32)
        if name == "stmatrix":
            memory.write(addresses, rows[active].reshape(-1, 2))
        else:
            rows[active] = memory.read(addresses, 2).reshape(-1, 4)
            _write_bytes(machine, [register], "b32", rows)


@instruction("shfl", "sync idx bfly")
def _shuffle(machine, name, modifiers, target, source, lane, clamp, members):
    machine.require_whole_warps()
    assert (clamp, "|" in target) == ("31", False)
    lane = machine.read(lane, "s32") % 32
    lane = lane ^ machine.lane if "bfly" in modifiers else lane
    machine.write(target, machine.read(source, "b32")[machine.thread - machine.lane + lane])


@instruction("redux", "sync min max add and or")
def _reduce_warp(machine, name, modifiers, target, source, members):
    machine.require_whole_warps()
    assert (machine.read(members, "s32")[machine.active] == -1).all()
    values = machine.read(source, modifiers[-1]).reshape(-1, 32)
    machine.write(target, _INTEGER[modifiers[1]].reduce(values, 1, values.dtype).repeat(32))


@instruction("bar", "sync warp")
def _barrier(machine, name, modifiers, *operands):
    """No thread is ever ahead of another that will still come here."""
    machine.require_whole_warps()
