"""NVFP4 and FP8 as NVIDIA's Model Optimizer exports them."""

import statistics
from collections.abc import Mapping

import torch

from lowbit.formats.schemes import ALL, Scheme
from lowbit.pretrained.layouts import interface
from lowbit.pretrained.layouts.interface import Candidate, Config, Parts, PublishedLayout, as_bytes, refuse
from lowbit.tensor.matrices import Matrices

CONFIG_FILE = "hf_quant_config.json"  # older folders have their config only there
_NVFP4 = Scheme("e2m1", "e4m3", (1, 16))
_FP8_TILES = {"FP8": (ALL, ALL), "FP8_PER_CHANNEL_PER_TOKEN": (1, ALL)}
_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", *_FP8_TILES)


class ModelOpt(PublishedLayout):
    name, readers = "modelopt", "vLLM, SGLang and TensorRT-LLM"
    markers = ("_scale",)
    suffixes = ("", "_scale", "_scale_2")
    settings = frozenset(["quant_algo", "quantized_layers", "group_size", "ignore", "exclude_modules", "config_groups"])
    settings |= {"quantization", "producer", "kv_cache_quant_algo", "kv_cache_scheme", "quant_library"}

    def __init__(self, config: Config | None = None) -> None:
        super().__init__(config)
        own = self.config.get("quantization") or self.config
        interface.check_settings(own, self.settings | {"quant_method"}, self.name)
        is_mixed = own.get("quant_algo") == "MIXED_PRECISION"
        layers = (own.get("quantized_layers") or {}) if is_mixed else {"": own}
        self._algorithms = {name: str(each.get("quant_algo")) for name, each in layers.items()}  # by module
        for algorithm in self._algorithms.values() if config else ():
            if algorithm not in _ALGORITHMS:
                refuse(f"ModelOpt's {algorithm}")

    def quantize_options(self) -> Config:
        tile = _FP8_TILES.get(statistics.mode(self._algorithms.values()))
        return {"format": "fp8", "block_size": "row" if tile[0] else "tensor"} if tile else {"format": "nvfp4"}

    def read(self, parts: Parts, layer: str) -> tuple[Matrices, tuple[int, ...]]:
        owners = [name for name in self._algorithms if not name or f"{layer}.".startswith(f"{name}.")]
        if not owners:
            raise ValueError("quantized_layers does not name it")
        tile = _FP8_TILES.get(self._algorithms[max(owners, key=len)])
        codes, scales = as_bytes(parts[""], torch.float8_e4m3fn if tile else torch.uint8), parts["_scale"]
        if codes.dim() != 2:
            refuse("ModelOpt's fused experts")
        rows, length = codes.shape
        if tile:
            scheme = Scheme("e4m3", interface.float_scale_type(scales), tile)
            return interface.checked_shape(Matrices(scheme, (1, rows, length), codes, scales))
        scales = as_bytes(scales, torch.float8_e4m3fn)
        return interface.checked_shape(Matrices(_NVFP4, (1, rows, 2 * length), codes, scales, None, parts["_scale_2"]))

    def write(self, matrices: Matrices, shape: tuple[int, ...], dtype: torch.dtype, original: Parts) -> Parts:
        if matrices.scheme.element == "e4m3":
            return {"": matrices.codes.view(shape).view(torch.float8_e4m3fn), "_scale": matrices.scales}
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
            "quant_algo": "W4A16_NVFP4",
            "group_size": 16,
            "config_groups": {"group_0": {"weights": weights, "targets": ["Linear"]}},
            "ignore": plain_layers,
        }

    def other_files(self, config: Config) -> dict[str, Config]:
        own = {"quant_algo": config["quant_algo"], "kv_cache_quant_algo": None, "group_size": 16}
        return {CONFIG_FILE: {"quantization": own | {"exclude_modules": config["ignore"]}}}
