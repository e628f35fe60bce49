"""compressed-tensors, which llm-compressor writes."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from lowbit.formats.layout import ceil_div
from lowbit.formats.schemes import ALL, Scheme
from lowbit.pretrained.layouts import interface
from lowbit.pretrained.layouts.interface import Candidate, Config, Parts, PublishedLayout, as_bytes, refuse
from lowbit.tensor.matrices import Matrices

_ELEMENTS = {("int", 4): "int4", ("int", 8): "int8", ("float", 4): "e2m1", ("float", 8): "e4m3"}
_GROUP_SIZES = (64, 32, 128)  # those that vLLM's kernels take, with lowbit's default first
_FP8 = torch.float8_e4m3fn
_GROUP_SETTINGS = ("targets", "weights", "format", "input_activations", "output_activations")
_WEIGHT_SETTINGS = (
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "actorder"),
    *("scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
)


class CompressedTensors(PublishedLayout):
    name, readers = "compressed-tensors", "transformers with compressed-tensors, vLLM and SGLang"
    markers = ("_scale",)
    suffixes = ("", "_packed", "_scale", "_shape", "_zero_point", "_global_scale")
    settings = frozenset(["config_groups", "format", "ignore", "sparsity_config", "transform_config", "version"])
    settings |= {"quantization_status", "global_compression_ratio", "kv_cache_scheme", "run_compressed", "dequantize"}
    keeps_weight = False

    def __init__(self, config: Config | None = None) -> None:
        super().__init__(config)
        sparsity = (self.config.get("sparsity_config") or {}).get("format", "dense")
        if sparsity != "dense" or "sparse" in self.config.get("format", ""):
            refuse("compressed-tensors with sparsity")
        if self.config.get("transform_config"):
            refuse("compressed-tensors with transforms, such as rotations")
        groups = list((self.config.get("config_groups") or {}).values())
        if not all(isinstance(each, dict) for each in groups):
            refuse("compressed-tensors whose config_groups name presets")
        for each in groups:
            interface.check_settings(each, _GROUP_SETTINGS, self.name)
            interface.check_settings(each.get("weights") or {}, _WEIGHT_SETTINGS, self.name)
        groups = [each for each in groups if each.get("weights")]
        self._weights = [each["weights"] for each in groups]
        self._by_target = {target: each["weights"] for each in groups for target in each.get("targets") or ()}
        for format in (self.config.get("format") or "", *(each.get("format") or "" for each in groups)):
            if format == "dense" or format.startswith(("marlin", "lut")):
                refuse(f"compressed-tensors in the format {format!r}")
        for each in self._weights:
            if each.get("actorder") in (True, "group", "dynamic"):
                refuse("compressed-tensors with reordered groups (actorder)")
            if (each.get("type", "int"), each.get("num_bits")) not in _ELEMENTS:
                refuse(f"compressed-tensors with {each.get('num_bits')}-bit {each.get('type')} weights")

    def is_small(self, suffix: str, parts: Parts) -> bool:
        return suffix == "_shape"

    def quantize_options(self) -> Config:
        if not self._weights:
            refuse("compressed-tensors without quantized weights")
        own = self._weights[0]
        element, size = _ELEMENTS[own.get("type", "int"), own["num_bits"]], own.get("group_size")
        if element == "e2m1" or (element, size) == ("e4m3", 32):
            return {"format": "mxfp8" if element == "e4m3" else "nvfp4" if size == 16 else "mxfp4"}
        tiles = {"tensor": "tensor", "channel": "row", "block": own.get("block_structure")}
        format, has_zero_point = "fp8" if element == "e4m3" else element, not own.get("symmetric", True)
        return {"format": format, "block_size": tiles.get(own.get("strategy"), size), "zero_point": has_zero_point}

    def read(self, parts: Parts, layer: str) -> tuple[Matrices, tuple[int, ...]]:
        if any(_matches(layer, each) for each in self.config.get("ignore") or ()):
            raise ValueError("it is quantized, and the config lists it under ignore")
        # As in compressed-tensors, a name comes before a pattern, and a pattern before a class.
        targets = sorted((x for x in self._by_target if _matches(layer, x)), key=lambda x: (x.startswith("re:"), x))
        targets += {"Linear"} & self._by_target.keys()
        # Targets name the model's modules, which a file may have renamed. With one group, that leaves no doubt.
        if not targets and len(self._weights) != 1:
            refuse(f"compressed-tensors in which no group's targets name {layer!r}")
        if parts.get("_packed", parts.get("", parts["_scale"])).dim() != 2:
            refuse("compressed-tensors with fused experts")
        return interface.checked_shape(_read(parts, self._by_target[targets[0]] if targets else self._weights[0]))

    def changes_nothing(self, suffix: str, part: Tensor, scheme: Scheme) -> bool:
        """Older releases wrote the zero points of symmetric weights too."""
        if suffix == "_zero_point" and part.dtype != torch.int32:
            return not part.float().any()
        return suffix == "_shape"

    def write(self, matrices: Matrices, shape: tuple[int, ...], dtype: torch.dtype, original: Parts) -> Parts:
        element, codes = matrices.scheme.element, matrices.codes.view(shape[0], -1)
        scales = matrices.scales.view(matrices.tiles if matrices.scheme.tile != (ALL, ALL) else 1)
        if element == "e4m3":
            return {"": codes.view(_FP8), "_scale": scales}
        if matrices.tensor_scales is not None:
            divisor = (
                matrices.tensor_scales if matrices.scheme.scale_type == "e4m3-over" else 1 / matrices.tensor_scales
            )
            return {"_packed": codes, "_scale": scales.view(_FP8), "_global_scale": divisor.view(1)}
        if element == "e2m1":
            return {"_packed": codes, "_scale": scales}
        bits, zero_points = int(element[3:]), matrices.zero_points
        parts = {"": codes.view(torch.int8)}
        if "" not in original:
            parts = {
                "_packed": _words(codes ^ interface.CODE_OFFSETS[bits]),
                "_shape": original.get("_shape", torch.tensor(shape)),
            }
        if zero_points is not None:
            is_packed = "_packed" in parts and scales.dim() == 2
            zero_points = zero_points.view(scales.shape)
            parts["_zero_point"] = _packed_columns(zero_points, bits) if is_packed else zero_points
        return parts | {"_scale": scales}

    def schemes_for(self, candidates: Mapping[str, Candidate]) -> dict[str, Scheme]:
        """What has no form here is rounded to FP8 by rows if it all is dense FP8, and otherwise to int8."""
        own = {name: _own_scheme(each) for name, each in candidates.items()}
        if any(each.is_experts for each in candidates.values()) and len({*own.values()}) > 1:
            own = dict.fromkeys(own, _common_scheme(list(own.values())))  # transformers reads experts with one
        rest = [each for name, each in candidates.items() if own[name] is None]
        # vLLM has no kernel for groups of FP8, and takes FP8 experts only with rounded activations.
        if all(each.scheme.element == "e4m3" and not each.is_experts for each in rest):
            other = Scheme("e4m3", "fp32", (1, ALL))
        else:
            size = next((size for size in _GROUP_SIZES if all(each.columns % size == 0 for each in rest)), ALL)
            other = Scheme("int8", "fp32", (1, size))
        return {name: scheme or other for name, scheme in own.items()}

    def dtype_for(self, schemes: Mapping[str, Scheme], dtype: torch.dtype) -> torch.dtype:
        """The library decodes these to BF16, whatever the rest of the model is in."""
        needs_bf16 = any(each.element == "e2m1" or each.scale_type == "e8m0" for each in schemes.values())
        return torch.bfloat16 if needs_bf16 else dtype

    def misreading_of(self, schemes: Mapping[str, Scheme]) -> str | None:
        for each in (scheme for name, scheme in schemes.items() if ".experts." in name):
            if each.has_zero_point or each.scale_type.startswith("e4m3") or (each.element == "e4m3" and each.tile[1]):
                return "experts with zero points, in NVFP4, or in groups or tiles of FP8"
        return None

    def readers_of(self, schemes: Mapping[str, Scheme]) -> str:
        """By the schemes that vLLM 0.36 and SGLang 1.0 have. Both know a source's own."""
        dense = {scheme for name, scheme in schemes.items() if ".experts." not in name or scheme.element != "e4m3"}
        has_vllm = not any(each.element.startswith("int") and each.tile[0] != 1 for each in dense)
        has_sglang = has_vllm and not any(each.element == "e4m3" and each.tile[1] for each in dense)
        servers = ["vLLM"] * (has_vllm or bool(self.config)) + ["SGLang"] * (has_sglang or bool(self.config))
        if self.misreading_of(schemes):
            return f"{', '.join([*servers, 'lowbit.load_pretrained'])}, but not transformers"
        return ", ".join(["transformers with compressed-tensors", *servers])

    def config_for(self, schemes: Mapping[str, Scheme], plain_layers: list[str], dtype: torch.dtype) -> Config:
        layers = defaultdict(list)
        for name, scheme in schemes.items():
            layers[scheme, scheme.element == "e4m3" and ".experts." in name].append(name)
        usual = Counter({key: 0 if key[1] else len(names) for key, names in layers.items()}).most_common(1)[0][0]
        groups = [_group(*key, ["Linear"] if key == usual else _patterns(names)) for key, names in layers.items()]
        formats = {group["format"] for group in groups}
        return {
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": plain_layers,
        }


def _matches(layer: str, target: str) -> bool:
    return re.match(target[3:], layer) is not None if target.startswith("re:") else target == layer


def _read(parts: Parts, weights: Config) -> Matrices:
    element, bits = _ELEMENTS[weights.get("type", "int"), weights["num_bits"]], weights["num_bits"]
    size = weights.get("group_size")
    strategy = weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
    tile = {"tensor": (ALL, ALL), "channel": (1, ALL), "block": weights.get("block_structure")}.get(strategy)
    tile, scales, zero_points, tensor_scales = tuple(tile or (1, weights["group_size"])), parts["_scale"], None, None
    if element == "e2m1":
        codes = as_bytes(parts["_packed"], torch.uint8)
    elif element == "e4m3" or (bits == 8 and "_packed" not in parts):
        codes = as_bytes(parts[""], _FP8 if element == "e4m3" else torch.int8)
    else:
        codes, (rows, columns) = as_bytes(parts["_packed"], torch.int32), parts["_shape"].tolist()
        if parts["_packed"].shape != (rows, ceil_div(columns * bits, 32)) or columns * bits % 8:
            raise ValueError(
                f"its codes have the shape {tuple(parts['_packed'].shape)}, for {rows} by {columns} values"
            )
        codes = codes[:, : columns * bits // 8] ^ interface.CODE_OFFSETS[bits]
    if element == "e2m1" and scales.dtype == _FP8:
        scale_type, scales, tensor_scales = "e4m3-over", as_bytes(scales, _FP8), parts["_global_scale"]
    else:
        scale_type = "e8m0" if scales.dtype == torch.uint8 else interface.float_scale_type(scales)
    if has_zero_point := not weights.get("symmetric", True):
        zero_points = parts["_zero_point"]
        zero_points = _unpacked_columns(zero_points, bits)[: len(scales)] if zero_points.itemsize == 4 else zero_points
    rows, length = codes.shape
    scheme = Scheme(element, scale_type, tile, has_zero_point)
    return Matrices(scheme, (1, rows, length * 8 // bits), codes, scales, zero_points, tensor_scales)


def _words(codes: Tensor) -> Tensor:
    return pad(codes, (0, -codes.shape[1] % 4)).contiguous().view(-1).view(torch.int32).view(len(codes), -1)


def _packed_columns(zero_points: Tensor, bits: int) -> Tensor:
    """Zero points are packed down the columns."""
    codes = (zero_points.t().int() + (1 << bits - 1)).to(torch.uint8)
    if bits == 4:
        codes = pad(codes, (0, codes.shape[1] % 2))
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return _words(codes).t().contiguous()


def _unpacked_columns(words: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 32, bits, device=words.device)[:, None]
    return ((words[:, None] >> shifts & (1 << bits) - 1) - (1 << bits - 1)).flatten(0, 1).to(torch.int8)


def _own_scheme(candidate: Candidate) -> Scheme | None:
    """Groups must divide a row. Smaller ones hold the same values."""
    scheme, columns = candidate.scheme, candidate.columns
    is_grouped = scheme.tile[0] == 1 and scheme.tile[1] != ALL
    if scheme.element not in _ELEMENTS.values() or (scheme.element == "e2m1" and scheme.scale_type == "fp32"):
        return None
    if not is_grouped:
        return scheme
    if scheme.scale_type in ("e8m0", "e4m3", "e4m3-over"):
        return None if columns % scheme.tile[1] else scheme
    if scheme.element != "e4m3" and (size := math.gcd(columns, scheme.tile[1], 128)) >= 32:
        return scheme._replace(tile=(1, size))
    is_one_block = 128 <= columns <= scheme.tile[1] and not candidate.is_experts
    return scheme._replace(tile=(1, ALL)) if is_one_block else None


def _common_scheme(schemes: list[Scheme | None]) -> Scheme | None:
    kinds = {each and each._replace(tile=(each.tile[0], ALL)) for each in schemes}
    if len(kinds) > 1 or (kind := kinds.pop()) is None:
        return None
    return kind._replace(tile=(kind.tile[0], math.gcd(*(each.tile[1] for each in schemes if each))))


def _patterns(names: list[str]) -> list[str]:
    """An expert's layer has a number in the file, and none in transformers."""
    patterns = (f"re:{re.escape(x.partition('.experts.')[0])}\\.experts.*" if ".experts." in x else x for x in names)
    return list(dict.fromkeys(patterns))


def _group(scheme: Scheme, needs_activations: bool, targets: list[str]) -> Config:
    kind, bits = next(key for key, element in _ELEMENTS.items() if element == scheme.element)
    weights: Config = {"num_bits": bits, "type": kind, "symmetric": not scheme.has_zero_point}
    strategy = {(ALL, ALL): "tensor", (1, ALL): "channel"}.get(scheme.tile, "group" if scheme.tile[0] == 1 else "block")
    weights |= {"strategy": strategy, "group_size": scheme.tile[1] if strategy == "group" else None}
    format = "pack-quantized" if kind == "int" else "float-quantized"
    if strategy == "block":
        weights["block_structure"] = list(scheme.tile)
    elif scheme.scale_type == "e8m0":
        weights["scale_dtype"], format = "torch.uint8", "mxfp4-pack-quantized" if bits == 4 else "mxfp8-quantized"
    elif scheme.element == "e2m1":
        weights |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
        format = "nvfp4-pack-quantized"
    group = {"targets": targets, "weights": weights, "format": format}
    if needs_activations:  # vLLM has no weight-only kernel for FP8 experts
        size = scheme.tile[1] if strategy in ("block", "group") else None
        inputs = {"strategy": "group" if size else "token", "group_size": size, "dynamic": True}
        group["input_activations"] = {"num_bits": 8, "type": "float", "symmetric": True} | inputs
    return group
