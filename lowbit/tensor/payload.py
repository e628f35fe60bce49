"""What a quantized tensor shares with its views, as ordinary tensors share a storage.

The served values are the codes times their scales. A weight may know its values more exactly, from either a residual
or a master.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.layout import Layout, Region
from lowbit.formats.noise import noise_key
from lowbit.formats.schemes import Grid
from lowbit.kernels.job import Noise
from lowbit.kernels.library import shared_scales
from lowbit.kernels.library.conversions import convert, decode
from lowbit.kernels.library.residuals import fit_residual, randomize_residual, reconcile_master, with_residual
from lowbit.kernels.library.through_masters import exact_values
from lowbit.kernels.packed import Packed


@dataclass(eq=False)
class Payload:
    """The bytes, the position in their stream of rounding noise, and what a weight knows beyond its codes."""

    packed: Packed
    noise_key: int = 0
    roundings: int = 0
    residual_bits: int = 0  # how wide the residual is, once there is one
    with_residual: Packed | None = None  # the buffers of `packed`, and the residual
    master: Tensor | None = None  # the exact values, flat. An optimizer's leaves out FSDP2's padding
    optimizers_master: weakref.ref[Tensor] | None = None  # the same memory, in an optimizer's state
    offered_master: weakref.ref[Tensor] | None = None  # one that an optimizer has loaded, and that fits other codes
    master_is_new: bool = False  # an optimizer has just loaded it, and the codes may be loaded next
    plain_strides: tuple[int, ...] | None = None  # those of the weight before it was quantized, unless row-major
    grid: Grid | None = None  # which blocks share a scale, in the whole tensor even if this is a part of it
    scales_need_sync: bool = False  # some blocks were written alone, so their copies of a scale may differ
    has_had_gradient: bool = False
    is_padded: bool = False  # FSDP2 made it, and its shard may show only the start
    is_captured: bool = False  # a CUDA graph may hold the residual's address

    @property
    def exact(self) -> Packed:
        return self.with_residual or self.packed

    @property
    def whole(self) -> Region:
        return Region(0, 0, self.packed.layout)

    @property
    def has_exact_value(self) -> bool:
        """Whether the exact values may differ from the served ones."""
        return self.with_residual is not None or self.master is not None

    @property
    def shares_master(self) -> bool:
        return self.optimizers_master is not None and self.optimizers_master() is not None

    def next_noise(self, region: Region) -> Noise:
        self.roundings += 1
        return Noise(self.noise_key, self.roundings % (1 << 31)).within(self.packed.layout, region)

    def continue_noise_of(self, other: Payload) -> None:
        self.noise_key, self.roundings = other.noise_key, other.roundings

    def exact_in(self, region: Region) -> Tensor:
        """A flat copy of the exact values: in FP32, or in the master's dtype and on its device."""
        if self.master is None:
            return decode(self.exact.region(region), torch.float32)
        values = self._master_in(region)
        values = torch.nn.functional.pad(values, (0, region.layout.numel - len(values)))
        if self.optimizers_master is None:
            return values
        # A loader may have filled it. So as in a step, it counts only in the blocks where it rounds to the codes.
        return exact_values(region.layout, self.packed.region(region), values)

    def _master_in(self, region: Region) -> Tensor:
        assert self.master is not None
        return self.master[self.packed.layout.start_of(region) :][: region.layout.numel]

    def write(self, region: Region, values: Tensor, stochastic: bool) -> None:
        """Make `values` the region's exact values, as nearly as the residual or the master can hold them."""
        is_whole = self._has_whole_grid and region == self.whole
        if is_whole:
            assert self.grid is not None
            shared_scales.fit_shared_scales(self.exact, self.grid, values)
        self._write(region, values, stochastic)
        self.scales_need_sync = self.grid is not None
        if is_whole:
            self.share_scales(stochastic)

    def _write(self, region: Region, values: Tensor, stochastic: bool) -> None:
        if self.master is not None:
            self.write_master(region, values)
        noise = self.next_noise(region) if stochastic and self.master is None else None
        convert(self.exact.region(region), values, noise)

    def write_master(self, region: Region, values: Tensor) -> None:
        assert self.master is not None
        if self.master.dtype not in (values.dtype, torch.float32):
            self.master = self.master.float()
        part = self._master_in(region)
        if len(part) == values.numel():
            compat.copy_across(part.view(values.shape), values)
        else:
            compat.copy_across(part, values.flatten()[: len(part)])

    def copy_from(self, region: Region, other: Payload, theirs: Region, non_blocking: bool = False) -> None:
        """Take the codes and scales of a payload in the same format, and its exact values."""
        is_whole, blocks = region == self.whole, other.exact.region(theirs)
        values = None if other.master is None else other.exact_in(theirs)
        if is_whole and not self.shares_master:
            self.share_master(self.offered_master() if self.offered_master else None, is_loaded=True)
        if values is not None and self.master is None and not self.is_captured:
            self.start_master(values.dtype if is_whole else torch.float32, values.device)
        self.packed.region(region).copy_(other.packed.region(theirs), non_blocking)
        self.scales_need_sync = self.grid is not None  # more parts may follow, so this waits for the next read
        if not region.layout.numel:
            return
        if self.master is not None and values is not None:
            self.write_master(region, values)
        elif self.master is not None:
            # The model's file of an older release has no master, so one that was loaded first stays where it fits.
            values = self.exact_in(region).float().to(blocks.device)
            reconcile_master(blocks, values if self.master_is_new else values.fill_(torch.nan))
            self._write(region, values, stochastic=False)
        if self.master is not None:
            return
        if other.has_exact_value:
            self.start_residual()
        if self.with_residual is None:
            return
        own = self.with_residual.region(region)
        if is_whole and not other.has_exact_value:
            self._drop_residual()
        elif blocks.encoding == own.encoding:
            compat.copy_across(own.buffers[-1], blocks.buffers[-1], non_blocking)
        else:
            fit_residual(own, blocks if values is None else values)

    @property
    def _has_whole_grid(self) -> bool:
        """A shard's blocks have scales of their own until they are gathered."""
        if self.grid is None or self.packed.codes.is_meta or compat.is_traced(self.packed.codes):
            return False
        return self.packed.layout.numel >= self.grid.numel > 0

    @torch.no_grad()
    def share_scales(self, is_update: bool = False) -> None:
        """Where a block has outgrown a scale that it shares, give all the others its new one.

        Bare codes that were rounded to nearest after each update would drift, since the scale grows by the same ratio.
        """
        self.scales_need_sync = False
        if self.grid is None or not self._has_whole_grid:
            return
        if "tensor_scales" in self.packed.encoding.codec.buffer_names:
            shared_scales.grow_tensor_scales(self.packed, self.grid)
            return
        noise = self.next_noise(self.whole) if is_update and not self.has_exact_value else None
        # A step has just written the whole master. At any other time it has to be checked against the codes.
        is_fresh = is_update and self.master is not None and len(self.master) == self.packed.layout.numel

        def master() -> Tensor | None:
            return self.master if is_fresh or self.master is None else self.exact_in(self.whole)

        shared_scales.sync_scales(self.exact, self.grid, master, noise)

    def forget_scales(self, region: Region) -> None:
        """The region is about to get values that have nothing to do with its present ones."""
        if self.packed.encoding.codec.keeps_scales:
            for name, buffer in self.packed.region(region).named_buffers.items():
                if name.endswith(("scales", "offsets")) and (name != "tensor_scales" or region == self.whole):
                    buffer.zero_()

    def set_master(self, values: Tensor | None) -> None:
        """It takes the residual's place. `values` must be flat."""
        self.with_residual = self.with_residual if values is None else None
        self.master, self.optimizers_master, self.offered_master, self.master_is_new = values, None, None, False

    def share_master(self, master: Tensor | None, is_loaded: bool) -> None:
        self.set_master(None if master is None else master.data.view(-1))
        if master is not None:
            self.optimizers_master, self.master_is_new, self.has_had_gradient = weakref.ref(master), is_loaded, True

    def start_master(self, dtype: torch.dtype, device: torch.device) -> None:
        """On the CPU if `device` is that, and otherwise beside the codes."""
        is_on_host = device.type in ("cpu", "meta") and not self.packed.codes.is_meta
        with torch.inference_mode(self.packed.codes.is_inference()):
            self.set_master(self.exact_in(self.whole).to("cpu" if is_on_host else self.packed.device, dtype))

    def start_residual(self, noise: Noise | None = None) -> None:
        """Give it its residual, unless it has that or a master. The served values stay as they are."""
        if self.residual_bits and not self.has_exact_value:
            started = with_residual(self.packed, self.residual_bits)
            randomize_residual(started, noise or Noise(self.noise_key))
            self.with_residual = started

    def _drop_residual(self) -> None:
        if self.with_residual and self.is_captured:
            randomize_residual(self.with_residual, Noise(self.noise_key))
        else:
            self.with_residual = None

    def cut_to_residual(self, stochastic: bool) -> None:
        """Drop the master, if there is one. A residual holds as much of it as it can."""
        if self.master is None:
            return
        values = self.exact_in(self.whole)
        self.set_master(None)
        if self.residual_bits:
            self.with_residual = with_residual(self.packed, self.residual_bits)
            fit_residual(self.with_residual, values)
        if self.residual_bits and stochastic:
            # Slow weights are copied in again and again, and set the noise back to where their own values came from.
            self.noise_key = noise_key(self.noise_key, self.roundings)
            self.write(self.whole, values, stochastic)

    def served_copy(self, region: Region, copy: Callable[[Tensor], Tensor]) -> Payload:
        twin = replace(self, packed=self.packed.region(region).map(copy), with_residual=None)
        twin.has_had_gradient = twin.is_captured = False
        twin.set_master(None)
        return twin

    def exact_copy(self, region: Region, copy: Callable[[Tensor], Tensor]) -> Payload:
        twin = self.served_copy(region, copy)
        if self.with_residual:
            residual = copy(self.with_residual.region(region).buffers[-1])
            twin.with_residual = with_residual(twin.packed, self.residual_bits, residual)
        if self.master is not None:
            values, device = self.exact_in(region), twin.packed.device
            twin.master = (
                values if self.master.is_cpu and values.is_cpu and device.type != "meta" else values.to(device)
            )
        return twin

    def rows_at(self, indices: Tensor, is_exact: bool) -> Payload:
        """A copy of some rows of the layout."""
        if self.scales_need_sync:
            self.share_scales()
        source = self.exact if is_exact else self.packed
        parts = [x.index_select(0, indices.to(x.device)) for x in source.buffers]
        layout = Layout(len(indices), source.layout.columns)
        rows = Payload(Packed(self.packed.encoding, layout, *parts[: len(self.packed.buffers)]))
        rows.residual_bits = self.residual_bits
        if is_exact and self.with_residual:
            rows.with_residual = Packed(source.encoding, layout, *parts)
        elif is_exact and self.master is not None:
            rows.master = self.master.view(-1, layout.columns)[indices.to(self.master.device)].flatten()
        return rows

    def __deepcopy__(self, memo: dict[int, Any]) -> Payload:
        return self.exact_copy(self.whole, Tensor.clone)
