"""The peak of `load_pretrained` and of the export on each of four ranks, beside one process's, for 540M parameters.

The peak is the rise of the resident set, so it includes the pages of a mapped file.
"""

import ctypes
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh

import lowbit
from benchmarks.common import peak_extra_bytes, print_table
from benchmarks.ranks import on_ranks

CASES = {"BF16": ("plain", None), "BF16 into int12": ("plain", "int12"), "INT4, as published": ("int4", None)}


def write_models(folder: Path, layers: int, vocabulary: int) -> None:
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=layers, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "plain")
    lowbit.export_pretrained(lowbit.quantize_(model, "int4"), folder / "int4", "compressed-tensors")


def peaks(root: Path, source: str, format: str | None) -> list[int]:
    ctypes.CDLL(None).mallopt(-3, 65536)  # M_MMAP_THRESHOLD, so that memory follows live tensors
    mesh = init_device_mesh("cpu", (dist.get_world_size(),)) if dist.get_world_size() > 1 else None
    models: list[Any] = []

    def load(size: str) -> None:
        models[:] = [lowbit.load_pretrained(root / size / source, format, mesh=mesh)]
        for param in models[0].parameters() if mesh is None else ():  # a mapped file is read only when it is used
            param.detach().amax() if type(param) is torch.nn.Parameter else None

    load("small")  # imports and compiles, which is no part of the model's cost
    lowbit.export_pretrained(models.pop(), root / "out")
    loading = peak_extra_bytes(lambda: load("large"))
    return [loading, peak_extra_bytes(lambda: lowbit.export_pretrained(models[0], root / "out"))]


def rows(root: Path) -> Iterator[list[str]]:
    write_models(root / "small", 1, 64), write_models(root / "large", 31, 8192)
    for name, case in CASES.items():
        (alone, _), (loading, export) = on_ranks(1, peaks, root, *case)[0], map(max, *on_ranks(4, peaks, root, *case))
        yield [
            name,
            *(f"{each / 1e6:.0f} MB" for each in (alone, loading)),
            f"{loading / alone:.0%}",
            f"{export / 1e6:.0f} MB",
        ]


if __name__ == "__main__":
    header = ["Checkpoint", "One process", "The highest of four ranks", "Share", "More during the export"]
    with tempfile.TemporaryDirectory() as folder:
        print_table("Peak memory while loading", header, rows(Path(folder)))
