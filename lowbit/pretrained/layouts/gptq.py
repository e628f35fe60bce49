"""GPTQ and AWQ. Both decode to `scale * (code - zero)`, and store unsigned codes in int32, as (inputs, outputs)."""

import math
import re
from abc import abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from lowbit.formats.schemes import ALL, Scheme
from lowbit.notices import warn_once
from lowbit.pretrained.layouts import interface
from lowbit.pretrained.layouts.interface import Candidate, Config, Parts, PublishedLayout, as_bytes, refuse
from lowbit.tensor.matrices import Matrices

_GROUP_SIZES = (128, 64, 32)  # those that the servers' kernels take


class _WordLayout(PublishedLayout):
    markers = ("/qweight",)
    keeps_weight = False

    def __init__(self, config: Config | None = None) -> None:
        super().__init__(config)
        self._bits, size = self.config.get("bits", 4), self.config.get("group_size", 128)
        if self._bits not in (4, 8):
            refuse(f"{self.name.upper()} with {self._bits}-bit weights")
        self._tile = 1, ALL if size == -1 else size

    @property
    @abstractmethod
    def _has_zero_point(self) -> bool: ...

    def quantize_options(self) -> Config:
        return {"format": f"int{self._bits}", "block_size": self._tile[1] or "row", "zero_point": self._has_zero_point}

    def _matrices(self, codes: Tensor, zeros: Tensor, scales: Tensor) -> tuple[Matrices, tuple[int, ...]]:
        """`codes` are bytes for (outputs, inputs). The others are (groups, outputs)."""
        middle, (rows, length) = 1 << self._bits - 1, codes.shape
        scheme = Scheme(f"int{self._bits}", interface.float_scale_type(scales), self._tile, self._has_zero_point)
        if zeros.shape != scales.shape:
            raise ValueError(f"it has {tuple(zeros.shape)} zeros for {tuple(scales.shape)} scales")
        if not (self._has_zero_point or zeros.is_meta or (zeros == middle).all()):
            raise ValueError(f"the config says that it is symmetric, and its zeros are not all {middle}")
        zero_points = (zeros.t().int() - middle).to(torch.int8).contiguous() if self._has_zero_point else None
        size = 1, rows, length * 8 // self._bits
        codes = codes ^ interface.CODE_OFFSETS[self._bits]
        return interface.checked_shape(Matrices(scheme, size, codes, scales.t().contiguous(), zero_points))

    def _taken_apart(self, matrices: Matrices) -> tuple[int, Tensor, Tensor, Tensor]:
        """The number of bits, and the arguments of `_matrices`."""
        bits, scales = int(matrices.scheme.element[3:]), matrices.scales.view(matrices.tiles).t().contiguous()
        zeros = torch.full(scales.shape, 1 << bits - 1, dtype=torch.int32, device="cpu")
        if matrices.zero_points is not None:
            zeros += matrices.zero_points.view(matrices.tiles).t()
        codes = matrices.codes.view(matrices.size[1], -1) ^ interface.CODE_OFFSETS[bits]
        return bits, codes, zeros.to(torch.uint8), scales

    def schemes_for(self, candidates: Mapping[str, Candidate]) -> dict[str, Scheme]:
        """A config has one scheme for all layers. Weights that are not all in such a one are rounded to 4 bits."""
        fitting = {name: each for name, each in candidates.items() if each.rows % 8 == each.columns % 32 == 0}
        columns, own = math.gcd(*(each.columns for each in fitting.values())), {x.scheme for x in fitting.values()}
        scheme = own.pop() if len(own) == 1 else None
        if scheme and scheme.element in ("int4", "int8") and scheme.tile[0] == 1:
            size = scheme.tile[1] and math.gcd(scheme.tile[1], columns, _GROUP_SIZES[0])
            if size in (ALL, *_GROUP_SIZES):
                return dict.fromkeys(fitting, scheme._replace(tile=(1, size)))
        return dict.fromkeys(fitting, Scheme("int4", "fp16", (1, math.gcd(columns, _GROUP_SIZES[0])), True))


class GPTQ(_WordLayout):
    """Version 1 stores each zero less one."""

    name, readers = "gptq", "transformers with GPTQModel, vLLM and SGLang"
    suffixes = ("/qweight", "/qzeros", "/scales", "/g_idx")
    settings = frozenset(["bits", "group_size", "sym", "desc_act", "static_groups", "checkpoint_format", "format"])
    settings |= {"pack_dtype", "dynamic", "is_marlin_format", "lm_head", "modules_in_block_to_quantize"}
    # How it was calibrated, and which kernels to use.
    settings |= {"damp_percent", "damp_auto_increment", "true_sequential", "dataset", "tokenizer", "batch_size", "meta"}
    settings |= {"model_seqlen", "block_name_to_quantize", "module_name_preceding_first_block", "pad_token_id", "mse"}
    settings |= {"model_name_or_path", "model_file_base_name", "cache_block_outputs", "act_group_aware", "method"}
    settings |= {"use_cuda_fp16", "use_exllama", "disable_exllama", "exllama_config", "max_input_length", "backend"}
    settings |= {"pack_impl", "modules_to_not_convert"}

    def __init__(self, config: Config | None = None) -> None:
        super().__init__(config)
        form = self.config.get("checkpoint_format") or self.config.get("format") or "gptq"
        if form not in ("gptq", "gptq_v2") or self.config.get("is_marlin_format"):
            refuse(f"GPTQ that was repacked for one kernel (checkpoint_format={form!r}, or is_marlin_format)")
        if self.config.get("pack_dtype", "int32") != "int32":
            refuse(f"GPTQ with the pack_dtype {self.config['pack_dtype']}")
        if any(not pattern.startswith("-:") for pattern in self.config.get("dynamic") or ()):
            refuse("GPTQ whose setting `dynamic` gives some layers another scheme")
        self._zero_offset = int(form == "gptq")

    @property
    def _has_zero_point(self) -> bool:
        return not self.config.get("sym", True)

    def is_small(self, suffix: str, parts: Parts) -> bool:
        return suffix == "/g_idx"

    def read(self, parts: Parts, layer: str) -> tuple[Matrices, tuple[int, ...]]:
        codes = as_bytes(parts["/qweight"].t(), torch.int32)
        zeros = (_items(parts["/qzeros"], self._bits) + self._zero_offset) & (1 << self._bits) - 1
        matrices, shape = self._matrices(codes, zeros, parts["/scales"])
        may_be_reordered = self.config.get("desc_act") and not self.config.get("static_groups")
        if (may_be_reordered or "/g_idx" in parts) and not parts["/g_idx"].int().equal(_groups_of(matrices)):
            refuse("GPTQ with reordered groups (desc_act)")
        return matrices, shape

    def write(self, matrices: Matrices, shape: tuple[int, ...], dtype: torch.dtype, original: Parts) -> Parts:
        bits, codes, zeros, scales = self._taken_apart(matrices)
        if self._zero_offset and not zeros.all():
            warn_once(
                "Some exported groups have a zero of 0, which GPTQ's version 1 can only store wrapped round, and "
                'its readers disagree about that. Export as "compressed-tensors", which holds them exactly.'
            )
        zeros = _words((zeros - self._zero_offset) & (1 << bits) - 1, bits)
        parts = {"/qweight": codes.view(torch.int32).t().contiguous(), "/qzeros": zeros, "/scales": scales}
        has_groups = "/g_idx" in original or not original
        return parts | ({"/g_idx": original.get("/g_idx", _groups_of(matrices))} if has_groups else {})

    def config_for(self, schemes: Mapping[str, Scheme], plain_layers: list[str], dtype: torch.dtype) -> Config:
        scheme = next(iter(schemes.values()))
        return {
            "checkpoint_format": "gptq",
            "bits": int(scheme.element[3:]),
            "group_size": scheme.tile[1] or -1,
            "sym": not scheme.has_zero_point,
            "desc_act": False,
            "dynamic": {f"-:^{re.escape(name)}$": {} for name in plain_layers},
        }

    def readers_of(self, schemes: Mapping[str, Scheme]) -> str:
        is_symmetric = not any(each.has_zero_point for each in schemes.values())
        return self.readers if is_symmetric else "transformers with GPTQModel. The servers' fast kernels need sym"


class AWQ(_WordLayout):
    """Its GEMM form. A word has the even ones of its outputs first."""

    name, readers = "awq", "transformers with GPTQModel or AutoAWQ, vLLM and SGLang"
    suffixes = ("/qweight", "/qzeros", "/scales")
    settings = frozenset(["bits", "group_size", "zero_point", "version", "format", "modules_to_not_convert", "backend"])
    settings |= {"do_fuse", "fuse_max_seq_len", "modules_to_fuse", "exllama_config", "meta"}
    _has_zero_point = True

    def __init__(self, config: Config | None = None) -> None:
        super().__init__(config)
        if (version := str(self.config.get("version") or self.config.get("format") or "gemm")).lower() != "gemm":
            refuse(f"AWQ in the version {version!r}")
        if not self.config.get("zero_point", True) or self.config.get("backend") == "llm-awq":
            refuse("AWQ without zero_point, or from the backend llm-awq")

    def read(self, parts: Parts, layer: str) -> tuple[Matrices, tuple[int, ...]]:
        count = 32 // self._bits
        codes, zeros = (_regrouped(_items(parts[x], self._bits), 2, count // 2) for x in ("/qweight", "/qzeros"))
        return self._matrices(_words(codes.t(), self._bits).view(torch.uint8), zeros, parts["/scales"])

    def write(self, matrices: Matrices, shape: tuple[int, ...], dtype: torch.dtype, original: Parts) -> Parts:
        bits, codes, zeros, scales = self._taken_apart(matrices)
        codes = _items(codes.view(torch.int32), bits).t()
        codes, zeros = (_words(_regrouped(each, 16 // bits, 2), bits) for each in (codes, zeros))
        return {"/qweight": codes, "/qzeros": zeros, "/scales": scales}

    def config_for(self, schemes: Mapping[str, Scheme], plain_layers: list[str], dtype: torch.dtype) -> Config:
        scheme = next(iter(schemes.values()))
        sizes = {"bits": int(scheme.element[3:]), "group_size": scheme.tile[1] or -1}
        others = {"zero_point": True, "version": "gemm", "modules_to_not_convert": plain_layers}
        return {**sizes, **others}

    def readers_of(self, schemes: Mapping[str, Scheme]) -> str:
        is_usual = all(each.element == "int4" for each in schemes.values())
        return self.readers if is_usual else "lowbit.load_pretrained. Other readers take AWQ only in 4 bits"


def _groups_of(matrices: Matrices) -> Tensor:
    columns = matrices.size[2]
    return torch.arange(columns, dtype=torch.int32, device="cpu") // (matrices.scheme.tile[1] or columns)


def _items(words: Tensor, bits: int) -> Tensor:
    """A byte for each item of a matrix of words, from the lowest bits up."""
    data = as_bytes(words, torch.int32)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], dim=2).flatten(1)


def _words(items: Tensor, bits: int) -> Tensor:
    data = items if bits == 8 else items[:, 0::2] | items[:, 1::2] << 4
    return data.contiguous().view(torch.int32)


def _regrouped(items: Tensor, rows: int, columns: int) -> Tensor:
    """Takes each word's items as a matrix of this size, and transposes it."""
    return items.unflatten(1, (-1, rows, columns)).mT.flatten(1)
