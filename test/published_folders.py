"""Tiny checkpoints in each published layout. The library that owns a layout writes it, and reads it back."""

import json

import safetensors.torch
import torch
import transformers
from pretrained_models import new_model


def _save(folder, model, state, config):
    model.config.quantization_config = config
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    state = {key: value.contiguous() for key, value in state.items()}
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})


def _in_file(model, folder):
    model.save_pretrained(folder)
    state = safetensors.torch.load_file(folder / "model.safetensors")
    names = [key for key, x in state.items() if x.dim() == 2 and ".layers." in key and not key.endswith(".gate.weight")]
    return {key: value.clone() for key, value in state.items()}, names


def compressed_tensors(folder, preset, kind="llama", clip=1.0, activations=False):
    """`clip` shrinks each range, as calibration does."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = new_model(kind, torch.bfloat16)
    state, names = _in_file(model, folder)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.input_activations = scheme.input_activations if activations or preset == "W8A8" else None
    layers = torch.nn.ModuleList(torch.nn.Linear(*state[x].shape[::-1], False, dtype=torch.bfloat16) for x in names)
    apply_quantization_config(layers, QuantizationConfig(config_groups={"group_0": scheme}))
    for name, layer in zip(names, layers):
        layer.weight.data = weight = state.pop(name)
        rows, groups = layer.weight_scale.view(len(layer.weight_scale), -1).shape
        low, high = (
            x * clip
            for x in weight.view(rows, len(weight) // rows, groups, -1).transpose(1, 2).flatten(2).aminmax(dim=2)
        )
        overall = generate_gparam(low.min(), high.max()) if hasattr(layer, "weight_global_scale") else None
        found = *calculate_qparams(low, high, scheme.weights, overall), overall
        for part, value in zip(("scale", "zero_point", "global_scale"), found):
            if value is not None:
                getattr(layer, f"weight_{part}").data.copy_(value.view_as(getattr(layer, f"weight_{part}")))
        for part in ("input_scale", "input_global_scale"):
            if hasattr(layer, part):
                getattr(layer, part).data.fill_(0.25)
    compressor = ModelCompressor.from_pretrained_model(layers)
    compressor.compress_model(layers)
    compressor.update_config(folder)
    for name, layer in zip(names, layers):
        state |= {f"{name.removesuffix('.weight')}.{key}": value for key, value in layer.state_dict().items()}
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    _save(folder, model, state, config | {"ignore": ["lm_head", "re:.*gate$"]})


def fine_grained_fp8(folder, kind="llama", scale_fmt="float"):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model, config = new_model(kind, torch.bfloat16), transformers.FineGrainedFP8Config(scale_fmt=scale_fmt)
    state, names = _in_file(model, folder)
    quantizer = Fp8Quantize(type("Quantizer", (), {"quantization_config": config}))
    state |= quantizer.convert({name: state[name] for name in names})
    _save(folder, model, state, config.to_dict() | {"modules_to_not_convert": ["lm_head"]})


def bitsandbytes(folder, kind="llama", **options):
    new_model(kind, torch.bfloat16).save_pretrained(folder / "plain")
    options = {f"bnb_4bit_{name}": value for name, value in options.items()}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16, **options)
    transformers.AutoModelForCausalLM.from_pretrained(folder / "plain", quantization_config=config).save_pretrained(
        folder
    )


def gpt_oss(folder):
    """transformers can write this only on a GPU. Any bytes are valid codes."""
    model = new_model("gpt-oss", torch.bfloat16)
    state = _in_file(model, folder)[0]
    for name in [key for key in state if key.endswith("_proj")]:
        experts, inputs, outputs = state.pop(name).shape
        state[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        state[f"{name}_scales"] = torch.randint(119, 122, (experts, outputs, inputs // 32), dtype=torch.uint8)
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    _save(folder, model, state, {"quant_method": "mxfp4", "modules_to_not_convert": plain})


def modelopt(folder, kind="llama"):
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = new_model(kind, torch.bfloat16)
    state, names = _in_file(model, folder)
    for name in names:
        weight, state[f"{name}_scale"], state[f"{name}_scale_2"] = NVFP4QTensor.quantize(state[name], 16)
        state[name], state[name.replace(".weight", ".input_scale")] = weight._quantized_data, torch.tensor(0.25)
    own = {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}}
    (folder / "hf_quant_config.json").write_text(json.dumps(own))
    _save(folder, model, state, convert_hf_quant_config_format(own))


# It runs in a process without lowbit, and puts each folder's logits into it.
OPEN = """
    import json, pathlib, sys, safetensors.torch, torch, transformers
    sys.modules["lowbit"] = None
    torch.set_grad_enabled(False)
    import bitsandbytes
    bitsandbytes.nn.modules.has_avx512bf16 = bool  # its path for such CPUs fails on rows that are no whole blocks
    root = pathlib.Path(sys.argv[1])
    tokens = torch.load(root / "tokens.pt", weights_only=True)

    def with_modelopt(state, config):
        from modelopt.torch.quantization.qtensor import NVFP4QTensor

        for name in [key.removesuffix("_scale_2") for key in state if key.endswith("_scale_2")]:
            packed = NVFP4QTensor(torch.Size([len(state[name]), 2 * state[name].shape[1]]), torch.float32, state[name])
            scales = {"scale": state.pop(name + "_scale"), "double_scale": state.pop(name + "_scale_2")}
            state[name] = packed.dequantize(block_sizes={-1: 16}, **scales)

    def with_compressed_tensors(state, config):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme

        scheme = QuantizationScheme(**config["config_groups"]["group_0"])
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        for layer in [key.removesuffix("weight_scale") for key in state if key.endswith("weight_scale")]:
            parts = {key.removeprefix(layer): state.pop(key) for key in list(state) if key.startswith(layer)}
            state[layer + "weight"] = compressor.decompress(parts, scheme)["weight"]

    def decoded(folder, decode):
        state = safetensors.torch.load_file(folder / "model.safetensors")
        config = transformers.AutoConfig.from_pretrained(folder)
        decode(state, vars(config).pop("quantization_config"))
        cls = getattr(transformers, config.architectures[0])
        return cls.from_pretrained(None, config=config, state_dict=state, output_loading_info=True)

    for folder in (each.parent for each in root.glob("*/*/config.json") if each.parent.name != "plain"):
        if (folder / "hf_quant_config.json").exists():
            model, info = decoded(folder, with_modelopt)
        elif "not for transformers" in folder.parent.name:
            model, info = decoded(folder, with_compressed_tensors)
        else:
            is_gpt_oss = '"mxfp4"' in (folder / "config.json").read_text()  # it would download kernels
            own = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if is_gpt_oss else {}
            model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **own)
        assert not info["missing_keys"] and not info["mismatched_keys"], (folder, info)
        torch.save(model(tokens).logits, folder / "logits.pt")
"""
