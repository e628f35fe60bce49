"""Wrote `v3/whole/` with format 3's release: pickles of whole models, and a run whose weights were held transposed."""

import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from helpers import train
from safetensors.torch import load_file, save_file

import lowbit

SIZES = {"vocab_size": 8, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
SIZES |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
EXPERTS = ("model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj")  # the second is square
OPTIMIZERS = {
    "lowbit": lambda params: lowbit.optim.AdamW4bit(params),
    "masters": lambda params: lowbit.optim.AdamW4bit(params, master_weight_bits=32),
    "stock": lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9),
}


def gpt_oss(folder):
    torch.manual_seed(0)
    sizes = {"intermediate_size": 64, "head_dim": 4, "num_key_value_heads": 1, "num_local_experts": 1}
    config = transformers.GptOssConfig(**SIZES, **sizes, num_experts_per_tok=1)
    transformers.GptOssForCausalLM(config).save_pretrained(folder)
    state = load_file(folder / "model.safetensors")
    for name in EXPERTS:
        shape = (1, state.pop(name).shape[2], 2)
        state[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        state[f"{name}_scales"] = torch.randint(119, 122, shape, dtype=torch.uint8)
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    config.architectures, config.quantization_config = ["GptOssForCausalLM"], {"quant_method": "mxfp4"}
    config.save_pretrained(folder)
    return lowbit.load_pretrained(folder)


def under_recipe(model):
    arguments = transformers.TrainingArguments(tempfile.mkdtemp(), use_cpu=True, report_to=[])
    lowbit.apply_recipe(transformers.Trainer(model, arguments), "smallest")
    return model


def write(root):
    root.mkdir(exist_ok=True)
    expected = {}
    for name, build in OPTIMIZERS.items():
        model = gpt_oss(Path("published"))
        optimizer = train(build([model.get_parameter(each) for each in EXPERTS]), 2)
        model.zero_grad()
        weights = lowbit.full_precision_state_dict(model, optimizer)
        state = lowbit.dequantize_state_dict(optimizer.state_dict())["state"]
        key = "momentum_buffer" if name == "stock" else "exp_avg"
        for number, each in enumerate(EXPERTS):
            expected[f"{name} {each}"] = weights[each].mT.contiguous()
            expected[f"{name} state {each}"] = state[number][key].mT.bfloat16().contiguous()
        torch.save([model.state_dict(), optimizer.state_dict()], root / f"{name}.pt")
        if name == "masters":
            lowbit.save_checkpoint(root / "checkpoint", model, optimizer)
        if name == "lowbit":
            model.save_pretrained(root / "packed")
            (root / "transposed.pickle").write_bytes(pickle.dumps(under_recipe(model), protocol=4))
    save_file(expected, root / "expected.safetensors")
    shutil.copytree("published", root / "published")

    from lowbit.integrations.transformers import LowbitConfig

    config = transformers.LlamaConfig(**SIZES, intermediate_size=64, head_dim=2)
    transformers.LlamaForCausalLM(config).save_pretrained("plain")
    plain = [transformers.LlamaForCausalLM.from_pretrained("plain") for _ in range(2)]
    loaded = transformers.LlamaForCausalLM.from_pretrained("plain", quantization_config=LowbitConfig("nf4"))
    models = [lowbit.quantize_(plain[0], "nf4"), under_recipe(plain[1]), loaded]
    (root / "models.pickle").write_bytes(pickle.dumps(models, protocol=4))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
