"""Saves a run. Rank 0 decides who writes what, each rank writes its own file, and rank 0 commits them."""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.checkpoint import folder, leases, manifest, tree
from lowbit.checkpoint.manifest import Json
from lowbit.checkpoint.ranks import Ranks
from lowbit.checkpoint.records import check_savable, take_apart
from lowbit.checkpoint.run_parts import Optimizers, Run
from lowbit.optim.params import param_refs
from lowbit.optim.state import masters
from lowbit.optim.state.spec import MASTER
from lowbit.optim.step.base import store_of
from lowbit.tensor import QuantizedWeight

Offsets = dict[str, tuple[int, ...] | None]  # where a rank's part of each tensor starts, if it has a part


def save(path: str | os.PathLike[str], model: nn.Module, optimizers: Optimizers, extra: Any, group: Any) -> None:
    ranks = Ranks(group)
    try:
        with torch.no_grad(), ExitStack() as closing:
            _save(path, model, optimizers, extra, ranks, closing)
    except Exception as error:
        if ranks.is_distributed and not isinstance(error, RuntimeError):  # so that one handler serves all ranks
            raise RuntimeError(f"The checkpoint failed on rank {ranks.rank}: {error}") from error
        raise


def _save(path: Any, model: nn.Module, optimizers: Optimizers, extra: Any, ranks: Ranks, closing: ExitStack) -> None:
    with ranks.failing_together():
        root, snapshot = Path(path), _Snapshot(Run(model, optimizers), extra)
        own_offsets = snapshot.offsets()
    offsets, tasks = ranks.gather(own_offsets), []
    with ranks.failing_together():
        if ranks.rank == 0:
            names_by_rank = _share_out(offsets)
            data_folder = closing.enter_context(leases.saving(root))
            tasks = [(f"{data_folder}/rank{rank}.bin", names) for rank, names in enumerate(names_by_rank)]
    file_name, names = ranks.scatter(tasks)
    snapshot.gather_irregular_state()
    with ranks.failing_together():
        written = _write(root, file_name, {name: snapshot.sources[name] for name in names})
    results = ranks.gather(written)
    with ranks.failing_together():
        if ranks.rank == 0:
            contents = snapshot.contents(results)
            if fault := manifest.fault_in(contents):
                raise ValueError(f"This checkpoint would not load, since {fault}. Save the same model on all ranks.")
            folder.check_sizes(root, contents)
            folder.commit(root, data_folder, contents)
            closing.close()


class _Source(NamedTuple):
    tensor: Tensor
    shard: Callable[[], Tensor]  # called when its turn comes, so that only one copy exists at a time


class _Written(NamedTuple):
    file_name: str
    size: int
    chunks: dict[str, Json]


class _Snapshot:
    """What a checkpoint holds: named tensors, and a JSON structure that refers to them."""

    def __init__(self, run: Run, extra: Any) -> None:
        self._run = run
        self.sources: dict[str, _Source] = {}
        self._names: dict[tuple[str, int], str] = {}
        self._irregular: dict[int, tuple[Any, Tensor]] = {}
        parts = {"model": run.entries, "optimizers": [self._describe(each) for each in run.optimizers], "extra": extra}
        self._structure = {
            part: tree.encode(value, part, functools.partial(self._name, part)) for part, value in parts.items()
        }

    def offsets(self) -> Offsets:
        boxes = {name: compat.shard_box(tensor) for name, (tensor, _) in self.sources.items()}
        return {
            name: tuple(start) if size.numel() or not compat.is_dtensor(self.sources[name].tensor) else None
            for name, (start, size) in boxes.items()
        }

    def gather_irregular_state(self) -> None:
        """These are collectives, so they wait until all ranks are known to have got this far."""
        for sharded, whole in self._irregular.values():
            whole.copy_(compat.gathered(sharded))

    def contents(self, results: list[_Written]) -> Json:
        tensors: Json = {name: {"shape": list(each.tensor.shape), "chunks": []} for name, each in self.sources.items()}
        for result in results:
            for name, chunk in result.chunks.items():
                tensors[name]["chunks"].append(chunk)
        return self._structure | {"tensors": tensors, "files": {each.file_name: each.size for each in results}}

    def _describe(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        saved = optimizer.state_dict()
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        by_key = dict(zip(keys, param_refs(optimizer)))
        names = {key: self._run.name_of(ref) for key, ref in by_key.items()}
        state = {
            names[key]: {
                name: self._whole_unless_like(value, by_key[key].param)
                for name, value in values.items()
                if name != MASTER  # it is saved in the weight's place
            }
            for key, values in saved["state"].items()
            if key in names
        }
        return {
            "family": store_of(optimizer).family,
            "groups": [group | {"params": [names[key] for key in group["params"]]} for group in saved["param_groups"]],
            "state": state,
            "shared_state": {key: value for key, value in saved["state"].items() if key not in names},
            "rest": {key: value for key, value in saved.items() if key not in ("state", "param_groups")},
        }

    def _whole_unless_like(self, value: Any, param: Tensor) -> Any:
        """State that is not sharded like its parameter, such as Adafactor's factors, is small, and is saved whole."""
        if not compat.is_dtensor(value) or (value.shape, value.placements) == (param.shape, compat.placements(param)):
            return value
        whole = torch.empty(value.shape, dtype=value.dtype, device="cpu")
        return ("replicated", self._irregular.setdefault(id(value), (value, whole))[1])

    def _name(self, part: str, tensor: Tensor, path: str) -> str:
        check_savable(tensor, path)
        if (part, id(tensor)) not in self._names:  # tied weights are saved once
            name = path
            while name in self.sources:
                name += "#"
            self._names[part, id(tensor)] = name
            state = self._run.state_of(tensor)
            # A quantized weight is stored with its master, since some formats' scales cannot be found again from it.
            is_exact = part == "model" and MASTER in state and not isinstance(compat.local(tensor), QuantizedWeight)
            exact = functools.partial(masters.exact_shard, tensor, state)
            self.sources[name] = _Source(tensor, exact if is_exact else lambda: compat.local(tensor))
        return self._names[part, id(tensor)]


def _share_out(offsets: list[Offsets]) -> list[list[str]]:
    """The first rank that has a chunk writes it, so what is not sharded comes from rank 0."""
    differing = {name for own in offsets for name in own.keys() ^ offsets[0].keys() if not name.startswith("extra")}
    if differing:
        raise ValueError(f"Only some ranks have {min(differing)}. Save each model with its own process_group.")
    writers: dict[tuple[str, tuple[int, ...]], int] = {}
    return [
        [
            name
            for name, start in own.items()
            if start is not None and name in offsets[0] and writers.setdefault((name, start), rank) == rank
        ]
        for rank, own in enumerate(offsets)
    ]


def _write(root: Path, file_name: str, sources: dict[str, _Source]) -> _Written:
    if not (root / file_name).parent.is_dir():
        raise FileNotFoundError(f"{(root / file_name).parent} is missing. Save to a folder that every rank sees.")
    chunks = {}
    with (root / file_name).open("wb") as file:
        for name, source in sources.items():
            buffers, description = take_apart(source.shard())
            places = {part: folder.append(file, buffer) for part, buffer in buffers.items()}
            del buffers
            box = dict(zip(("offsets", "sizes"), map(list, compat.shard_box(source.tensor))))
            chunks[name] = box | {"file": file_name, "buffers": places, "quantized": description}
        folder.flush(file)
        return _Written(file_name, file.tell(), chunks)
