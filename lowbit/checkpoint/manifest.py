"""A checkpoint's manifest, and the checks that it passes before it is written and after it is read."""

import hashlib
import itertools
import json
import math
import re
from pathlib import Path
from typing import Any

import torch

from lowbit.checkpoint import tree
from lowbit.checkpoint.records import put_together
from lowbit.formats.catalog import FORMAT_VERSION, check_version
from lowbit.formats.dtypes import dtype_named
from lowbit.formats.layout import are_counts
from lowbit.tensor import serial

MANIFEST = "manifest.json"
PARTS = ("model", "optimizers", "extra")
DATA_FILE = re.compile(r"(data-[0-9a-f]{32})/rank\d+\.bin")
OPENING = re.compile(rb'\{"format_version": \d+, "sha256": "')  # how every release starts a manifest

Json = dict[str, Any]

_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError)


def version_of(contents: Json) -> int:
    chunks = [chunk for entry in contents["tensors"].values() for chunk in entry["chunks"]]
    return serial.version_for(chunk["quantized"] for chunk in chunks if chunk["quantized"])


def serialize(contents: Json, version: int = FORMAT_VERSION) -> bytes:
    return json.dumps({"format_version": version, "sha256": _digest(contents), "contents": contents}).encode()


def read_bytes(root: Path) -> bytes:
    path = root / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. Pass a folder to which save_checkpoint has finished writing.")
    return path.read_bytes()


def parse(data: bytes, path: Path) -> Json:
    """The contents of a manifest, with everything checked that needs no data file."""
    try:
        manifest = json.loads(data)
        version, digest, contents = (manifest[key] for key in ("format_version", "sha256", "contents"))
        is_intact = digest == _digest(contents)
    except _MALFORMED as error:
        raise damaged(path, f"it is no whole manifest ({error})") from error
    check_version(version, str(path))
    if not is_intact:
        raise damaged(path, "its checksum is wrong")
    if fault := fault_in(contents):
        raise damaged(path, fault)
    return contents


def fault_in(contents: Json) -> str | None:
    """What would stop these contents from loading, if anything."""
    subject = "its list of files"
    try:
        for name, size in contents["files"].items():
            _require(DATA_FILE.fullmatch(name) and are_counts([size]), f"it names the file {name!r} of size {size!r}")
        for name, entry in contents["tensors"].items():
            subject = f"the tensor {name!r}"
            _check_tensor(entry, contents["files"])
        subject = "its structure"
        _check_parts(*(tree.decode(contents[part], lambda name: _Named(contents["tensors"][name])) for part in PARTS))
    except _MALFORMED as error:
        return f"{subject} is wrong: {f'{error} is missing' if isinstance(error, KeyError) else error}"
    return None


def damaged(path: Path | str, cause: str) -> ValueError:
    return ValueError(f"{path} is damaged: {cause}. Restore it from another copy, or load an earlier checkpoint.")


class _Named:
    """Stands for a tensor that the manifest has been found to describe."""

    def __init__(self, entry: Json) -> None:
        self.entry = entry


def _check_parts(model: Any, optimizers: Any, extra: Any) -> None:
    _require(isinstance(model, dict) and all(isinstance(name, str) for name in model), "the model has no names")
    _require(isinstance(optimizers, list), "the optimizers are no list")
    kinds = {"family": str, "groups": list, "state": dict, "shared_state": dict, "rest": dict}
    for optimizer in optimizers:
        for key, kind in kinds.items():
            _require(isinstance(optimizer[key], kind), f"an optimizer's {key} is no {kind.__name__}")
        names = {name for group in optimizer["groups"] for name in group["params"]}
        _require(names <= model.keys(), "an optimizer has parameters that the model lacks")
        for name, state in optimizer["state"].items():
            _require(name in names and isinstance(state, dict), f"the state of {name!r} belongs to no parameter")


def _check_tensor(entry: Json, files: dict[str, int]) -> None:
    shape, chunks = entry["shape"], entry["chunks"]
    _require(are_counts(shape) and math.prod(max(size, 1) for size in shape) < 2**63, f"its shape is {shape}")
    dtypes = set()
    for chunk in chunks:
        box = chunk["offsets"], chunk["sizes"]
        _require(all(are_counts(each) and len(each) == len(shape) for each in box), f"a chunk lies at {box}")
        buffers = {name: _outline(place, files[chunk["file"]]) for name, place in chunk["buffers"].items()}
        tensor = put_together(buffers, chunk["quantized"])
        _require(list(tensor.shape) == chunk["sizes"], f"a chunk of {chunk['sizes']} holds {list(tensor.shape)}")
        dtypes.add(torch.float32 if chunk["quantized"] else tensor.dtype)
    _require(len(dtypes) < 2, "its chunks have different dtypes")
    _require(0 in shape or _is_tiled(shape, chunks), "its chunks do not cover each element once")


def _outline(place: Json, file_size: int) -> torch.Tensor:
    _require(are_counts([*place["shape"], place["start"], place["crc32"]]), f"a buffer is described as {place}")
    buffer = torch.empty(place["shape"], dtype=dtype_named(place["dtype"]), device="meta")
    _require(place["start"] + buffer.nbytes <= file_size, "a buffer reaches past the end of its file")
    return buffer


def _is_tiled(shape: list[int], chunks: list[Json], dim: int = 0) -> bool:
    """Whether the chunks cut this dimension into slabs, and each slab in the same way along the next ones."""
    if dim == len(shape):
        return len(chunks) == 1

    def extent(chunk: Json) -> tuple[int, int]:
        return chunk["offsets"][dim], chunk["sizes"][dim]

    reached = 0
    for (start, size), slab in itertools.groupby(sorted(chunks, key=extent), extent):
        if start != reached or not _is_tiled(shape, list(slab), dim + 1):
            return False
        reached += size
    return reached == shape[dim]


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _digest(contents: Json) -> str:
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()
