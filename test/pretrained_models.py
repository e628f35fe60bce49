"""Tiny transformers models, saved as their publishers save them."""

import torch
import transformers

TOKENS = torch.randint(64, (24, 12), generator=torch.Generator().manual_seed(0)).sort().values
_SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
_EXPERTS = {"num_key_value_heads": 2, "num_experts_per_tok": 2}

CONFIGS = {
    "llama": lambda **own: transformers.LlamaConfig(**_SIZES | own),
    "tied": lambda **own: transformers.LlamaConfig(**_SIZES | own, tie_word_embeddings=True),
    "ragged": lambda: transformers.LlamaConfig(**_SIZES | {"hidden_size": 132, "intermediate_size": 202}),
    "neox": lambda: transformers.GPTNeoXConfig(**_SIZES),
    "gpt2": lambda: transformers.GPT2Config(n_positions=16, **{k: v for k, v in _SIZES.items() if "inter" not in k}),
    "uneven": lambda: transformers.LlamaConfig(**_SIZES | {"hidden_size": 160, "intermediate_size": 96}),
    "gpt-oss": lambda: transformers.GptOssConfig(**_SIZES | _EXPERTS | {"intermediate_size": 128}, num_local_experts=4),
    "mixtral": lambda **own: transformers.MixtralConfig(**_SIZES | _EXPERTS | {"num_local_experts": 4} | own),
}


def new_model(kind="llama", dtype=torch.float32, seed=0, **sizes):
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[kind](**sizes), dtype=dtype).eval()


def published(folder, kind="llama", **options):
    new_model(kind, **options).save_pretrained(folder / "published")
    return folder / "published"


def load(folder, config=None, **options):
    options |= {"quantization_config": config} if config else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def trainer_for(model, folder, optimizer=None, **options):
    arguments = transformers.TrainingArguments(
        folder, max_steps=8, save_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=2,
        max_grad_norm=0.5, learning_rate=3e-3, use_cpu=True, report_to=[], disable_tqdm=True, **options,
    )  # fmt: skip
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    return transformers.Trainer(model, arguments, train_dataset=data, optimizer_cls_and_kwargs=optimizer)


def loss_of(model):
    with torch.no_grad():
        return model.eval()(TOKENS, labels=TOKENS).loss.item()
