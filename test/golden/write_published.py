"""Writes the golden file of the published codecs: `PYTHONPATH=test python test/golden/write_published.py`."""

from pathlib import Path

import torch
from helpers import exact
from safetensors.torch import save_file

import lowbit
from lowbit.formats.catalog import PUBLISHED_CODECS
from lowbit.formats.schemes import Scheme, storage_for
from lowbit.kernels.backends import use_backend
from lowbit.tensor import access

if __name__ == "__main__":
    torch.manual_seed(0)
    weights, folder = {}, Path(__file__).parent / "v3"
    with use_backend("reference"):
        for (element, scale_type, has_zero_point, is_shared), codec in PUBLISHED_CODECS.items():
            scheme = Scheme(element, scale_type, (2 if is_shared else 1, 16), has_zero_point)
            for bits in (0, 4, 8):
                weight = access.new_weight(torch.randn(2, 32), storage_for(scheme, (2, 32), (1, 2, 32)), 0, bits, False)
                weights[f"{codec}+{bits}" if bits else str(codec)] = weight.add_(torch.randn(2, 32) / 100)
        lowbit.save_safetensors(weights, folder / "published.safetensors")
        values = [torch.stack([weights[name].dequantize(), exact(weights[name])]) for name in sorted(weights)]
    save_file({"values": torch.stack(values)}, folder / "published-values.safetensors")
