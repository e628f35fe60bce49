"""Splits a graph into sweeps over a tile.

A value that depends on a block's maximum has to wait for the whole block, so there is one sweep for
each level of such reductions. Only the last sweep stores, so a failed guard can still start afresh.
"""

from dataclasses import dataclass, field

from lowbit.ir import Expr, Op, in_order
from lowbit.kernels.program import Graph
from lowbit.kernels.trace import Field


@dataclass
class Sweep:
    reductions: list[Expr] = field(default_factory=list)
    guards: list[Expr] = field(default_factory=list)
    stores: dict[Field, Expr] = field(default_factory=dict)
    head_start: list[Expr] = field(default_factory=list)  # slow operations, spread over the sweeps
    computed: list[Expr] = field(default_factory=list)  # the per-element nodes that no earlier sweep kept

    @property
    def results(self) -> list[Expr]:
        return [*(node.args[0] for node in self.reductions), *self.guards, *self.stores.values(), *self.head_start]

    @property
    def inputs(self) -> list[Expr]:
        """What it uses and does not compute: per-block values, and per-element ones from earlier sweeps."""
        used = [*(arg for node in self.computed for arg in node.args), *self.results]
        computed = set(self.computed)
        return [node for node in dict.fromkeys(used) if node not in computed]


def plan_sweeps(graph: Graph) -> list[Sweep]:
    depth: dict[Expr, int] = {}
    for node in graph.nodes:
        depth[node] = max((depth[arg] for arg in node.args), default=0) + (node.op is Op.REDUCE)

    sweeps = []
    for level in range(max(depth.values()) + 1):
        sweeps.append(Sweep(guards=[guard for guard in graph.guards if depth[guard] == level and guard.span == 1]))
        sweeps.append(Sweep(guards=[guard for guard in graph.guards if depth[guard] == level and guard.span > 1]))
        reductions = [node for node in graph.nodes if node.op is Op.REDUCE and depth[node] == level + 1]
        roots = [node for node in graph.nodes if node.op is Op.SQRT and depth[node] == level and node.span == 1]
        sweeps.append(Sweep(reductions, head_start=roots if reductions else []))
    sweeps.append(Sweep(stores={field: value for field, value in graph.stores.items() if field.span == 1}))

    kept: set[Expr] = set()
    for sweep in sweeps:
        needed = in_order(sweep.results, lambda node: node.span > 1 or node in kept)
        sweep.computed = [node for node in needed if node.span == 1 and node not in kept]
        # A bit pattern or a comparison is cheaper to compute again than to keep.
        kept.update(node for node in sweep.computed if node.kind == "float" and node.op is not Op.AS_FLOAT)
    return [sweep for sweep in sweeps if sweep.results]
