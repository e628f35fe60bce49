"""Small training runs, in any precision."""

import torch
from helpers import ADAMW
from torch import nn

import lowbit

# name: dtype, weight format, state format, master bits
RECIPES = {
    "stock": (torch.float32, None, None, None),
    "fp32": (torch.float32, None, "8bit", None),
    "bf16": (torch.bfloat16, None, "4bit", None),
    "bf16+32": (torch.bfloat16, None, "8bit", 32),
    "bf16+24": (torch.bfloat16, None, "fp8", 24),
    "fp16+32": (torch.float16, None, "8bit", 32),
    "fp8": (torch.bfloat16, "fp8", "4bit", None),
    "fp8+32": (torch.float32, "fp8", "8bit", 32),
    "nf4+32": (torch.bfloat16, "nf4", "fp8", 32),
    "nf4 stock": (torch.float32, "nf4", None, None),
}


class Net(nn.Module):
    """Has a tie, buffers, odd shapes, and rows both longer and shorter than a block."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(35, 130), nn.Linear(130, 35, bias=False)
        self.head.weight = self.embedding.weight
        self.down, self.norm, self.up = nn.Linear(130, 33), nn.BatchNorm1d(33), nn.Linear(33, 130)

    def forward(self, tokens):
        return self.head(self.up(self.norm(self.down(self.embedding(tokens))))).float().square().mean()


def build(recipe, seed=0, **options):
    dtype, weights, state, master_bits = RECIPES[recipe]
    torch.manual_seed(seed)
    model = Net().to(dtype)
    if weights:
        lowbit.quantize_(model, weights, lambda layer, _: isinstance(layer, nn.Linear), preserve_init=bool(master_bits))
    if state is None:
        return model, torch.optim.AdamW(model.parameters(), **options)
    return model, ADAMW[state](model.parameters(), master_weight_bits=master_bits, **options)


def advance(model, optimizer, steps, start=0):
    for step in range(start, start + steps):
        model(torch.randint(35, (8,), generator=torch.Generator().manual_seed(step))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def snapshot(model, optimizer):
    return lowbit.dequantize_state_dict(model.state_dict()), lowbit.full_precision_state_dict(model, optimizer)
