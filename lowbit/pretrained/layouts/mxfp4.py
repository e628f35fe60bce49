"""gpt-oss's MXFP4, which holds only fused experts, each as (outputs, inputs)."""

from collections.abc import Mapping

import torch

from lowbit.formats.schemes import Scheme
from lowbit.pretrained.layouts.interface import MXFP4, Candidate, Config, Parts, PublishedLayout, as_bytes
from lowbit.tensor.matrices import Matrices


class GptOssMXFP4(PublishedLayout):
    name, readers = "mxfp4", "transformers, vLLM and SGLang"
    markers = ("_blocks",)
    suffixes = ("_blocks", "_scales")
    settings = frozenset(["modules_to_not_convert", "dequantize"])
    holds_linears, holds_experts, holds_transposed = False, False, True

    def quantize_options(self) -> Config:
        return {"format": "mxfp4"}

    def read(self, parts: Parts, layer: str) -> tuple[Matrices, tuple[int, ...]]:
        codes, scales = as_bytes(parts["_blocks"], torch.uint8), as_bytes(parts["_scales"], torch.uint8)
        if codes.shape != (*scales.shape, 16) or scales.dim() != 3:
            raise ValueError(f"its blocks have the shape {tuple(codes.shape)}, and its scales {tuple(scales.shape)}")
        size = scales.shape[0], scales.shape[1], scales.shape[2] * 32
        return Matrices(MXFP4, size, codes, scales), size

    def write(self, matrices: Matrices, shape: tuple[int, ...], dtype: torch.dtype, original: Parts) -> Parts:
        return {"_blocks": matrices.codes.view(*shape[:2], -1, 16), "_scales": matrices.scales.view(*shape[:2], -1)}

    def schemes_for(self, candidates: Mapping[str, Candidate]) -> dict[str, Scheme]:
        return {name: MXFP4 for name, each in candidates.items() if each.columns % 32 == 0}

    def config_for(self, schemes: Mapping[str, Scheme], plain_layers: list[str], dtype: torch.dtype) -> Config:
        return {"modules_to_not_convert": plain_layers}
