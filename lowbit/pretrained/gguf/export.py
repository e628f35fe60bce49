"""Writes the GGUF file that a model came from, with new weights: the same header, types and size."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.checkpoint.drafts import drafting
from lowbit.checkpoint.ranks import Ranks
from lowbit.notices import warn_once
from lowbit.pretrained.export import adapter, values
from lowbit.pretrained.export.summary import ExportReport
from lowbit.pretrained.gguf import ATTRIBUTE, blocks, came_from_gguf, first_source, is_gguf_name
from lowbit.pretrained.gguf.container import part_names
from lowbit.pretrained.gguf.model_file import ModelFile
from lowbit.tensor import QuantizedWeight, access


def checked_file(model: Any, entries: dict[str, Tensor]) -> ModelFile:
    """The model's file. Raises if the model could not be written into it."""
    if adapter.is_adapted(model):
        raise ValueError(f"A GGUF file holds no adapter. {adapter.MERGE}")
    first = first_source(model)
    if not came_from_gguf(model):
        raise ValueError(
            "Only a model that was loaded from a GGUF file can be written as one. Make that file first, with "
            "llama.cpp's convert_hf_to_gguf.py and llama-quantize, and fine-tune it."
        )
    if ATTRIBUTE not in vars(model) and not Path(str(first)).exists():
        raise ValueError(f"The model came from {first}, which is gone. Put it back, or name another layout.")
    file = vars(model).get(ATTRIBUTE) or ModelFile(Path(str(first)))
    shapes = {name: tuple(each.shape) for name, each in entries.items()}
    if file.config.tie_word_embeddings and entries.get("lm_head.weight") is entries.get("model.embed_tokens.weight"):
        shapes.pop("lm_head.weight", None)
    if changed := [name for name in sorted({*shapes, *file.shapes}) if shapes.get(name) != file.shapes.get(name)]:
        raise ValueError(
            f"{changed[0]!r} has the shape {shapes.get(changed[0])} in the model, and {file.shapes.get(changed[0])} in "
            f"{file.name}. A GGUF file keeps its vocabulary and its shapes. Undo the change, or export another layout."
        )
    return file


def export(model: Any, entries: dict[str, Tensor], path: Path, ranks: Ranks) -> ExportReport:
    """`path` is the file, or a folder in which it gets its old name."""
    file, report = checked_file(model, entries), ExportReport(layout="gguf", readers="llama.cpp and Ollama")
    path = path if is_gguf_name(path) else path / Path(file.name).name
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name a file.")
    stream = _tensors(file, entries, report)
    with ranks.failing_together():
        try:
            if ranks.rank == 0:
                _write(file, path, stream)
        finally:  # the other ranks are waiting in its collectives
            deque(stream if ranks.is_distributed else (), 0)
    if report.largest_error:
        warn_once(f"lowbit rounds some weights to the types that the GGUF file has for them. {report}")
    return report


def _write(file: ModelFile, path: Path, stream: Iterator[tuple[str, Tensor]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with drafting(path.parent) as draft, ExitStack() as files:
        outputs: dict[str, Any] = {}
        for part, name in zip(file.parts, part_names(path.name, len(file.parts))):
            output = files.enter_context((draft / name).open("wb"))
            output.write(part.header)
            output.truncate(part.size)
            outputs |= dict.fromkeys(part.tensors, output)
        for key, data in stream:
            assert data.numel() == file.tensors[key].size
            outputs[key].seek(file.tensors[key].start)
            outputs[key].write(data.contiguous().numpy().data)


def _tensors(file: ModelFile, entries: dict[str, Tensor], report: ExportReport) -> Iterator[tuple[str, Tensor]]:
    yield from file.kept.items()
    for name in file.places:
        write = _quantized_bytes if file.storage_of(name) else _plain_bytes
        with torch.no_grad():
            data = write(file, name, entries[name], report)
        yield from file.in_file(name, data)


def _quantized_bytes(file: ModelFile, name: str, tensor: Tensor, report: ExportReport) -> Tensor:
    storage, shard = file.storage_of(name), compat.local(tensor)
    is_same = isinstance(shard, QuantizedWeight) and access.storage_of(shard) == storage
    whole = values.whole(tensor) if is_same else None
    served = values.plain(tensor).float() if whole is None else whole.dequantize(torch.bfloat16)
    values.refuse_nan(served, name)
    report.errors[name] = 0.0
    if whole is None:
        assert storage is not None
        whole = access.new_weight(served, storage, 0, 0, preserve_init=False)
        report.errors[name] = values.relative_error(whole.dequantize(), served)
    return blocks.to_blocks(access.stored_blocks(whole), file.kind_of(name)).flatten()[: _size(file, name)]


def _size(file: ModelFile, name: str) -> int:
    """A gathered weight may have FSDP2's padding after this many bytes."""
    return sum(file.tensors[key].size for key in file.places[name].names)


def _plain_bytes(file: ModelFile, name: str, tensor: Tensor, report: ExportReport) -> Tensor:
    """A value that has not changed keeps the file's bits, which the model's dtype or a shift may have rounded."""
    served, shift = values.plain(tensor), file.places[name].shift
    written = (served.float() + shift if shift else served).to(blocks.PLAIN_TYPES[file.kind_of(name)])
    values.refuse_nan(served, name)
    if written.isinf().any():
        raise ValueError(
            f"{name!r} has outgrown {file.kind_of(name)}, so nothing was exported. Go back to a checkpoint."
        )
    if file.is_readable(name):
        data = file.read(name)
        written = data.view(written.dtype).where(file.plain_values(name, data).to(served.dtype) == served, written)
    return written.contiguous().view(torch.uint8)
