"""How other libraries store a quantized matrix of shape (outputs, inputs)."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lowbit.formats.tabular import NF4_LEVELS
from lowbit.tensor.weight import quantize


class Matrix(NamedTuple):
    """How lowbit holds a weight."""

    format: str
    block_size: int
    columns: int
    is_flat: bool  # its blocks run on from one row into the next
    is_experts: bool = False


class Written(NamedTuple):
    tensors: dict[str, Tensor]  # by what follows the weight's name
    values: Tensor  # what they decode to


class ForeignLayout(Protocol):
    holds_transposed: bool  # GPT-2's Conv1D
    holds_experts: bool
    keeps_weight: bool  # a packed layer still has an attribute of that name
    takes_adapters: bool  # PEFT can wrap its layers

    def __init__(self, matrices: Sequence[Matrix], dtype: torch.dtype) -> None: ...

    def agrees_with(self, matrix: Matrix) -> bool:
        """Whether it has the same blocks and levels, so that writing the weight's own values loses nothing."""

    def write(self, values: Tensor, matrix: Matrix) -> Written: ...

    def config(self, plain_layers: list[str]) -> dict[str, Any]:
        """The `quantization_config` of config.json."""


class BitsAndBytes:
    """NF4 in blocks over the flattened matrix, with the first of two codes in the high half of a byte."""

    holds_transposed, holds_experts, keeps_weight, takes_adapters = True, False, True, True

    def __init__(self, matrices: Sequence[Matrix], dtype: torch.dtype) -> None:
        self._dtype = str(dtype).removeprefix("torch.")

    def agrees_with(self, matrix: Matrix) -> bool:
        is_aligned = matrix.is_flat or matrix.columns % matrix.block_size == 0
        return matrix.format == "nf4" and matrix.block_size >= 64 and is_aligned

    def write(self, values: Tensor, matrix: Matrix) -> Written:
        block_size = matrix.block_size if self.agrees_with(matrix) else 64
        weight = quantize(values.flatten(), "nf4", block_size=block_size)
        state = {"quant_type": "nf4", "blocksize": block_size, "dtype": self._dtype, "shape": list(values.shape)}
        tensors = {
            "": (weight.codes << 4 | weight.codes >> 4).view(-1, 1),
            ".absmax": weight.scales.flatten(),
            ".quant_map": torch.tensor(NF4_LEVELS, dtype=torch.float32),
            ".quant_state.bitsandbytes__nf4": torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8),
        }
        return Written(tensors, weight.dequantize().view_as(values))

    def config(self, plain_layers: list[str]) -> dict[str, Any]:
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_quant_storage": "uint8",
            "bnb_4bit_use_double_quant": False,
            "bnb_4bit_compute_dtype": self._dtype,
            "llm_int8_skip_modules": plain_layers,
        }


class CompressedTensors:
    """FP8 with a scale for each row, or int8 with one for each group of a row. vLLM has no kernel for groups of FP8."""

    holds_transposed, holds_experts, keeps_weight, takes_adapters = False, True, False, False
    _GROUP_SIZES = (64, 32, 128)  # those that vLLM's kernels take, with lowbit's default first

    def __init__(self, matrices: Sequence[Matrix], dtype: torch.dtype) -> None:
        # vLLM takes FP8 experts only with rounded activations, which the model was not trained with.
        self._format = "fp8" if all(each.format == "fp8" and not each.is_experts for each in matrices) else "int8"
        fitting = [size for size in self._GROUP_SIZES if all(each.columns % size == 0 for each in matrices)]
        uses = Counter(each.block_size for each in matrices if each.format == "int8")
        self._group_size = max(fitting, key=uses.__getitem__, default=None) if self._format == "int8" else None

    def agrees_with(self, matrix: Matrix) -> bool:
        if self._group_size is None:
            return matrix.format == self._format and matrix.columns <= matrix.block_size and not matrix.is_flat
        return (matrix.format, matrix.block_size) == (self._format, self._group_size)

    def write(self, values: Tensor, matrix: Matrix) -> Written:
        groups = values.reshape(len(values), -1, self._group_size or values.shape[1])
        scales = groups.abs().amax(2, keepdim=True) / (448 if self._format == "fp8" else 127)
        scales = scales.masked_fill(scales == 0, 1)
        codes = (groups / scales).to(torch.float8_e4m3fn) if self._format == "fp8" else (groups / scales).round()
        if self._format == "fp8":
            tensors = {"": codes.view(values.shape)}
        else:  # four codes in a word, each 128 too high
            padded = torch.nn.functional.pad(codes.view(values.shape) + 128, (0, -values.shape[1] % 4))
            tensors = {"_packed": padded.to(torch.uint8).view(torch.int32), "_shape": torch.tensor(values.shape)}
        return Written(tensors | {"_scale": scales.squeeze(2)}, (codes.float() * scales).view(values.shape))

    def config(self, plain_layers: list[str]) -> dict[str, Any]:
        weights: dict[str, Any] = {
            "num_bits": 8,
            "type": "float" if self._format == "fp8" else "int",
            "symmetric": True,
        }
        weights |= {"strategy": "group" if self._group_size else "channel", "group_size": self._group_size}
        format = "float-quantized" if self._format == "fp8" else "pack-quantized"
        return {
            "quant_method": "compressed-tensors",
            "format": format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "format": format}},
            "ignore": plain_layers,
        }


LAYOUTS: dict[str, type[ForeignLayout]] = {"bitsandbytes": BitsAndBytes, "compressed-tensors": CompressedTensors}
