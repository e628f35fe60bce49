"""Shows a graph as text, one operation to a line."""

import struct
from collections.abc import Mapping

from lowbit.ir.expr import UNIFORM, Expr, in_order
from lowbit.ir.operations import Op


def show(results: Mapping[str, Expr]) -> str:
    """Constants appear where they are used, and a value that is not per element says what it is per."""
    names: dict[Expr, str] = {}
    lines: list[str] = []
    for node in in_order(results.values()):
        if node.op is Op.CONSTANT:
            names[node] = str(bool(node.detail) if node.kind == "bool" else node.detail)
        elif node.op is Op.AS_FLOAT and node.args[0].op is Op.CONSTANT:
            names[node] = f"{struct.unpack('<f', struct.pack('<i', node.args[0].detail))[0]:#.9g}"
        else:
            names[node] = f"v{len(lines)}"
            arguments = [names[arg] for arg in node.args] + ([] if node.detail is None else [str(node.detail)])
            per = {1: "", UNIFORM: " per tensor"}.get(node.span, f" per {node.span}")
            lines.append(f"{names[node]}: {node.kind}{per} = {node.op.value}({', '.join(arguments)})")
    return "\n".join([*lines, *(f"{name} <- {names[value]}" for name, value in results.items())])
