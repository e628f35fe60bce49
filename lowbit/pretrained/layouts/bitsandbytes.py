"""bitsandbytes' NF4 and FP4: blocks over the flattened matrix, with the first of two codes in a byte's high half."""

import json
import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from lowbit.formats.dtypes import dtype_name
from lowbit.formats.elements import BNB_FP4_LEVELS
from lowbit.formats.schemes import Scheme
from lowbit.formats.tabular import NF4_LEVELS
from lowbit.pretrained.layouts.interface import Candidate, Config, Parts, PublishedLayout, refuse
from lowbit.tensor.matrices import Matrices

_STATE = ".quant_state.bitsandbytes__"
_TYPES = {"nf4": "nf4", "bnb-fp4": "fp4"}  # by element
_FP4_LEVELS = [BNB_FP4_LEVELS[code ^ (code & 2) << 1] for code in range(8)]
_LEVELS = {"nf4": NF4_LEVELS, "bnb-fp4": (*_FP4_LEVELS, *(0.0 - level for level in _FP4_LEVELS))}


class BitsAndBytes(PublishedLayout):
    name, readers = "bitsandbytes", "transformers and diffusers with bitsandbytes, and vLLM with vllm-bnb-plugin"
    markers = (f"{_STATE}nf4", f"{_STATE}fp4")
    suffixes = ("", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", *markers)
    settings = frozenset(f"{prefix}load_in_{bits}bit" for prefix in ("", "_") for bits in (4, 8))
    settings |= {f"bnb_4bit_{each}" for each in ("quant_type", "quant_storage", "compute_dtype", "use_double_quant")}
    settings |= {f"llm_int8_{x}" for x in ("threshold", "skip_modules", "enable_fp32_cpu_offload", "has_fp16_weight")}
    holds_experts, holds_transposed, takes_adapters = False, True, True

    def __init__(self, config: Config | None = None) -> None:
        super().__init__(config)
        if self.config.get("load_in_8bit"):
            refuse("bitsandbytes' LLM.int8")

    def is_small(self, suffix: str, parts: Parts) -> bool:
        return suffix != "" and (suffix != ".absmax" or ".nested_absmax" in parts)

    def quantize_options(self) -> Config:
        return {"format": "nf4" if self.config.get("bnb_4bit_quant_type") == "nf4" else "bnb-fp4"}

    def read(self, parts: Parts, layer: str) -> tuple[Matrices, tuple[int, ...]]:
        if re.search(r"\.experts\.\w+_projs\.\d+$", layer):
            refuse("unsloth's gpt-oss, which has a layer of its own for each expert")
        state = _state_of(parts)
        element = "nf4" if state["quant_type"] == "nf4" else "bnb-fp4"
        if not torch.allclose(parts[".quant_map"].float(), torch.tensor(_LEVELS[element]), atol=1e-2):
            raise ValueError(f"its levels are not those of {state['quant_type']}")
        scheme, shape = Scheme(element, "fp32", (1, state["blocksize"])), tuple(state["shape"])
        codes = _reordered(parts[""].flatten().view(torch.uint8), element)
        return Matrices(scheme, (1, 1, math.prod(shape)), codes, _scales_of(parts)), shape

    def write(self, matrices: Matrices, shape: tuple[int, ...], dtype: torch.dtype, original: Parts) -> Parts:
        """Scales that have been trained are written in FP32, since quantizing them again would change the model."""
        element, scales = matrices.scheme.element, matrices.scales.flatten()
        codes = _reordered(matrices.codes, element).view(original[""].dtype if original else torch.uint8)
        small = {suffix: part for suffix, part in original.items() if not part.is_meta}
        if original and (".nested_absmax" not in original or _scales_of(original).equal(scales)):
            return {".absmax": scales} | small | {"": codes.view(-1, 1)}
        state = {"quant_type": _TYPES[element], "blocksize": matrices.scheme.tile[1]}
        text = json.dumps(state | {"dtype": dtype_name(dtype), "shape": list(shape)})
        return {
            "": codes.view(-1, 1),
            ".absmax": scales,
            ".quant_map": torch.tensor(_LEVELS[element], dtype=torch.float32),
            _STATE + _TYPES[element]: torch.tensor(list(text.encode()), dtype=torch.uint8),
        }

    def schemes_for(self, candidates: Mapping[str, Candidate]) -> dict[str, Scheme]:
        """A config names one type for all layers."""
        element = "bnb-fp4" if all(each.scheme.element == "bnb-fp4" for each in candidates.values()) else "nf4"

        def block_size(each: Candidate) -> int:
            size = each.scheme.tile[1]
            return size if each.scheme.element == element and size >= 64 and each.columns % size == 0 else 64

        return {name: Scheme(element, "fp32", (1, block_size(each))) for name, each in candidates.items()}

    def config_for(self, schemes: Mapping[str, Scheme], plain_layers: list[str], dtype: torch.dtype) -> Config:
        return {
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": _TYPES[next(iter(schemes.values())).element],
            "bnb_4bit_quant_storage": "uint8",
            "bnb_4bit_use_double_quant": False,
            "bnb_4bit_compute_dtype": dtype_name(dtype),
            "llm_int8_skip_modules": plain_layers,
        }


def _state_of(parts: Parts) -> Config:
    return json.loads(bytes(next(parts[suffix] for suffix in parts if suffix.startswith(_STATE)).tolist()))


def _scales_of(parts: Parts) -> Tensor:
    scales = parts[".absmax"]
    state = _state_of(parts)
    if "nested_offset" not in state:
        return scales.float()
    factors = parts[".nested_absmax"].float().repeat_interleave(state["nested_blocksize"])[: len(scales)]
    # The scale of a block of zeros can come out just below zero.
    return (parts[".nested_quant_map"].float()[scales.int()] * factors + state["nested_offset"]).abs()


def _reordered(codes: Tensor, element: str) -> Tensor:
    """From bitsandbytes' order to lowbit's, or back. Its FP4 has the codes 2 and 3 in the places of 6 and 7."""
    codes = codes << 4 | codes >> 4
    return codes if element == "nf4" else codes ^ (codes & 0x22) << 1
