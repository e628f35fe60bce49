"""NVFP4 as NVIDIA's Model Optimizer exports it."""

from collections.abc import Mapping

import torch

from lowbit.formats.schemes import Scheme
from lowbit.pretrained.layouts import interface
from lowbit.pretrained.layouts.interface import Candidate, Config, Parts, PublishedLayout, as_bytes, refuse
from lowbit.tensor.matrices import Matrices

CONFIG_FILE = "hf_quant_config.json"  # older folders have their config only there
_NVFP4 = Scheme("e2m1", "e4m3", (1, 16))


class ModelOpt(PublishedLayout):
    name, readers = "modelopt", "vLLM, SGLang and TensorRT-LLM"
    markers = ("_scale",)
    suffixes = ("", "_scale", "_scale_2")

    def __init__(self, config: Config | None = None) -> None:
        super().__init__(config)
        algorithm = self.config.get("quantization", self.config).get("quant_algo")
        if config and algorithm not in ("NVFP4", "W4A16_NVFP4"):
            refuse(f"ModelOpt's {algorithm}")

    def quantize_options(self) -> Config:
        return {"format": "nvfp4"}

    def read(self, parts: Parts) -> tuple[Matrices, tuple[int, ...]]:
        codes, scales = as_bytes(parts[""], torch.uint8), as_bytes(parts["_scale"], torch.float8_e4m3fn)
        rows, length = codes.shape
        return interface.checked_shape(Matrices(_NVFP4, (1, rows, 2 * length), codes, scales, None, parts["_scale_2"]))

    def write(self, matrices: Matrices, shape: tuple[int, ...], dtype: torch.dtype, original: Parts) -> Parts:
        assert matrices.tensor_scales is not None
        factor = matrices.tensor_scales if matrices.scheme == _NVFP4 else 1 / matrices.tensor_scales
        scales = matrices.scales.view(matrices.tiles).view(torch.float8_e4m3fn)
        return {"": matrices.codes.view(shape[0], -1), "_scale": scales, "_scale_2": factor.view(())}

    def schemes_for(self, candidates: Mapping[str, Candidate]) -> dict[str, Scheme]:
        fitting = {name: each.scheme for name, each in candidates.items() if each.columns % 16 == 0}
        return {name: own if own.scale_type == "e4m3-over" else _NVFP4 for name, own in fitting.items()}

    def config_for(self, schemes: Mapping[str, Scheme], plain_layers: list[str], dtype: torch.dtype) -> Config:
        """Weights only, since scales for the activations would need calibration."""
        weights = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
        return {
            "quant_method": "modelopt",
            "quant_algo": "W4A16_NVFP4",
            "group_size": 16,
            "config_groups": {"group_0": {"weights": weights, "targets": ["Linear"]}},
            "ignore": plain_layers,
        }

    def other_files(self, config: Config) -> dict[str, Config]:
        own = {"quant_algo": config["quant_algo"], "kv_cache_quant_algo": None, "group_size": 16}
        return {CONFIG_FILE: {"quantization": own | {"exclude_modules": config["ignore"]}}}
