"""Writes a program as the source of a Triton kernel: it finds its job, tries the shortcuts, and else starts again."""

from lowbit.kernels.job import entry_items
from lowbit.kernels.program import Program
from lowbit.kernels.triton.body import Body
from lowbit.kernels.triton.dialects import Dialect
from lowbit.kernels.triton.tiling import ALIGNMENT, VECTOR, WARP, Rows, Variant, tiling_of, usual_graph


def kernel_source(program: Program, variant: Variant, dialect: Dialect) -> str:
    """Defines `kernel(scalars, table, jobs)`, or `kernel(scalars, *entry)`. Every argument is an int64.

    In a table, each entry is followed by the number of its first tile.
    """
    tiling, graph = tiling_of(program, dialect), usual_graph(program)
    items = {name: name if name.isidentifier() else f"item{n}" for n, name in enumerate(entry_items(program))}
    variables, blocks = list(items.values()), tiling.size // tiling.block
    lines = _find_job(variables) if variant.has_table else _take_job(variables)
    lines.append("scalars = scalars.to(tl.int64).to(tl.pointer_type(tl.float32)) + scalars_at")
    if variant.rows is Rows.ALIGNED:  # Triton sees from this that whole vectors are inside a row, or outside it
        lines.append(f"columns = columns // {ALIGNMENT} * {ALIGNMENT}")
    lines += [f"per_row = (columns + {tiling.block - 1}) >> {tiling.block.bit_length() - 1}"]
    lines += [f"first = tile * {blocks}", f"blocks = tl.minimum(rows * per_row - first, {blocks}).to(tl.int32)"]

    usual = Body("a", program, items, variant.rows, tiling, dialect)
    if graph.skip_if is not None:
        lines += [*usual.compute([graph.skip_if]), f"if {usual.name(graph.skip_if)}:", "    return"]
    lines += usual.start(graph, "first", "blocks")
    if not graph.guards:
        lines += usual.finish(graph)
    else:
        # The general forms need more registers for each element, so they take the tile in slices.
        narrow = tiling._replace(size=tiling.warps * WARP * VECTOR)
        general = Body("b", program, items, variant.rows, narrow, dialect)
        again = general.start(program.general, "(first + done)", "(blocks - done)") + general.finish(program.general)
        lines += [*usual.check(graph, "holds"), "if holds:", *_indented(usual.finish(graph)), "else:"]
        loop = [
            "done = blocks * 0",
            "while done < blocks:",
            *_indented([*again, f"done += {narrow.size // narrow.block}"]),
        ]
        lines += _indented(loop)
    arguments = ["scalars", *(["table", "jobs"] if variant.has_table else variables)]
    return "\n".join([f"def kernel({', '.join(arguments)}):", *_indented(lines), ""])


def _take_job(variables: list[str]) -> list[str]:
    return ["tile = tl.program_id(0).to(tl.int64)", *(f"{name} = {name}.to(tl.int64)" for name in variables)]


def _find_job(variables: list[str]) -> list[str]:
    size = len(variables) + 1
    return [
        "entry = table.to(tl.int64).to(tl.pointer_type(tl.int64))",
        "tile = tl.program_id(0)",
        "candidates = jobs.to(tl.int32)",
        "while candidates > 1:",  # each thread looks at one entry, so two rounds find one among 1024
        f"    stride = (candidates + {WARP - 1}) // {WARP}",
        f"    probes = tl.arange(0, {WARP}) * stride",
        f"    firsts = tl.load(entry + (probes * {size} + {size - 1}), probes < candidates, {1 << 31})",
        # In floats, or the result would be in a register from which each load has to copy its address.
        "    skipped = tl.max(tl.where(firsts <= tile, probes, 0).to(tl.float32), 0).to(tl.int32)",
        f"    entry += skipped * {size}",
        "    candidates = tl.minimum(candidates - skipped, stride)",
        f"tile = tile - tl.load(entry + {size - 1})",
        *(f"{name} = tl.load(entry + {position})" for position, name in enumerate(variables)),
    ]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
