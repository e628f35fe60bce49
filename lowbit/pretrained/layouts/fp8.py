"""transformers' fine-grained FP8, in which DeepSeek's and Qwen's models are published."""

import math
from collections.abc import Mapping

import torch

from lowbit.formats.schemes import ALL, Scheme
from lowbit.pretrained.layouts import interface
from lowbit.pretrained.layouts.interface import Candidate, Config, Parts, PublishedLayout, as_bytes
from lowbit.tensor.matrices import Matrices

_TILE = (128, 128)


class FineGrainedFP8(PublishedLayout):
    name, readers = "fp8", "transformers, vLLM and SGLang"
    markers = ("_scale_inv", "_scale", "/scale")  # all multiply
    suffixes = ("", *markers)
    settings = frozenset(["fmt", "weight_block_size", "scale_fmt", "activation_scheme", "expert_dtype", "dequantize"])
    settings |= {"modules_to_not_convert", "ignored_layers", "modules_to_convert", "kv_cache_scheme", "act_per_tensor"}
    settings |= {"weight_per_tensor"}

    def is_quantized(self, parts: Parts) -> bool:
        """Plain modules have tensors named "scale" too."""
        return parts.keys() - {""} != {"/scale"} or ("" in parts and parts[""].itemsize == 1)

    def quantize_options(self) -> Config:
        return {"format": "fp8", "block_size": self.config.get("weight_block_size") or "tensor"}

    def read(self, parts: Parts, layer: str) -> tuple[Matrices, tuple[int, ...]]:
        if parts[""].dtype == torch.float8_e5m2:
            interface.refuse("FP8 in the form E5M2")
        codes, scales = as_bytes(parts[""], torch.float8_e4m3fn, torch.int8), parts[_marker(parts)]
        if scales.itemsize == 1:
            scale_type, scales = "e8m0", scales.view(torch.uint8)
        elif self.config.get("scale_fmt") == "ue8m0":  # they must stay powers of two
            bits = scales.float().view(torch.int32)
            if not bits.is_meta and (bits & ~0x7F800000).any():
                raise ValueError("its scales are not the powers of two that the config says")
            scale_type, scales = "e8m0", (bits >> 23).to(torch.uint8)
        else:
            scale_type = interface.float_scale_type(scales)
        (*stack, rows, columns), (height, width) = codes.shape, self.config.get("weight_block_size") or (ALL, ALL)
        scheme = Scheme("e4m3", scale_type, (height, width))
        if parts[""].dtype == torch.int8:  # DeepSeek-V4's experts, with two codes in a byte
            if scale_type != "e8m0":
                raise ValueError(f"its codes are int8, and its scales {scales.dtype}")
            scheme, columns = interface.MXFP4, 2 * columns
        matrices = Matrices(scheme, (math.prod(stack), rows, columns), codes, scales)
        return interface.checked_shape(matrices)[0], (*stack, rows, columns)

    def write(self, matrices: Matrices, shape: tuple[int, ...], dtype: torch.dtype, original: Parts) -> Parts:
        scales, marker = matrices.scales.view(*shape[:-2], *matrices.tiles), _marker(original)
        kind = original[marker].dtype if original else torch.float32
        if scales.dtype == torch.uint8:
            scales = scales.view(kind) if kind.itemsize == 1 else (scales.int() << 23).view(torch.float32)
        codes = matrices.codes.view(*shape[:-1], -1).view(original[""].dtype if original else torch.float8_e4m3fn)
        return {"": codes, marker: scales.to(kind)}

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
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(next(iter(schemes.values())).tile),
            "modules_to_not_convert": plain_layers,
        }


def _marker(parts: Parts) -> str:
    return next((each for each in FineGrainedFP8.markers if each in parts), "_scale_inv")
