"""Fine-tunes all the weights of a 4-bit checkpoint, and gives the same format back.

Without --checkpoint it first makes one, by quantizing SmolLM2-135M to INT4 in compressed-tensors' layout.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from corpus import standard_library

import lowbit

HELD_OUT = 16  # rows
SERVE = """
import sys, torch, transformers
sys.modules["lowbit"] = None  # importing it would now fail
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
rows = torch.load(sys.argv[2], weights_only=True)
print(f"In transformers, without lowbit: loss {model(rows, labels=rows).loss.item():.4f}")
"""


def fine_tune(checkpoint: str | Path, rows: torch.Tensor, folder: Path) -> None:
    model = lowbit.load_pretrained(checkpoint)  # the codes and scales of the file
    optimizer = lowbit.optim.AdamW8bit(model.parameters(), lr=5e-5)
    print(f"As published: loss {held_out_loss(model, rows[:HELD_OUT]):.4f}")
    for row in rows[HELD_OUT:, None]:
        model.train()(row, labels=row).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"After training: loss {held_out_loss(model, rows[:HELD_OUT]):.4f}")
    print(lowbit.export_pretrained(model, folder), flush=True)  # the layout that it came in


@torch.no_grad()
def held_out_loss(model: transformers.PreTrainedModel, rows: torch.Tensor) -> float:
    return model.eval()(rows, labels=rows).loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the exports")
    parser.add_argument("--checkpoint", help="a quantized model's Hugging Face name, or its folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="to make the checkpoint from")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    checkpoint = arguments.checkpoint or arguments.folder / "published"
    if not arguments.checkpoint:
        # On a CPU without BF16 instructions, FP32 is far faster.
        model = lowbit.load_pretrained(arguments.model, "int4", dtype=torch.float32)
        lowbit.export_pretrained(model, checkpoint, "compressed-tensors")

    tokens = transformers.AutoTokenizer.from_pretrained(checkpoint)(standard_library()[:200_000])["input_ids"]
    rows = torch.tensor(tokens).unfold(0, 128, 128)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[: HELD_OUT + arguments.steps]]
    fine_tune(checkpoint, rows, arguments.folder / "tuned")
    torch.save(rows[:HELD_OUT], arguments.folder / "rows.pt")
    subprocess.run([sys.executable, "-c", SERVE, arguments.folder / "tuned", arguments.folder / "rows.pt"], check=True)


if __name__ == "__main__":
    main()
