"""transformers' fine-grained FP8, in which DeepSeek's and Qwen's models are published."""

from collections.abc import Mapping

import torch

from lowbit.formats.schemes import ALL, Scheme
from lowbit.pretrained.layouts import interface
from lowbit.pretrained.layouts.interface import Candidate, Config, Parts, PublishedLayout, as_bytes
from lowbit.tensor.matrices import Matrices

_TILE = (128, 128)


class FineGrainedFP8(PublishedLayout):
    name, readers = "fp8", "transformers, vLLM and SGLang"
    markers = ("_scale_inv", "_scale")  # both multiply
    suffixes = ("", *markers)

    def quantize_options(self) -> Config:
        return {"format": "fp8", "block_size": self.config.get("weight_block_size") or "tensor"}

    def read(self, parts: Parts) -> tuple[Matrices, tuple[int, ...]]:
        codes, scales = as_bytes(parts[""], torch.float8_e4m3fn), parts[_marker(parts)]
        if scales.itemsize == 1:
            scale_type, scales = "e8m0", scales.view(torch.uint8)
        elif self.config.get("scale_fmt") == "ue8m0":  # they must stay powers of two
            bits = scales.float().view(torch.int32)
            if not bits.is_meta and (bits & ~0x7F800000).any():
                raise ValueError("its scales are not the powers of two that the config says")
            scale_type, scales = "e8m0", (bits >> 23).to(torch.uint8)
        else:
            scale_type = interface.float_scale_type(scales)
        (rows, columns), (height, width) = codes.shape, self.config.get("weight_block_size") or (ALL, ALL)
        return interface.checked_shape(
            Matrices(Scheme("e4m3", scale_type, (height, width)), (1, rows, columns), codes, scales)
        )

    def write(self, matrices: Matrices, shape: tuple[int, ...], dtype: torch.dtype, original: Parts) -> Parts:
        scales, marker = matrices.scales.view(matrices.tiles), _marker(original)
        kind = original[marker].dtype if original else torch.float32
        if scales.dtype == torch.uint8:
            scales = scales.view(kind) if kind.itemsize == 1 else (scales.int() << 23).view(torch.float32)
        return {"": matrices.codes.view(shape).view(torch.float8_e4m3fn), marker: scales.to(kind)}

    def schemes_for(self, candidates: Mapping[str, Candidate]) -> dict[str, Scheme]:
        """Without a GPU, transformers decodes a matrix wrongly unless it is whole tiles."""
        tiles = {each.scheme.tile for each in candidates.values() if each.scheme.element == "e4m3"}
        tile = tiles.pop() if len(tiles) == 1 and min(next(iter(tiles))) > 1 else _TILE
        return {
            name: Scheme("e4m3", each.scheme.scale_type if each.scheme.element == "e4m3" else "fp32", tile)
            for name, each in candidates.items()
            if each.rows % tile[0] == each.columns % tile[1] == 0
        }

    def config_for(self, schemes: Mapping[str, Scheme], plain_layers: list[str], dtype: torch.dtype) -> Config:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(next(iter(schemes.values())).tile),
            "modules_to_not_convert": plain_layers,
        }


def _marker(parts: Parts) -> str:
    return "_scale" if "_scale" in parts else "_scale_inv"
