"""Tiny folders in the forms of real releases whose writers do not run here. Each function returns the right logits."""

import json

import safetensors.torch
import torch
import transformers
from pretrained_models import new_model

FP8 = torch.float8_e4m3fn
_E2M1 = torch.tensor([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_TILES = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_SIZES = {"vocab_size": 64, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}


def tensors_in(folder):
    return {key: x for file in folder.glob("*.safetensors") for key, x in safetensors.torch.load_file(file).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, change):
    change(config := config_in(folder))
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    change(state := {key: value.clone() for key, value in tensors_in(folder).items()})
    safetensors.torch.save_file(
        {k: x.contiguous() for k, x in state.items()}, folder / "model.safetensors", {"format": "pt"}
    )


def _fp8(matrix, height=1, width=None):
    """Rounds `matrix` in place, and returns its codes and scales."""
    tiles = matrix.unflatten(-1, (-1, width or matrix.shape[-1])).unflatten(-3, (-1, height))
    scales = (tiles.abs().amax((-3, -1), keepdim=True) / 448).log2().ceil().exp2()
    codes = (tiles / scales).to(FP8)
    tiles.copy_(codes.float() * scales)
    return codes.reshape(matrix.shape), scales[..., 0, :, 0]


def _fp4(matrix, scales):
    codes = torch.randint(16, matrix.shape, dtype=torch.uint8)
    matrix.copy_(_E2M1[codes.long()] * scales.repeat_interleave(matrix.shape[1] // scales.shape[1], 1))
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _nvfp4(matrix):
    scales = (1 + torch.rand(len(matrix), matrix.shape[1] // 16)).to(FP8)
    parts = {"weight": _fp4(matrix, scales.float() * 2**-7), "weight_scale": scales}
    return parts | {"weight_scale_2": torch.tensor(2**-7), "input_scale": torch.tensor(1.0)}


def _by_row(matrix):
    return dict(zip(("weight", "weight_scale"), _fp8(matrix)))


@torch.no_grad()
def _write(folder, model, quantize, **config):
    """`quantize` rounds the plain file's tensors in place, and returns the quantized file's."""
    model.save_pretrained(folder)
    plain = {key: value.clone() for key, value in tensors_in(folder).items()}
    quantized = quantize(plain)
    edit_tensors(folder, lambda state: state.update(plain))
    logits = type(model).from_pretrained(folder).eval()(input_ids=torch.arange(16)[None]).logits
    edit_tensors(folder, lambda state: (state.clear(), state.update(quantized)))
    edit_config(folder, lambda content: content.update(config))
    return logits


def _layers(parts_of, word="_proj.weight"):
    def quantize(state):
        layers = {key.removesuffix("weight"): parts_of(key, x) for key, x in state.items() if word in key}
        return state | {layer + name: part for layer, parts in layers.items() for name, part in parts.items()}

    return quantize


def _one_by_one(parts_of, has_inputs_first):
    def quantize(state):
        found = {key: value for key, value in state.items() if ".experts." not in key}
        for key in state.keys() - found.keys():
            (prefix, _, own), stack = key.rpartition("."), state[key].mT if has_inputs_first else state[key]
            kinds = own.removesuffix("_proj").split("_")
            for kind, half in zip(kinds, stack.chunk(len(kinds), 1)):
                for number, matrix in enumerate(half):
                    found |= {f"{prefix}.{number}.{kind}_proj.{name}": x for name, x in parts_of(matrix).items()}
        return found

    return quantize


def _compressed(**others):
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups, **others}


def older_key(folder):
    """As llm-compressor wrote in 2024."""
    config = _compressed(sparsity_config={"format": "dense", "global_sparsity": 14.4})
    quantize = _layers(lambda _, x: _by_row(x) | {"weight_zero_point": torch.zeros(len(x), 1).to(FP8)})
    return _write(folder, new_model(), quantize, compression_config=config)


def fbgemm(folder):
    config = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
    return _write(folder, new_model(), _layers(lambda _, x: _by_row(x)), quantization_config=config)


def modelopt_mixed(folder):
    layers = {"model.layers.0.self_attn": {"quant_algo": "FP8"}, "model.layers.0.mlp": {"quant_algo": "NVFP4"}}

    def parts_of(key, matrix):
        return _nvfp4(matrix) if ".mlp." in key else dict(zip(("weight", "weight_scale"), _fp8(matrix, len(matrix))))

    logits = _write(folder, new_model(), _layers(parts_of))
    config = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (folder / "hf_quant_config.json").write_text(json.dumps(config))
    return logits


def llama4(folder):
    sizes = {"intermediate_size": 128, "intermediate_size_mlp": 128, "num_key_value_heads": 2, "num_local_experts": 2}
    model = transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(**_SIZES, **sizes, head_dim=32))
    return _write(folder, model, _one_by_one(_by_row, True), quantization_config=_compressed())


def gemma4(folder):
    sizes = {"intermediate_size": 64, "head_dim": 32, "num_key_value_heads": 2, "hidden_size_per_layer_input": 0}
    moe = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 64}
    config = transformers.Gemma4TextConfig(**_SIZES, **sizes, **moe, layer_types=["full_attention"])
    own = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    return _write(folder, transformers.Gemma4ForCausalLM(config), _one_by_one(_nvfp4, False), quantization_config=own)


def deepseek_v4(folder):
    def parts_of(key, matrix):
        if key.endswith("w2.weight"):
            codes, scales = _fp8(matrix, 128, 128)
        else:
            scales = torch.full((128, 4), 2.0**-7)
            codes = _fp4(matrix, scales).view(torch.int8)
        return {"weight": codes, "scale": scales.to(torch.float8_e8m0fnu)}

    sizes = {"moe_intermediate_size": 128, "head_dim": 128, "q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 2}
    kinds = {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}
    config = transformers.DeepseekV4Config(**_SIZES, **sizes, **kinds, n_routed_experts=2, num_experts_per_tok=1)
    model, own = transformers.DeepseekV4ForCausalLM(config), _TILES | {"scale_fmt": "ue8m0"}
    return _write(folder, model, _layers(parts_of, ".experts."), quantization_config=own)


_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}


def qwen3_vl(folder):
    """Its experts are (experts, inputs, outputs)."""

    def quantize(state):
        stacks = {key: _fp8(x.mT, 128, 128) for key, x in state.items() if ".experts." in key}
        return state | {key + ending: x for key, both in stacks.items() for ending, x in zip(("", "_scale_inv"), both)}

    text = _SIZES | {"hidden_size": 384, "num_attention_heads": 3, "num_key_value_heads": 3, "intermediate_size": 128}
    text |= {"moe_intermediate_size": 128, "num_experts": 2, "num_experts_per_tok": 1}
    vision = _VISION | {"out_hidden_size": 384, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    return _write(folder, transformers.Qwen3VLMoeForConditionalGeneration(config), quantize, quantization_config=_TILES)


def multimodal(folder):
    text = _SIZES | {
        "intermediate_size": 128,
        "head_dim": 64,
        "num_key_value_heads": 2,
        "layer_types": ["full_attention"],
    }
    config = transformers.Qwen3_5Config(text_config=text, vision_config=_VISION | {"out_hidden_size": 128})
    quantize = _layers(
        lambda _, x: dict(zip(("weight", "weight_scale_inv"), _fp8(x, 128, 128))), "language_model.layers.0.mlp"
    )
    return _write(folder, transformers.Qwen3_5ForConditionalGeneration(config), quantize, quantization_config=_TILES)


CASES = {
    each.__name__.replace("_", " "): each
    for each in (older_key, fbgemm, modelopt_mixed, llama4, gemma4, deepseek_v4, qwen3_vl, multimodal)
}
