"""FP8 with a scale for each row, in which Llama 3.1 405B is published."""

from collections.abc import Mapping

import torch

from lowbit.formats.schemes import ALL, Scheme
from lowbit.pretrained.layouts import interface
from lowbit.pretrained.layouts.interface import Candidate, Config, Parts, PublishedLayout, as_bytes
from lowbit.tensor.matrices import Matrices


class FbgemmFP8(PublishedLayout):
    name, readers = "fbgemm_fp8", "transformers with fbgemm, vLLM and SGLang"
    markers = ("_scale",)
    suffixes = ("", "_scale")
    settings = frozenset(["activation_scale_ub", "modules_to_not_convert"])
    holds_experts = False

    def quantize_options(self) -> Config:
        return {"format": "fp8", "block_size": "row"}

    def read(self, parts: Parts, layer: str) -> tuple[Matrices, tuple[int, ...]]:
        codes, scales = as_bytes(parts[""], torch.float8_e4m3fn), parts["_scale"]
        if codes.dim() != 2:
            interface.refuse("fbgemm's FP8 with fused experts")
        scheme, (rows, columns) = Scheme("e4m3", interface.float_scale_type(scales), (1, ALL)), codes.shape
        return interface.checked_shape(Matrices(scheme, (1, rows, columns), codes, scales))

    def write(self, matrices: Matrices, shape: tuple[int, ...], dtype: torch.dtype, original: Parts) -> Parts:
        return {"": matrices.codes.view(shape).view(torch.float8_e4m3fn), "_scale": matrices.scales.view(-1, 1)}

    def schemes_for(self, candidates: Mapping[str, Candidate]) -> dict[str, Scheme]:
        """A weight that is in FP8 by row keeps the type of its scales."""
        by_row, own = Scheme("e4m3", "fp32", (1, ALL)), {name: x.scheme for name, x in candidates.items()}
        return {name: x if x._replace(scale_type="fp32") == by_row else by_row for name, x in own.items()}

    def config_for(self, schemes: Mapping[str, Scheme], plain_layers: list[str], dtype: torch.dtype) -> Config:
        return {"activation_scale_ub": 1200.0, "modules_to_not_convert": plain_layers}
