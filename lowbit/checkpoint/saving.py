"""Saves a run through `torch.distributed.checkpoint`, which plans who writes what and spreads failures."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from lowbit import compat
from lowbit.checkpoint import folder, tree
from lowbit.checkpoint.ranks import raise_failure
from lowbit.checkpoint.records import take_apart
from lowbit.checkpoint.run import Optimizers, Run, family
from lowbit.optim import masters
from lowbit.optim.member import members


def save(path: str | os.PathLike[str], model: nn.Module, optimizers: Optimizers, extra: Any, group: Any) -> None:
    planner = _Planner(lambda: _Snapshot(Run(model, optimizers), extra))
    writer = _Writer(Path(path), planner)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.filterwarnings("ignore", "torch.distributed is .*single process")
            dcp.save({}, storage_writer=writer, planner=planner, process_group=group)
    except dcp.CheckpointException as error:
        writer.abandon()
        raise_failure({rank: cause for rank, (cause, _) in error.failures.items()})


class _Source(NamedTuple):
    tensor: Tensor
    shard: Callable[[], Tensor]  # called when its turn comes, so that only one copy exists at a time


class _Snapshot:
    """What a checkpoint holds: named tensors, and a JSON structure that refers to them."""

    def __init__(self, run: Run, extra: Any) -> None:
        self._run = run
        self.sources: dict[str, _Source] = {}
        self._names: dict[int, str] = {}
        parts = {"model": run.entries, "optimizers": [self._describe(each) for each in run.optimizers], "extra": extra}
        self.structure = {name: tree.encode(part, name, self._name) for name, part in parts.items()}

    def _describe(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        saved = optimizer.state_dict()
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        by_key = dict(zip(keys, members(optimizer)))
        names = {key: self._run.name_of(member) for key, member in by_key.items()}
        state = {
            names[key]: {
                name: _whole_unless_like(value, by_key[key].param)
                for name, value in values.items()
                if name != masters.KEY  # it is saved in the weight's place
            }
            for key, values in saved["state"].items()
            if key in names
        }
        return {
            "family": family(optimizer),
            "groups": [group | {"params": [names[key] for key in group["params"]]} for group in saved["param_groups"]],
            "state": state,
            "shared_state": {key: value for key, value in saved["state"].items() if key not in names},
            "rest": {key: value for key, value in saved.items() if key not in ("state", "param_groups")},
        }

    def _name(self, tensor: Tensor, path: str) -> str:
        if tensor.is_meta or tensor.layout != torch.strided:
            raise ValueError(f"Cannot save {path}, which is {'on the meta device' if tensor.is_meta else 'sparse'}.")
        if id(tensor) not in self._names:  # tied weights are saved once
            name = self._names[id(tensor)] = path if path not in self.sources else f"{path}#{len(self.sources)}"
            state = self._run.state_of(tensor)
            exact = functools.partial(masters.exact_shard, tensor, state)
            self.sources[name] = _Source(
                tensor, exact if masters.is_known_exactly(tensor, state) else lambda: compat.local(tensor)
            )
        return self._names[id(tensor)]


def _whole_unless_like(value: Any, param: Tensor) -> Any:
    """State with a sharding of its own, such as Adafactor's factors, is small."""
    if compat.is_dtensor(value) and (
        value.shape != param.shape or compat.placements(value) != compat.placements(param)
    ):
        return ("replicated", value.full_tensor())
    return value


class _Planner(dcp.SavePlanner):
    def __init__(self, take_snapshot: Callable[[], _Snapshot]) -> None:
        self._take_snapshot = take_snapshot

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        self.snapshot = self._take_snapshot()

    def create_local_plan(self) -> SavePlan:
        items = []
        for name, (tensor, _) in self.snapshot.sources.items():
            offsets, sizes = compat.shard_box(tensor)
            if sizes.numel() or not compat.is_dtensor(tensor):
                data = TensorWriteData(
                    ChunkStorageMetadata(offsets, sizes), TensorProperties(tensor.dtype), tensor.shape
                )
                items.append(WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items, planner_data={name for name in self.snapshot.sources if not name.startswith("extra")})

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], dcp.Metadata]:
        if differing := {name for plan in all_plans for name in plan.planner_data ^ all_plans[0].planner_data}:
            raise ValueError(
                f"Only some ranks have {sorted(differing)[0]}. Save each model with its own process_group."
            )
        # The first rank that has a chunk writes it, so what is not sharded comes from rank 0.
        seen: set[MetadataIndex] = set()
        plans = []
        for plan in all_plans:
            items = [item for item in plan.items if item.index not in seen and item.index.fqn in self.snapshot.sources]
            seen.update(item.index for item in items)
            plans.append(SavePlan(items))
        return create_default_global_save_plan(plans)

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self.snapshot.sources[write_item.index.fqn].shard()


class _Writer(dcp.StorageWriter):
    """Unlike PyTorch's own, it pickles nothing, keeps checksums, and replaces a checkpoint atomically."""

    def __init__(self, root: Path, planner: _Planner) -> None:
        self._root, self._planner = root, planner
        self._data_folder: str | None = None

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        self._data_folder = folder.new_data_folder(self._root)
        return [
            dataclasses.replace(plan, storage_data=f"{self._data_folder}/rank{n}.bin") for n, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        results = []
        with (self._root / plan.storage_data).open("wb") as file:
            for item in plan.items:
                buffers, description = take_apart(self._planner.resolve_data(item))
                start, places = file.tell(), {name: folder.append(file, buffer) for name, buffer in buffers.items()}
                del buffers
                assert item.tensor_data is not None
                box = {name: list(size) for name, size in vars(item.tensor_data.chunk).items()}
                chunk = box | {"file": plan.storage_data, "buffers": places, "quantized": description}
                results.append(WriteResult(item.index, file.tell() - start, chunk))
            folder.flush(file)
        done: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        done.set_result(results)
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        snapshot = self._planner.snapshot
        tensors: folder.Json = {
            name: {"shape": list(each.tensor.shape), "chunks": []} for name, each in snapshot.sources.items()
        }
        files: dict[str, int] = {}
        for result in (result for rank in results for result in rank):
            chunk = result.storage_data
            tensors[result.index.fqn]["chunks"].append(chunk)
            files[chunk["file"]] = files.get(chunk["file"], 0) + result.size_in_bytes
        assert self._data_folder is not None
        folder.commit(self._root, self._data_folder, snapshot.structure | {"tensors": tensors, "files": files})

    def abandon(self) -> None:
        if self._data_folder:
            folder.abandon(self._root, self._data_folder)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def set_up_storage_writer(self, *args: Any, **kwargs: Any) -> None:
        """There is nothing to do before the plan is known."""

    def reset(self, checkpoint_id: Any = None) -> None:
        """Each save has a writer of its own."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True
