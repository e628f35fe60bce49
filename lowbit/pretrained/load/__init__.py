"""Opens a checkpoint in the format that it was published in."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from lowbit import compat
from lowbit.formats.schemes import WeightFormat
from lowbit.pretrained import gguf
from lowbit.pretrained.load.folder import HUB_OPTIONS
from lowbit.pretrained.load.into_shards import Sharding

QUANTIZE_OPTIONS = ("block_size", "zero_point", "residual_bits", "seed")


def load_pretrained(
    name: str | os.PathLike[str],
    format: str | None = None,
    model_class: Any = None,
    *,
    mesh: Any = None,
    shard_options: Mapping[str, Any] | None = None,
    **from_pretrained_arguments: Any,
) -> Any:
    """Load a model whose quantized weights can all be trained. It never exists in full precision.

    It reads compressed-tensors, transformers' fine-grained FP8, gpt-oss's MXFP4, ModelOpt's NVFP4 and FP8, fbgemm's
    FP8, GGUF, GPTQ, AWQ, bitsandbytes' NF4 and FP4, lowbit's packed folders and plain ones. Activations are not
    rounded, and their scales are kept for export. A folder's own code runs only with `trust_remote_code=True`.

    Args:
        name: A name on the Hugging Face hub, a folder, or a GGUF file.
        format: None keeps the folder's codes and scales exactly. Any format of `quantize_` converts them.
        model_class: A class of transformers or diffusers, or an auto class. None takes the one that the config names.
        mesh: A `DeviceMesh`. Each block is sharded over it with FSDP2, and a rank holds only its own shard, even while
            it loads. Call this on every rank.
        shard_options: `mp_policy`, `offload_policy` and `reshard_after_forward`, as in `fully_shard`.
        from_pretrained_arguments: Such as `dtype`, `device_map` and `gguf_file`. Also `block_size`, `zero_point`,
            `residual_bits` and `seed`, as in `quantize_`.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> config = LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=128, num_hidden_layers=1)
        >>> llama = lowbit.quantize_(LlamaForCausalLM(config), "int4")
        >>> _ = lowbit.export_pretrained(llama, "int4", "compressed-tensors")
        >>> lowbit.load_pretrained("int4").model.layers[0].mlp.up_proj.weight.format
        'int4'
    """
    from lowbit.pretrained.load import source  # `import lowbit` must work without safetensors

    compat.require_library("transformers", "checkpoints")
    arguments = dict(from_pretrained_arguments)
    options = {key: arguments.pop(key) for key in QUANTIZE_OPTIONS if key in arguments}
    if format is not None:
        WeightFormat(format, options.get("block_size"), options.get("zero_point", False))
    elif given := [key for key in ("block_size", "zero_point") if options.get(key)]:
        raise ValueError(f"{given[0]} would change the folder's format. Pass format too, or leave it out.")
    if "quantization_config" in arguments:
        raise TypeError("load_pretrained reads the folder's own quantization_config. Pass format to convert it.")
    is_diffusers = hasattr(model_class, "load_config")
    if shard_options and mesh is None:
        raise ValueError("shard_options are for a model that is sharded. Pass mesh too.")
    if mesh is not None and (is_diffusers or arguments.get("device_map") is not None):
        raise ValueError("mesh is for a model of transformers, without a device_map. Load it, and call fully_shard.")
    sharding = None if mesh is None else Sharding(mesh, dict(shard_options or {}))
    if arguments.get("gguf_file") or gguf.is_gguf_name(name):
        with sharding.cutting() if sharding else nullcontext():
            result = gguf.module("load").load(os.fspath(name), format, model_class, options, arguments)
        if sharding:
            sharding.finish(result[0] if isinstance(result, tuple) else result)
        return result
    hub_options = {key: arguments[key] for key in HUB_OPTIONS if key in arguments}
    opened = source.Source(name, "diffusion_pytorch_model" if is_diffusers else "model", hub_options)
    if options and format is None and opened.layout is None:
        raise ValueError(f"{next(iter(options))} is for weights that are quantized now. Pass format too.")
    if sharding and format and opened.is_packed:
        raise ValueError("A packed folder is sharded in its own format. Leave out format, or convert it first.")
    if is_diffusers:  # both libraries are optional
        from lowbit.pretrained.load import diffusers

        result = diffusers.load(opened, format, model_class, options, arguments)
    else:
        from lowbit.pretrained.load import transformers

        with sharding.cutting() if sharding else nullcontext():
            result = transformers.load(opened, format, model_class, options, arguments, one_by_one=bool(sharding))
    model = result[0] if isinstance(result, tuple) else result  # with output_loading_info
    setattr(model, source.ATTRIBUTE, opened)
    if sharding:
        sharding.finish(model)
    return result
