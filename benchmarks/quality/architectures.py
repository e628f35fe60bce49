"""Exports tiny models of many architectures in INT4, and checks what transformers makes of each folder."""

import contextlib
import tempfile
import warnings
from collections import defaultdict
from typing import Any

import torch
import transformers

import lowbit
from benchmarks.common import print_table

TYPES = """
    llama mistral mixtral qwen2 qwen3 qwen2_moe qwen3_moe gemma gemma2 gemma3_text phi phi3 phimoe olmo olmo2 olmo3
    olmoe granite granitemoe cohere cohere2 starcoder2 stablelm gpt_neox gpt2 gptj gpt_bigcode opt bloom falcon mpt
    glm glm4 glm4_moe smollm3 exaone4 ernie4_5 helium nemotron persimmon gpt_oss llama4_text deepseek_v3 mamba arcee
    apertus seed_oss biogpt xglm codegen
""".split()  # noqa: SIM905
SIZES = {
    **{"vocab_size": 64, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0},
    **{"num_key_value_heads": 4, "head_dim": 32, "rotary_dim": 16, "word_embed_proj_dim": 128, "ffn_dim": 128},
    **{f"{each}intermediate_size": 128 for each in ("", "moe_", "shared_expert_")},
    **{"num_local_experts": 4, "num_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1},
    **{"topk_group": 1, "first_k_dense_replace": 1, "intermediate_size_mlp": 128, "q_lora_rank": 64},
}
TOKENS = torch.arange(1, 13)[None]


def tiny(model_type: str) -> Any:
    default = transformers.AutoConfig.for_model(model_type)
    names = {*default.to_dict(), *default.attribute_map} - {"head_dim" if model_type == "deepseek_v3" else ""}
    config = transformers.AutoConfig.for_model(model_type, **{key: x for key, x in SIZES.items() if key in names})
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


@torch.no_grad()
def outcome(model_type: str) -> str:
    torch.manual_seed(0)
    model = lowbit.quantize_(tiny(model_type), "int4")
    expected = model(TOKENS, use_cache=False).logits
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            report = lowbit.export_pretrained(model, folder, "compressed-tensors")
        except ValueError:
            return "Refused, with the reason"
        error = 1.0
        with contextlib.suppress(Exception):
            readers = transformers.AutoModelForCausalLM.from_pretrained, lowbit.load_pretrained
            found = [load(folder)(TOKENS, use_cache=False).logits for load in readers]
            error = max(float((each - expected).norm() / expected.norm()) for each in found)
    if error < 0.01:
        return "Right, with some layers plain" if report.unpacked else "Right"
    is_told = any("transformers misreads" in str(each.message) for each in caught)
    return "Misread by transformers, with a warning" if is_told else "**Wrong, without a word**"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    outcomes = defaultdict(list)
    for name in TYPES:
        outcomes[outcome(name)].append(name)
    rows = ([result, len(names), ", ".join(names)] for result, names in outcomes.items())
    print_table(f"transformers {transformers.__version__}", ["Outcome", "Count", "Architectures"], rows)
