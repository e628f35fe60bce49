"""Writes a program as the source of a Triton kernel: it finds its job, tries the shortcuts, and else starts again."""

from lowbit.kernels.job import address_item, entry_items
from lowbit.kernels.program import Program
from lowbit.kernels.triton.body import Body
from lowbit.kernels.triton.dialects import Dialect
from lowbit.kernels.triton.tiling import ALIGNMENT, VECTOR, WARP, Rows, Variant, late_reductions, tiling_of, usual_graph


def kernel_source(program: Program, variant: Variant, dialect: Dialect) -> str:
    """Defines `kernel(scalars, table)`, or `kernel(scalars, *entry)`. Every argument is an int64.

    The grid has a row of tiles for each entry of the table. Those past the end of a job return at once.
    """
    tiling, graph = tiling_of(program, dialect), usual_graph(program)
    items = {name: name if name.isidentifier() else f"item{n}" for n, name in enumerate(entry_items(program))}
    variables, blocks = list(items.values()), tiling.size // tiling.block
    if variant.has_table:
        lines = [f"entry = table.to(tl.int64).to(tl.pointer_type(tl.int64)) + {dialect.job_number} * {len(variables)}"]
        lines += [f"{name} = tl.load(entry + {position})" for position, name in enumerate(variables)]
    else:
        lines = [f"{name} = {name}.to(tl.int64)" for name in variables]
    lines.append("scalars = scalars.to(tl.int64).to(tl.pointer_type(tl.float32)) + scalars_at")
    if variant.rows is Rows.ALIGNED:  # Triton sees from this that whole vectors are inside a row, or outside it
        lines.append(f"columns = columns // {ALIGNMENT} * {ALIGNMENT}")
    shift = tiling.block.bit_length() - 1
    if variant.rows is Rows.WHOLE:  # 32 bits count its elements, and each address takes one instruction
        lines += [
            f"total = rows.to(tl.int32) * columns.to(tl.int32) >> {shift}",
            f"first = tl.program_id(0) * {blocks}",
        ]
    else:
        lines += [f"per_row = (columns + {tiling.block - 1}) >> {shift}", "total = rows * per_row"]
        lines += [f"first = tl.program_id(0).to(tl.int64) * {blocks}"]
    lines += [f"blocks = tl.minimum(total - first, {blocks}).to(tl.int32)", "if blocks <= 0:", "    return"]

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
        lines += usual.check(graph, "holds")
        if variant.has_table and late_reductions(graph):  # or these would keep their registers until now
            names = ["key", "origin", "scalars_at", *(items[address_item(buffer)] for buffer in program.buffers)]
            lines += [f"{name} = tl.load(entry + {variables.index(name)}, volatile=True)" for name in names]
        loop = ["while done < blocks:", *_indented([*again, f"done += {narrow.size // narrow.block}"])]
        lines += ["if holds:", *_indented(usual.finish(graph)), "else:", *_indented(["done = blocks * 0", *loop])]
    arguments = ["scalars", *(["table"] if variant.has_table else variables)]
    return "\n".join([f"def kernel({', '.join(arguments)}):", *_indented(lines), ""])


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
