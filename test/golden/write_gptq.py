"""Writes the tiny folders in `gptq/` with AutoGPTQ 0.7.1 and AutoAWQ 0.2.9, and the logits that their layers give.

Neither imports under transformers 5, so only their layers' files are loaded:

    pip install --no-deps --target DIR auto-gptq autoawq && python test/golden/write_gptq.py DIR
"""

import json
import runpy
import sys
import types
from pathlib import Path

import safetensors.torch
import torch
import transformers

LIBRARIES = Path(sys.argv[1])
sys.modules["awq"] = package = types.ModuleType("awq")
package.__path__ = [str(LIBRARIES / "awq")]
AWQ = runpy.run_path(str(LIBRARIES / "awq/modules/linear/gemm.py"))
GPTQ = runpy.run_path(str(LIBRARIES / "auto_gptq/nn_modules/qlinear/qlinear_cuda_old.py"))["QuantLinear"]
GPTQ_CONFIG = {"quant_method": "gptq", "damp_percent": 0.1, "desc_act": False, "true_sequential": True}
CASES = {
    "gptq-4-symmetric": GPTQ_CONFIG | {"bits": 4, "group_size": 32, "sym": True},
    "gptq-4": GPTQ_CONFIG | {"bits": 4, "group_size": 32, "sym": False},
    "gptq-8": GPTQ_CONFIG | {"bits": 8, "group_size": -1, "sym": False},
    "awq-4": {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
}


def quantized(layer, config):
    """The library's layer, and the weight that it computes with."""
    top, size = 2 ** config["bits"] - 1, config["group_size"] % (layer.in_features + 1)
    groups = layer.weight.float().unflatten(1, (-1, size))
    low, high = (-groups.abs().amax(2), groups.abs().amax(2)) if config.get("sym") else groups.aminmax(dim=2)
    scales = ((high - low) / (top - 2)).half()  # neither library clips
    zeros = torch.full_like(scales, 8) if config.get("sym") else (-low / scales).round().half() + 1
    if config["quant_method"] == "awq":
        own = AWQ["WQLinear_GEMM"].from_linear(layer, 4, size, scales=scales.t().contiguous(), zeros=zeros.t())
        return own, AWQ["dequantize_gemm"](own.qweight, own.qzeros, own.scales.float(), 4, size).t()
    own = GPTQ(config["bits"], config["group_size"], layer.in_features, layer.out_features, bias=True)
    own.pack(layer, scales, zeros, None)
    wide = type(own)(config["bits"], config["group_size"], layer.in_features, layer.out_features, bias=False)
    wide.load_state_dict(own.state_dict(), strict=False)
    return own, wide.float()(torch.eye(layer.in_features)).t()


torch.set_grad_enabled(False)
for name, config in CASES.items():
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).half().eval()
    model.save_pretrained(folder := Path(__file__).parent / "gptq" / name)
    state, weights = model.state_dict(), {}
    for key, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            own, weights[f"{key}.weight"] = quantized(layer, config)
            state |= {f"{key}.{part}": x.contiguous() for part, x in own.state_dict().items()}
            del state[f"{key}.weight"]
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})
    content = json.loads((folder / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(content, indent=2) + "\n")
    (folder / "generation_config.json").unlink()
    model.float().load_state_dict(weights, strict=False)
    torch.save(model(torch.arange(16)[None]).logits, folder / "logits.pt")
