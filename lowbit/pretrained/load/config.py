"""What `from_pretrained` is told, and what a packed folder's config.json records."""

from collections.abc import Sequence

import torch
from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from lowbit.formats.schemes import BlockSize, WeightFormat, block_size_of
from lowbit.nn.matmul import check_matmul

METHOD = "lowbit"


@register_quantization_config(METHOD)
class LowbitConfig(QuantizationConfigMixin):
    """Makes `from_pretrained` quantize each weight as it is read, and `save_pretrained` write it packed.

    It chooses the weights that `lowbit.filters.matrices` does. One that the file lacks, as a new head, stays plain.

    Args:
        format: Any that `lowbit.quantize_` takes.
        modules_to_not_convert: Modules to leave plain, with all inside them. Each is a whole name, as
            "model.layers.0", or some consecutive parts of one, as "lm_head" or "mlp.down_proj".
        block_size, zero_point: As in `lowbit.quantize_`.
        residual_bits: 0, 4 or 8 more bits for each weight, from its first update on. None makes 12 in all.
        preserve_init: Keep the unrounded values on the CPU, until an optimizer takes them as its master weights.
        seed: Selects the noise with which stock optimizers' updates are rounded.
        matmul: "int8" or "fp8" runs the products of the linear layers, but not the head's, on 8-bit operands.
        matmul_by_module: A saved config records each layer's `matmul` here, in place of that rule.
        source, keeps_codes: `load_pretrained` names the published folder here, and whether its format is kept.
        transposed: A packed folder of format 3 names the weights here that it has as (outputs, inputs).
        quant_method: transformers passes this when it reads a saved config.

    Example:
        >>> from lowbit.integrations.transformers import LowbitConfig
        >>> config = LowbitConfig("nf4", ["lm_head"])  # for from_pretrained(name, quantization_config=config)
    """

    def __init__(
        self,
        format: str,
        modules_to_not_convert: Sequence[str] | None = None,
        *,
        block_size: BlockSize = None,
        zero_point: bool = False,
        residual_bits: int | None = None,
        preserve_init: bool = False,
        seed: int = 0,
        matmul: str | None = None,
        matmul_by_module: dict[str, str] | None = None,
        source: str | None = None,
        keeps_codes: bool = False,
        transposed: Sequence[str] = (),
        quant_method: str = METHOD,
    ) -> None:
        names = list(modules_to_not_convert or ())
        if isinstance(modules_to_not_convert, str) or not all(isinstance(name, str) for name in names):
            raise TypeError(f'modules_to_not_convert is {modules_to_not_convert!r}. Pass a list, as ["lm_head"].')
        for each in (matmul, *(matmul_by_module or {}).values()):
            check_matmul(each)
        if quant_method != METHOD:
            raise ValueError(f"This is the config of {quant_method!r}, not lowbit's. Use that library's class.")
        chosen = WeightFormat(format, block_size, zero_point, residual_bits)
        self.quant_method = METHOD  # type: ignore[assignment]
        self.format, self.zero_point, self.source, self.transposed = format, zero_point, source, list(transposed)
        self.keeps_codes = keeps_codes
        self.block_size = block_size or block_size_of(chosen.storage((256, 256), torch.float32))
        self.modules_to_not_convert, self.preserve_init, self.seed = names, preserve_init, seed
        self.residual_bits, self.matmul, self.matmul_by_module = residual_bits, matmul, matmul_by_module
