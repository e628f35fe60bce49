"""Merges a sharded checkpoint's model into safetensors files that open without lowbit."""

import argparse
from pathlib import Path

import torch

from lowbit.checkpoint import consolidation
from lowbit.checkpoint.drafts import drafting
from lowbit.tensor import QuantizedTensor

_DTYPES = ("float32", "bfloat16", "float16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a folder from accelerate, dcp.save or lowbit.save_checkpoint")
    parser.add_argument("output", type=Path, help="the folder for model.safetensors")
    parser.add_argument("--key", help="the model's place in the dict that dcp.save was given, as in app.net")
    parser.add_argument("--dtype", choices=_DTYPES, help="of all floats. Otherwise quantized weights become FP32")


def main(arguments: argparse.Namespace) -> int:
    from lowbit.pretrained.safetensors_writer import write_shards

    output = arguments.output.expanduser()
    try:
        if earlier := next(output.glob("model*.safetensors"), None):
            raise FileExistsError(f"{earlier} exists already. Remove it, or name another folder.")
        with torch.no_grad(), consolidation.opened(arguments.checkpoint.expanduser(), arguments.key) as readers:
            output.mkdir(parents=True, exist_ok=True)
            with drafting(output) as draft:
                write_shards(
                    draft, "model", ((name, _served(read(), arguments.dtype)) for name, read in readers.items()), {}, {}
                )
    except (ValueError, OSError, RuntimeError) as error:
        arguments.parser.exit(2, f"lowbit merge: {error}\n")
    print(f"Wrote {len(readers)} tensors to {output}.")
    return 0


def _served(tensor: torch.Tensor, dtype: str | None) -> torch.Tensor:
    values = tensor.dequantize(torch.float32) if isinstance(tensor, QuantizedTensor) else tensor
    return values.to(getattr(torch, dtype)) if dtype and values.is_floating_point() else values
