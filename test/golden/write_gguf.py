"""Writes the golden file of GGUF's codecs: `PYTHONPATH=test python test/golden/write_gguf.py`."""

from pathlib import Path

import torch
from helpers import exact
from safetensors.torch import save_file

import lowbit
from lowbit.formats.affine import GGUF_FORMATS
from lowbit.kernels.backends import use_backend
from lowbit.tensor import access

if __name__ == "__main__":
    torch.manual_seed(0)
    (folder := Path(__file__).parent / "v4").mkdir(exist_ok=True)
    with use_backend("reference"):
        weights = {name: lowbit.quantize(torch.randn(1, 256), name) for name in GGUF_FORMATS}
        for weight in weights.values():
            access.start_residual(weight)
        lowbit.save_safetensors(weights, folder / "gguf.safetensors")
        values = {name: torch.stack([weight.dequantize(), exact(weight)]) for name, weight in weights.items()}
    save_file(values, folder / "gguf-values.safetensors")
