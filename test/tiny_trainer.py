"""A tiny language model with its tokenizer and text, and Trainers for it. Nothing here imports lowbit."""

import datasets
import tokenizers
import torch
import transformers

WORDS = [str(number) for number in range(62)]
TEXTS = [" ".join(WORDS[start : start + 8]) for start in range(48)]


def tokenizer():
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate([*WORDS, "<end>", "<pad>"])}, "<pad>")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<pad>")


def llama(seed=0, dtype=torch.float32, **sizes):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=128, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2,
        **{"tie_word_embeddings": True} | sizes,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def trainer_for(model, folder, parts=(), cls=transformers.Trainer, **options):
    rows = [list(range(start, start + 8)) for start in range(48)]
    data = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})
    defaults = {"max_steps": 6, "save_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 2}
    defaults |= {"learning_rate": 1e-3, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(folder), **defaults | options)
    return cls(model, arguments, train_dataset=data, eval_dataset=data.take(4), **dict(parts))
