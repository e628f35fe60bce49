"""QLoRA: load a model straight into NF4, train an adapter, resume, export, and generate without lowbit."""

import argparse
import subprocess
import sys
from pathlib import Path

import peft
import torch
import transformers
from corpus import standard_library

import lowbit
from lowbit.integrations.transformers import LowbitConfig

HELD_OUT = 16  # rows
GENERATE = """
import sys, transformers
sys.modules["lowbit"] = None  # importing it would now fail
generator = transformers.pipeline("text-generation", sys.argv[1], device_map="auto")
print(generator("def ", max_new_tokens=20, do_sample=False)[0]["generated_text"])
"""


def train(arguments: argparse.Namespace, rows: torch.Tensor, resume_from: Path | None = None) -> peft.PeftModel:
    # With bitsandbytes, only this config would differ. On a CPU without BF16 instructions, FP32 is far faster.
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    config = LowbitConfig("nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, quantization_config=config, dtype=dtype)
    model = peft.prepare_model_for_kbit_training(model)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))

    settings = transformers.TrainingArguments(
        arguments.folder,
        max_steps=arguments.steps,
        save_steps=arguments.steps // 2,
        per_device_train_batch_size=1,
        report_to=[],
    )
    data = [{"input_ids": row, "labels": row} for row in rows[HELD_OUT:]]
    optimizer = lowbit.optim.AdamW8bit, {"lr": 5e-4}
    trainer = transformers.Trainer(model, settings, train_dataset=data, optimizer_cls_and_kwargs=optimizer)
    if resume_from is None:
        print(f"Before training: loss {held_out_loss(model, rows[:HELD_OUT]):.4f}")
    trainer.train(resume_from)
    print(f"After {'resuming' if resume_from else 'training'}: loss {held_out_loss(model, rows[:HELD_OUT]):.4f}")
    return model


@torch.no_grad()
def held_out_loss(model: peft.PeftModel, tokens: torch.Tensor) -> float:
    tokens = tokens.to(model.device)
    return model.eval()(tokens, labels=tokens).loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoints and the export")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hugging Face name, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=128, help="in each step")
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2, to leave one for after the resume")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(standard_library()[:200_000])["input_ids"])
    rows = tokens.unfold(0, arguments.tokens, arguments.tokens)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]

    train(arguments, rows)
    model = train(arguments, rows, resume_from=arguments.folder / f"checkpoint-{arguments.steps // 2}")

    export = arguments.folder / "export"
    print(lowbit.export_pretrained(model, export, "bitsandbytes"), "\nFrom the export, without lowbit:", flush=True)
    tokenizer.save_pretrained(export)
    subprocess.run([sys.executable, "-c", GENERATE, export], check=True)


if __name__ == "__main__":
    main()
