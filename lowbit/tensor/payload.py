"""What a quantized tensor shares with its views, as ordinary tensors share a storage.

A weight shows its codes times their scales. Its exact value is in the first of these that it has: unrounded values,
an optimizer's master, a residual, or the codes alone.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import AVERAGE_CODEC
from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout, Region
from lowbit.formats.schemes import Grid
from lowbit.kernels import scales
from lowbit.kernels.convert import convert, decode
from lowbit.kernels.job import Noise
from lowbit.kernels.masters import exact_values, set_exact_values
from lowbit.kernels.packed import Packed
from lowbit.kernels.residuals import fit_residual, randomize_residual, reconcile_master, with_residual


class MasterPart(NamedTuple):
    region: Region
    values: Tensor  # flat


@dataclass(eq=False)
class Payload:
    """The bytes, the position in their stream of rounding noise, and what a weight knows beyond its codes."""

    packed: Packed
    noise_key: int = 0
    roundings: int = 0
    residual_bits: int = 0  # how wide the residual is, once there is one
    with_residual: Packed | None = None  # the buffers of `packed`, and the residual
    unrounded: Tensor | None = None  # flat: from `preserve_init`, or a copy of a master or of an average
    master: weakref.ref[Tensor] | None = None
    plain_strides: tuple[int, ...] | None = None  # those of the weight before it was quantized, unless row-major
    widened_from: Encoding | None = None  # the format that an average had
    grid: Grid | None = None  # which blocks share a scale, in the whole tensor even if this is a part of it
    may_have_parted: bool = False  # some blocks were written alone, so their copies of a scale may differ
    is_trainable: bool = False  # it has had a gradient, or was last seen through a tensor that requires one
    has_had_gradient: bool = False
    is_copy: bool = False  # of trainable weights, and has had no gradient itself
    is_padded: bool = False  # FSDP2 made it, and its shard may show only the start
    is_captured: bool = False  # a CUDA graph may hold the residual's address

    @property
    def exact(self) -> Packed:
        return self.with_residual or self.packed

    @property
    def whole(self) -> Region:
        return Region(0, 0, self.packed.layout)

    @property
    def is_average(self) -> bool:
        return self.packed.encoding.codec is AVERAGE_CODEC

    @property
    def has_master(self) -> bool:
        return self.master is not None and self.master() is not None

    @property
    def is_trained(self) -> bool:
        return self.with_residual is not None or self.has_master or self.is_average

    @property
    def is_full_width(self) -> bool:
        """Whether the exact values are known to full precision."""
        return self.unrounded is not None or self.master_in(self.whole) is not None

    @property
    def knows_more(self) -> bool:
        """Whether the exact values may differ from those that it shows."""
        return self.with_residual is not None or self.is_full_width

    def next_noise(self, region: Region) -> Noise:
        self.roundings += 1
        return Noise(self.noise_key, self.roundings % (1 << 31)).within(self.packed.layout, region)

    def continue_noise_of(self, other: Payload) -> None:
        self.noise_key, self.roundings = other.noise_key, other.roundings

    def exact_in(self, region: Region) -> Tensor:
        """A flat copy of the exact values: in FP32, or in the dtype and on the device of the unrounded ones."""
        if self.unrounded is not None:
            return self.unrounded_in(region).clone()
        part = self.master_in(region)
        if part is None:
            return decode(self.exact.region(region), torch.float32)
        values = exact_values(part.region.layout, self.packed.region(part.region), part.values)
        padding = region.layout.numel - len(values)
        return torch.nn.functional.pad(values, (0, padding)) if padding else values

    def write(self, region: Region, values: Tensor, stochastic: bool) -> None:
        """Make `values` the region's exact values, as nearly as they can be held."""
        is_whole = self._has_whole_grid and region == self.whole
        if is_whole:
            assert self.grid is not None
            scales.fit_shared_scales(self.exact, self.grid, values)
        self._write(region, values, stochastic)
        self.may_have_parted = self.grid is not None
        if is_whole:
            self.share_scales(stochastic)

    @property
    def _has_whole_grid(self) -> bool:
        """A shard's blocks go their own ways. They get shared scales once they are gathered."""
        if self.grid is None or self.is_average or self.packed.codes.is_meta or compat.is_traced(self.packed.codes):
            return False
        return self.packed.layout.numel >= self.grid.numel > 0

    @torch.no_grad()
    def share_scales(self, is_update: bool = False) -> None:
        """Where a block has outgrown a scale that it shares, give all the others its new one.

        Bare codes that were rounded to nearest after each update would drift, since the scale grows by the same ratio.
        """
        self.may_have_parted = False
        if self.grid is None or not self._has_whole_grid:
            return
        if "tensor_scales" in self.packed.encoding.codec.buffer_names:
            scales.grow_tensor_scales(self.packed, self.grid)
        elif scales.have_parted(self.packed, self.grid):
            values = self.exact_in(self.whole)
            scales.fit_shared_scales(self.exact, self.grid, values)
            self._write(self.whole, values, stochastic := is_update and not self.knows_more)
            if stochastic:  # that may have made a scale grow again
                self.share_scales(is_update)

    def forget_scales(self, region: Region) -> None:
        """The region is about to get values that have nothing to do with its present ones."""
        if self.packed.encoding.codec.keeps_scales:
            for name, buffer in self.packed.region(region).named_buffers.items():
                if name == "scales" or (name == "tensor_scales" and region == self.whole):
                    buffer.zero_()

    def _write(self, region: Region, values: Tensor, stochastic: bool) -> None:
        if part := self.master_in(region):
            exact = values.float() if part.region == region else values.flatten()[: len(part.values)].float()
            set_exact_values(part.region.layout, self.packed.region(part.region), part.values, exact)
            return
        if self.unrounded is not None:  # a master starts from these, and must round to exactly the stored weights
            values = compat.copy_across(self.unrounded_in(region).view(values.shape), values)
            stochastic = False
        convert(self.exact.region(region), values, self.next_noise(region) if stochastic else None)

    def unrounded_in(self, region: Region) -> Tensor:
        assert self.unrounded is not None
        return self.unrounded.narrow(0, self.packed.layout.start_of(region), region.layout.numel)

    def keep_unrounded(self, dtype: torch.dtype) -> None:
        """Make room for them on the CPU."""
        device = "meta" if self.packed.device.type == "meta" else "cpu"
        self.unrounded = torch.zeros(self.packed.layout.numel, dtype=dtype, device=device)

    def master_in(self, region: Region) -> MasterPart | None:
        """FSDP2 pads a shard, and the padding has no master. So the part may be smaller than the region."""
        master = self.master() if self.master and self.unrounded is None else None
        if master is None or not (master.is_cpu or master.device == self.packed.device):
            return None
        if not compat.is_plain_memory(master):
            return None
        values = master.view(-1)[self.packed.layout.start_of(region) :][: region.layout.numel]
        if not len(values):
            return None
        columns = min(region.layout.columns, len(values))
        return MasterPart(region._replace(layout=Layout(len(values) // columns, columns)), values)

    def start_residual(self, noise: Noise | None = None) -> None:
        """Give it its residual, unless it has that or a master. What it shows stays as it is."""
        if self.with_residual or not self.residual_bits or self.has_master or self.is_average:
            return
        started = with_residual(self.packed, self.residual_bits)
        if self.unrounded is None:
            randomize_residual(started, noise or Noise(self.noise_key))
        else:
            fit_residual(started, self.unrounded)
        self.with_residual = started

    def drop_residual(self) -> None:
        if self.with_residual and self.is_captured:
            randomize_residual(self.with_residual, Noise(self.noise_key))
        else:
            self.with_residual = None

    def start_training(self, noise: Noise | None = None) -> None:
        """For a weight that is updated by its gradient. Without a master, the residual has to hold its progress."""
        self.is_trainable, self.has_had_gradient, self.is_copy = True, True, False
        self._narrow()
        if not self.has_master:
            self.start_residual(noise)
            self.unrounded = None

    def widen(self) -> None:
        """Hold the exact values in FP32 from now on, and show them."""
        if not self.is_average:
            self.widened_from = self.packed.encoding
            self._reformat(self.packed.encoding._replace(codec=AVERAGE_CODEC))

    def _narrow(self) -> None:
        if self.widened_from:
            values = self._reformat(self.widened_from)
            self.widened_from, self.unrounded = None, values

    def _reformat(self, encoding: Encoding) -> Tensor:
        values = self.exact_in(self.whole)
        with torch.inference_mode(self.packed.codes.is_inference()):
            packed = Packed.zeros(encoding, self.packed.layout, self.packed.device)
        self.packed, self.with_residual, self.unrounded, self.master = packed, None, None, None
        self.write(self.whole, values, stochastic=False)
        return values

    def move_into(self, master: Tensor) -> None:
        """Put whatever this knows beyond its codes into an FP32 master, which holds the exact values from now on."""
        self._narrow()
        if self.unrounded is not None or (self.is_full_width and self.master and self.master() is not master):
            compat.copy_across(master, self.exact_in(self.whole)[: master.numel()].view(master.shape))
            self.link(master)
            return
        newer = self.exact
        is_linked = self.master is not None and self.master() is master
        self.link(master)
        if not is_linked and (part := self.master_in(self.whole)):
            reconcile_master(newer.region(part.region), part.values)

    def link(self, master: Tensor) -> None:
        """The master is not kept alive."""
        self.master, self.with_residual, self.unrounded = weakref.ref(master), None, None
        self.is_trainable, self.has_had_gradient, self.is_copy = True, True, False

    def unlink(self) -> None:
        """Keep a copy of the master's values, since it is about to serve another payload or none."""
        if self.master_in(self.whole):
            values = self.exact_in(self.whole)
            self.unrounded = None if values.equal(decode(self.packed, torch.float32)) else values
        self.master = None

    def take_place_of(self, old: Payload) -> None:
        """For `weight.data = ...`. Somebody may still hold the old payload, so each gets exact values of its own."""
        if old is self:
            return
        self.is_trainable, self.has_had_gradient, self.is_copy = old.is_trainable, old.has_had_gradient, old.is_copy
        if old.has_master and not self.has_master and old.packed.layout == self.packed.layout:
            if self.unrounded is None:
                self.unrounded = self.exact_in(self.whole)
            self.master = old.master
            old.unlink()

    def storable(self) -> Packed:
        """The buffers for a file. Exact values of full width are cut down to a residual."""
        if self.with_residual or not self.residual_bits or not self.is_full_width:
            return self.exact
        packed = with_residual(self.packed, self.residual_bits)
        fit_residual(packed, self.exact_in(self.whole))
        return packed

    def shown_copy(self, region: Region, copy: Callable[[Tensor], Tensor]) -> Payload:
        packed = self.packed.region(region).map(copy)
        return replace(self, packed=packed, with_residual=None, unrounded=None, master=None, is_captured=False)

    def exact_copy(self, region: Region, copy: Callable[[Tensor], Tensor], copies_master: bool = True) -> Payload:
        """Without `copies_master`, a master is cut down to a residual."""
        twin, has_master = self.shown_copy(region, copy), self.master_in(region) is not None
        exact = self.storable() if has_master and not copies_master else self.exact
        if exact is not self.packed:
            twin.with_residual = with_residual(twin.packed, self.residual_bits, copy(exact.region(region).buffers[-1]))
        if self.unrounded is not None or (has_master and copies_master):
            values, device = self.exact_in(region), twin.packed.device
            twin.unrounded = values if values.is_cpu and device.type != "meta" else values.to(device)
        return twin

    def mark_as_copy(self) -> None:
        self.is_copy, self.has_had_gradient = self.is_trainable or self.is_copy, False

    def __deepcopy__(self, memo: dict[int, Any]) -> Payload:
        twin = self.exact_copy(self.whole, Tensor.clone)
        twin.mark_as_copy()
        return twin
