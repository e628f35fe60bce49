"""A recorded kernel function, in the form that back ends translate."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lowbit.formats.codec import Encoding
from lowbit.ir import Expr, Op, in_order, rewrites
from lowbit.ir.printer import show
from lowbit.ir.verifier import verify
from lowbit.kernels.trace import Field, PackedSlot, PlainSlot, Trace

Storage = torch.dtype | Encoding
KernelFunction = Callable[..., None]


class Graph(NamedTuple):
    """Values to store, which are right if all `guards` hold. All loads precede all stores."""

    stores: dict[Field, Expr]
    guards: list[Expr]
    skip_if: Expr | None
    nodes: list[Expr]


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A kernel function, specialised to the storage of its operands. Print it to see its graph."""

    storages: dict[str, Storage]  # by the operand's name
    buffers: dict[str, str]  # each buffer's name, and its operand's
    stores: dict[Field, Expr]
    skip_if: Expr | None
    has_useful_shortcuts: bool

    def __str__(self) -> str:
        return _show(self.general)

    @functools.cached_property
    def general(self) -> Graph:
        return self._rewritten(rewrites.take_general_forms, [])

    @functools.cached_property
    def speculative(self) -> Graph:
        """Takes every shortcut, and has their guards."""
        if not self.has_useful_shortcuts:
            return self.general
        return self._rewritten(rewrites.take_simple_forms, rewrites.guards_of(self.stores.values()))

    @functools.cached_property
    def block_sizes(self) -> list[int]:
        return sorted({size for each in self._encodings for size in (each.block_size, each.alignment)})

    @functools.cached_property
    def scalar_names(self) -> list[str]:
        """In the order in which a kernel finds them in memory."""
        graphs = self.general, self.speculative
        return sorted({node.detail for graph in graphs for node in graph.nodes if node.op is Op.SCALAR})

    @functools.cached_property
    def element_buffers(self) -> set[str]:
        """The buffers that are not scales."""
        fields = [*self.stores, *(node.detail for node in self.general.nodes if node.op is Op.LOAD)]
        return {field.buffer for field in fields if field.span == 1}

    @functools.cached_property
    def written_operands(self) -> set[str]:
        return {self.buffers[field.buffer] for field in self.stores}

    @functools.cached_property
    def digest(self) -> str:
        """Equal only for programs that compute the same thing."""
        fields = [*self.stores, *(node.detail for node in self.general.nodes if node.op is Op.LOAD)]
        bits = [node.detail for graph in (self.general, self.speculative) for node in graph.nodes]
        parts = _show(self.general), _show(self.speculative), fields, bits, list(self.buffers), self.block_sizes
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def ordered(self, scalars: Mapping[str, Any]) -> list[Any]:
        try:
            return [scalars[name] for name in self.scalar_names]
        except KeyError as error:
            raise KeyError(f"The kernel reads the scalar {error}, and was given only {sorted(scalars)}.") from None

    @property
    def _encodings(self) -> list[Encoding]:
        return [storage for storage in self.storages.values() if isinstance(storage, Encoding)]

    def _rewritten(self, rule: rewrites.Rewrite, guards: list[Expr]) -> Graph:
        skips, stores = [] if self.skip_if is None else [self.skip_if], self.stores
        for rules in ([rule, *rewrites.SIMPLIFICATIONS], []):  # the second round only merges what is written twice
            new = rewrites.rewrite([*skips, *guards, *stores.values()], rules)
            stores = {f: rewrites.low_bits_of(new[x], f.bits) if rules else new[x] for f, x in stores.items()}
            skips, guards = ([*dict.fromkeys(new[node] for node in nodes)] for nodes in (skips, guards))
        return Graph(stores, guards, next(iter(skips), None), in_order([*skips, *guards, *stores.values()]))


def _show(graph: Graph) -> str:
    results = {} if graph.skip_if is None else {"skip": graph.skip_if}
    results |= {f"guard {number}": guard for number, guard in enumerate(graph.guards)}
    return show(results | {str(field): value for field, value in graph.stores.items()})


def record_once(function: KernelFunction, /, **storages: Storage) -> Program:
    """Call `function(trace, **slots)`, with a slot for each operand."""
    trace = Trace()
    slots = {
        name: PackedSlot(trace, name, each) if isinstance(each, Encoding) else PlainSlot(trace, name, each)
        for name, each in storages.items()
    }
    function(trace, **slots)
    verify([*trace.stores.values(), *([] if trace.skip_if is None else [trace.skip_if])])
    buffers = {buffer: name for name, slot in slots.items() for buffer in slot.buffer_names}
    return Program(storages, buffers, trace.stores, trace.skip_if, all(trace.useful_shortcuts.values()))


record = functools.cache(record_once)
