"""The transformers model that computes what llama.cpp computes from a file, and where each of its tensors lies there.

transformers' own reading of the metadata leaves out settings that change the result, such as the scaling of positions.
Here each setting is used or refused.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import gguf
import torch
import transformers
from torch import Tensor

from lowbit.pretrained.gguf.container import Stored

ROPE_FACTORS = "rope_freqs.weight"
_MODEL_TYPES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}
_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_EXPERT_SIZES = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_WITHOUT_EFFECT = ("vocab_size", "rope.scaling.finetuned", "expert_shared_feed_forward_length")
_GEMMA_27B_LAYERS, _GEMMA_PERIOD = 62, 6


class Place(NamedTuple):
    names: tuple[str, ...]  # in the file. An expert's gate and up are joined along their rows
    heads: int = 0  # if not 0, the file has the two halves of each head's rows interleaved
    shift: float = 0.0  # what the file adds to each value


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"lowbit cannot map a GGUF file with {what} back exactly. Fine-tune the model's original checkpoint instead."
    )


def config_of(metadata: Mapping[str, Any], tensors: Mapping[str, Stored], read: Callable[[str], Tensor]) -> Any:
    """Raises KeyError for what the file lacks."""
    architecture = metadata["general.architecture"]
    if architecture not in _MODEL_TYPES:
        refuse(f"the architecture {architecture!r}, and not one of {', '.join(_MODEL_TYPES)},")
    own = {key.partition(".")[2]: x for key, x in metadata.items() if key.startswith(f"{architecture}.")}
    if lists := [key for key, value in own.items() if isinstance(value, tuple)]:
        refuse(f"a value of {lists[0]} for each layer")
    options = {
        name: own.pop(key) for key, name in (_SIZES | (_EXPERT_SIZES if architecture == "qwen3moe" else {})).items()
    }
    options["num_key_value_heads"] = own.pop("attention.head_count_kv", options["num_attention_heads"])
    if not all(type(x) is int and x > 0 for x in options.values()) or options["num_hidden_layers"] > len(tensors):
        raise ValueError(f"its sizes are {options}")
    size = options["head_dim"] = own.pop(
        "attention.key_length", options["hidden_size"] // options["num_attention_heads"]
    )
    for key in ("attention.value_length", "rope.dimension_count"):
        if own.pop(key, size) != size:
            refuse(f"a {key} other than the size of a head")
    options["rms_norm_eps"] = own.pop("attention.layer_norm_rms_epsilon")
    options["rope_parameters"] = _rope(own, options, read(ROPE_FACTORS) if ROPE_FACTORS in tensors else None)
    options |= {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    options |= {f"{x}_token_id": metadata.get(f"tokenizer.ggml.{x}_token_id") for x in ("bos", "eos")}
    options["pad_token_id"] = None  # or the embedding would not train that token's row
    if architecture in ("llama", "qwen3"):
        options["attention_bias"] = "blk.0.attn_q.bias" in tensors
    if architecture == "qwen3moe":
        options["norm_topk_prob"] = True
    if architecture == "gemma3":
        options |= _gemma(own, options)
    if unknown := [key for key, value in own.items() if value and key not in _WITHOUT_EFFECT]:
        refuse(f"the setting {architecture}.{unknown[0]}")
    return transformers.AutoConfig.for_model(_MODEL_TYPES[architecture], **options)


def _rope(own: dict[str, Any], options: dict[str, Any], factors: Tensor | None) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": own.pop("rope.freq_base", 10000.0)}
    kind, factor = own.pop("rope.scaling.type", "linear"), own.pop("rope.scaling.factor", 0.0)
    length = own.pop("rope.scaling.original_context_length", options["max_position_embeddings"])
    if factors is not None and (kind == "none" or not factor):
        return rope | _llama3(factors, rope["rope_theta"], options["head_dim"])
    if factors is not None or kind not in ("none", "linear", "yarn"):
        refuse(f"positions that are scaled by {kind!r}" + f" and {ROPE_FACTORS}" * (factors is not None))
    if kind == "none" or not factor:
        return rope
    return (
        rope
        | {"rope_type": kind, "factor": factor}
        | ({"original_max_position_embeddings": length} if kind == "yarn" else {})
    )


def _llama3(factors: Tensor, base: float, head_size: int) -> dict[str, Any]:
    """The file has only the factor for each frequency. Llama 3's settings must give those."""
    factor, length, (low, high) = float(factors.max()), 8192, (1.0, 4.0)
    wavelengths = 2 * math.pi * base ** (torch.arange(0, head_size, 2, device="cpu") / head_size)
    kept = ((length / wavelengths - low) / (high - low)).clamp(0, 1)
    if factors.shape != kept.shape or not factors.float().allclose(1 / ((1 - kept) / factor + kept), rtol=1e-4):
        refuse(f"a {ROPE_FACTORS} that is not Llama 3's")
    others = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": length}
    return {"rope_type": "llama3", "factor": factor, **others}


def _gemma(own: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    layers, window = options["num_hidden_layers"], own.pop("attention.sliding_window", 0)
    period = own.pop("attention.sliding_window_pattern", _GEMMA_PERIOD)
    local = {"rope_type": "default", "rope_theta": own.pop("rope.freq_base_swa", 10000.0)}
    per_head = options["hidden_size"] // options["num_attention_heads"]
    return {
        "sliding_window": window or options["max_position_embeddings"],
        "layer_types": [f"{'sliding' if window and (n + 1) % period else 'full'}_attention" for n in range(layers)],
        "rope_parameters": {"full_attention": options["rope_parameters"], "sliding_attention": local},
        "query_pre_attn_scalar": per_head if layers == _GEMMA_27B_LAYERS else options["head_dim"],
        "final_logit_softcapping": own.pop("final_logit_softcapping", None) or None,
    }


def places_of(architecture: str, model: Any) -> dict[str, Place]:
    """By the name of each parameter. A tied head is left out."""
    config, places = model.config, {}
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    heads = (
        {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads} if architecture == "llama" else {}
    )
    for name, _ in model.named_parameters():
        owner, _, own = name.rpartition(".")
        kinds = own.removesuffix("_proj").split("_") if owner.endswith(".experts") else ()
        keys = [f"{owner}.{each}_proj.weight" for each in kinds] or [name]
        places[name] = Place(
            tuple(names.get_name(key, (".weight", ".bias")) or key for key in keys),
            heads.get(owner.rpartition(".")[2], 0),
            float(architecture == "gemma3" and owner.endswith("norm")),
        )
    return places
