"""One reader and writer for each layout in which quantized checkpoints are published."""

from lowbit.pretrained.layouts.bitsandbytes import BitsAndBytes
from lowbit.pretrained.layouts.compressed_tensors import CompressedTensors
from lowbit.pretrained.layouts.fbgemm import FbgemmFP8
from lowbit.pretrained.layouts.fp8 import FineGrainedFP8
from lowbit.pretrained.layouts.gptq import AWQ, GPTQ
from lowbit.pretrained.layouts.interface import Config, PublishedLayout, refuse
from lowbit.pretrained.layouts.modelopt import ModelOpt
from lowbit.pretrained.layouts.mxfp4 import GptOssMXFP4

LAYOUTS: dict[str, type[PublishedLayout]] = {
    each.name: each
    for each in (BitsAndBytes, CompressedTensors, FineGrainedFP8, GptOssMXFP4, ModelOpt, GPTQ, AWQ, FbgemmFP8)
}


def layout_for(config: Config) -> PublishedLayout:
    """`config` is a folder's `quantization_config`."""
    method = str(config.get("quant_method", "bitsandbytes" if "load_in_8bit" in config else None)).lower()
    if not (layout := next((each for name, each in LAYOUTS.items() if name.lower() == method), None)):
        refuse(f"a checkpoint in {method.upper()}'s layout (quant_method={method!r})")
    return layout(config)
