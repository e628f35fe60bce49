"""Loads into FSDP2 shards. Each rank cuts its rows out of each tensor as it is read, and lets go of the rest."""

import os
import statistics
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.formats.layout import ceil_div
from lowbit.tensor import QuantizedTensor, access

_ONE_THREAD = "HF_DEACTIVATE_ASYNC_LOAD"  # or transformers would read all tensors long before their turn


class Sharding:
    def __init__(self, mesh: Any, options: dict[str, Any]) -> None:
        compat.require_version((2, 6), "Loading into shards")
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import CPUOffloadPolicy

        if not isinstance(mesh, DeviceMesh) or mesh.ndim > 2:
            raise TypeError(f"mesh must be a DeviceMesh with one dimension, or with two for HSDP. It is {mesh!r}.")
        if unknown := options.keys() - {"mp_policy", "offload_policy", "reshard_after_forward"}:
            raise TypeError(f"shard_options takes mp_policy, offload_policy and reshard_after_forward, not {unknown}.")
        self._mesh, self._options = mesh, options
        self._device = "cpu" if isinstance(options.get("offload_policy"), CPUOffloadPolicy) else mesh.device_type
        self._shards: dict[Tensor, tuple[nn.Parameter, Tensor]] = {}  # by placeholder: a meta tensor, and the shard

    @contextmanager
    def cutting(self) -> Iterator[None]:
        """In here, a loader that sets a matrix in a module gets a placeholder set instead."""
        thread = threading.current_thread()

        def cut(module: nn.Module, name: str, param: Any) -> Any:
            is_loaded = getattr(param, "_is_hf_initialized", False) and threading.current_thread() is thread
            return self._cut(param) if is_loaded and param.dim() >= 2 and param not in self._shards else None

        before, os.environ[_ONE_THREAD] = os.environ.get(_ONE_THREAD), "1"
        try:
            with nn.modules.module.register_module_parameter_registration_hook(cut):
                yield
        finally:
            os.environ.pop(_ONE_THREAD) if before is None else os.environ.update({_ONE_THREAD: before})

    @torch.no_grad()
    def _cut(self, param: nn.Parameter) -> nn.Parameter:
        rows = ceil_div(len(param), self._mesh.size(-1))
        start = self._mesh.get_local_rank(self._mesh.ndim - 1) * rows
        placeholder = nn.Parameter(_checksum_row(param.detach()).expand(param.shape), param.requires_grad)
        vars(placeholder)["_is_hf_initialized"] = True
        blank = nn.Parameter(param.detach().to("meta").contiguous(), param.requires_grad)
        self._shards[placeholder] = blank, access.copy_of_rows(param.detach(), start, rows, self._device)
        return placeholder

    @torch.no_grad()
    def finish(self, model: nn.Module) -> None:
        """Shards each block and then the whole, and gives the placeholders their values."""
        from torch.distributed.fsdp import fully_shard

        before = dict(model.named_parameters(remove_duplicate=False))
        for name, param in before.items():
            if param in self._shards:
                owner, _, own = name.rpartition(".")
                setattr(model.get_submodule(owner), own, self._shards[param][0])
        for param in model.parameters():  # each rank has drawn its own values for what the file lacks
            if not param.is_meta and self._mesh.ndim == 2:
                values = param.detach().to(self._mesh.device_type)
                torch.distributed.broadcast(values, group=self._mesh.get_group(0), group_src=0)
                param.copy_(values)
        names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
        blocks = [module for module in model.modules() if type(module).__name__ in names and module is not model]
        dtype = statistics.mode(param.dtype for param in model.parameters())
        for module in reversed(list(model.modules())):  # a group has one dtype, and a router may be kept in FP32
            dtypes = {param.dtype for param in module.parameters(recurse=False)}
            if dtypes and dtype not in dtypes and module is not model and module not in blocks:
                fully_shard(module, mesh=self._mesh, **{k: x for k, x in self._options.items() if k != "mp_policy"})
        for block in reversed(blocks):
            fully_shard(block, mesh=self._mesh, **self._options)
        fully_shard(model, mesh=self._mesh, **self._options)

        loaded: dict[nn.Parameter, nn.Parameter] = {}
        for name, param in model.named_parameters(remove_duplicate=False):
            if before[name] in self._shards:
                _, shard = self._shards.pop(before[name])
                loaded[before[name]] = nn.Parameter(compat.shard_like(param, shard), param.requires_grad)
        state = {name: loaded[placeholder] for name, placeholder in before.items() if placeholder in loaded}
        model.load_state_dict(state, strict=False, assign=True)


def _checksum_row(tensor: Tensor) -> Tensor:
    """A row in the tensor's format, with its checksum's bits. transformers ties two tensors only if they are equal."""
    row = access.copy_of_rows(tensor, 0, 1, "cpu")
    stored = tensor.codes if isinstance(tensor, QuantizedTensor) else tensor
    checksum = zlib.crc32(stored.cpu().contiguous().view(torch.uint8).numpy().data)
    bits = (checksum >> torch.arange(row.numel(), device="cpu") % 32 & 1).view(row.shape).float()
    access.load(row, bits) if isinstance(row, QuantizedTensor) else row.copy_(bits)
    return row
