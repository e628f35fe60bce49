"""Tokens a second and the allocator's peak, for training and generating with Llama's shapes and random weights.

It needs only torch, so the model is a plain Llama of its own. Generation times one token for a sequence of 128.
"""

import argparse
import gc
import importlib.util
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu
from torch.utils.checkpoint import checkpoint

import lowbit
from benchmarks.common import DEVICE, fused_adamw, peak_extra_bytes, print_table, seconds


class Shape(NamedTuple):
    width: int
    inner: int
    layers: int
    head_size: int
    shared_heads: int
    vocabulary: int
    tokens: int = 2048


SHAPES = {"1B": Shape(2048, 8192, 16, 64, 8, 128256), "8B": Shape(4096, 14336, 32, 128, 8, 128256)}
TINY = {"Tiny": Shape(256, 256, 1, 64, 2, 256, tokens=32)}
HAS_BITSANDBYTES = importlib.util.find_spec("bitsandbytes") is not None
_PLACE: dict[str, Any] = {"device": DEVICE, "dtype": torch.bfloat16}


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, inner, shared = shape.width, shape.inner, shape.shared_heads * shape.head_size
        sizes = [
            (width, width),
            (width, shared),
            (width, shared),
            (width, width),
            *[(width, inner)] * 2,
            (inner, width),
        ]
        self.layers = nn.ModuleList(nn.Linear(*each, bias=False, **_PLACE) for each in sizes)
        self.norms, self.head_size = nn.ModuleList(nn.RMSNorm(width, **_PLACE) for _ in range(2)), shape.head_size

    def forward(self, hidden: Tensor, past: Tensor | None = None) -> Tensor:
        *attention, output, gate, up, down = self.layers
        normal = self.norms[0](hidden)
        q, k, v = (each(normal).unflatten(2, (-1, self.head_size)).transpose(1, 2) for each in attention)
        k, v = (k, v) if past is None else (torch.cat([past, each], 2) for each in (k, v))
        attended = scaled_dot_product_attention(q, k, v, is_causal=past is None, enable_gqa=True)
        hidden = hidden + output(attended.transpose(1, 2).flatten(2))
        normal = self.norms[1](hidden)
        return hidden + down(silu(gate(normal)) * up(normal))


class Llama(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width, **_PLACE)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, **_PLACE)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False, **_PLACE)

    def loss(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        return lowbit.linear_cross_entropy(self.norm(hidden), self.head.weight, tokens.roll(-1, 1))

    @torch.no_grad()
    def next_token(self, token: Tensor, past: Tensor) -> Tensor:
        hidden = self.embedding(token)
        for block in self.blocks:
            hidden = block(hidden, past)
        return self.head(self.norm(hidden)).argmax(2)


def training(shape: Shape, way: str) -> tuple[Callable[[], Any], int]:
    model, tokens = Llama(shape), torch.randint(shape.vocabulary, (1, shape.tokens), device=DEVICE)
    if way.startswith("smallest"):
        lowbit.quantize_(model, "int12", lambda module, _: isinstance(module, nn.Linear | nn.Embedding))
    if way.startswith("bitsandbytes"):
        optimizer = importlib.import_module("bitsandbytes.optim").AdamW8bit(model.parameters(), lr=1e-5)
    else:
        optimizer = (fused_adamw if way == "BF16" else lowbit.optim.AdamW4bit)(model.parameters(), lr=1e-5)
    if way == "smallest, with 8-bit gradients":
        lowbit.quantize_gradients_(model)
    if in_backward := way == "smallest, in backward":
        lowbit.step_in_backward(optimizer, max_norm=1.0)

    def step() -> None:
        model.loss(tokens).backward()
        if not in_backward:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step, shape.tokens


def generating(shape: Shape, way: str) -> tuple[Callable[[], Any], int]:
    model, token = Llama(shape), torch.zeros(1, 1, dtype=torch.long, device=DEVICE)
    for block in model.blocks if way.startswith("bitsandbytes") else ():
        for number, layer in enumerate(block.layers):
            kind = importlib.import_module("bitsandbytes.nn").LinearNF4
            theirs = kind(
                layer.in_features, layer.out_features, bias=False, compute_dtype=torch.bfloat16, device="meta"
            )
            theirs.weight = type(theirs.weight)(layer.weight.data.cpu(), False, quant_type="nf4", module=theirs)
            block.layers[number] = theirs.to(DEVICE)
    if way in ("int12", "fp8", "nf4"):
        lowbit.quantize_(model.blocks, way)
    past = torch.zeros(1, shape.shared_heads, 128, shape.head_size, **_PLACE)
    return lambda: model.next_token(token, past), 1


WAYS = {
    training: [
        "smallest, in backward",
        "smallest, with 8-bit gradients",
        "balanced",
        "BF16",
        "bitsandbytes' AdamW8bit",
    ],
    generating: ["nf4", "fp8", "int12", "BF16", "bitsandbytes' NF4"],
}


def measured(build: Any, shape: Shape, way: str) -> list[str]:
    gc.collect()
    call, tokens = build(shape, way)
    call(), call()
    held = torch.cuda.memory_allocated() if DEVICE.type == "cuda" else 0
    peak = held + peak_extra_bytes(call)
    time = statistics.median(seconds(call) for _ in range(3 if build is training else 15))
    return [f"{tokens / time:,.0f}", f"{peak / 2**30:.1f} GiB" if held else "Only for a GPU"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    shapes, failures = TINY if parser.parse_args().tiny else SHAPES, []

    def rows(build: Any, shape: Shape) -> Iterator[list[str]]:
        for way in (each for each in WAYS[build] if HAS_BITSANDBYTES or not each.startswith("bitsandbytes")):
            try:
                yield [way, *measured(build, shape, way)]
            except torch.cuda.OutOfMemoryError:
                yield [way, "", "Does not fit"]
            except Exception as error:
                failures.append(repr(error))
                yield [way, f"**FAILED**: {error!r}"[:300]]

    for name, shape in shapes.items():
        for build in WAYS:
            print_table(f"{name}, {build.__name__}", ["Way", "Tokens a second", "Peak"], rows(build, shape))
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
