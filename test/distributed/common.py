"""The models and steps that scenarios share, and their registry."""

import itertools

import torch
import torch.distributed as dist
from helpers import ADAMW, assert_same, gradient
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

import lowbit
from lowbit.optim import AdamW8bit, Lion8bit, SGD4bit

SCENARIOS = {}
SKIPPED = "a package is missing"
RECIPES = {  # dtype, weight format, master bits
    "fp32": (torch.float32, None, None),
    "bf16": (torch.bfloat16, None, None),
    "bf16+32": (torch.bfloat16, None, 32),
    "fp8+32": (torch.float32, "fp8", 32),
    "fp8": (torch.float32, "fp8", None),
    "nf4": (torch.bfloat16, "nf4", None),
    "int12": (torch.bfloat16, "int12", None),
}
OPTIMIZERS = {
    **ADAMW,
    "Lion": Lion8bit,
    "SGD": lambda params: SGD4bit(params, momentum=0.9),
    "RMSprop": lambda params: lowbit.quantize_optimizer_(torch.optim.RMSprop(params), "8bit"),
    "Adagrad": lambda params: lowbit.quantize_optimizer_(torch.optim.Adagrad(params), "4bit"),
}


def scenario(*axes, worlds=(2, 3)):
    def register(function):
        for arguments in itertools.product(*axes):
            SCENARIOS["-".join([function.__name__, *map(str, arguments)])] = (function, arguments, worlds)

    return register


class Net(nn.Module):
    """Uneven shards, an empty one on three ranks, and on request rows so short that blocks span them."""

    def __init__(self, short_rows=False):
        super().__init__()
        inner = 33 if short_rows else 130
        self.first, self.second, self.last = nn.Linear(300, inner), nn.Linear(inner, 2101), nn.Linear(2101, 2)

    def forward(self, x):
        return self.last(self.second(self.first(x).tanh())).float().square().mean()


class Block(nn.Module):
    """`Module.compile` leaves PyTorch's own classes alone."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x).relu()


class Factored(torch.optim.Optimizer):
    """Keeps state that is not sharded like its parameter. Stock Adafactor does not run on DTensors."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            state["columns"] = state.get("columns", 0) + param.grad.square().sum(0)
            state["average"] = state.get("average", 0) * 0.9 + param.grad
            param.sub_(state["average"] / state["columns"].sqrt(), alpha=0.01)


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def build(recipe, mesh=None, seed=0, short_rows=False, optimizer=None, **sharding):
    dtype, weights, bits = RECIPES[recipe]
    torch.manual_seed(seed)
    model = Net(short_rows).to(dtype)
    if weights:
        lowbit.quantize_(model, weights, preserve_init=bool(bits))
    for module in (*model.children(), model) if mesh else ():
        fully_shard(module, mesh=mesh, **sharding)
    return model, optimizer(model.parameters()) if optimizer else AdamW8bit(model.parameters(), master_weight_bits=bits)


def batch(model, step):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    return torch.randn(4, 300, generator=generator).to(next(model.parameters()).dtype)


def advance(model, optimizer, steps, start=0):
    """On each rank's own data."""
    for step in range(start, start + steps):
        model(batch(model, step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def push(model, optimizer, steps, start=0):
    """With gradients that do not depend on the sharding."""
    for step in range(start, start + steps):
        for position, param in enumerate(model.parameters()):
            grad = gradient(param.shape, step, position).to(param.dtype)
            is_sharded = isinstance(param, DTensor)
            param.grad = distribute_tensor(grad, param.device_mesh, param.placements) if is_sharded else grad
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def exact(run):
    return lowbit.full_precision_state_dict(*run)


def assert_equal_on_all_ranks(tensors):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, dict(tensors))
    assert_same(gathered, gathered[:1] * len(gathered))


def through_lowbit(path, saved, resumed):
    lowbit.save_checkpoint(path, *saved)
    lowbit.load_checkpoint(path, *resumed)


def served(param):
    """The whole weight, as its layer sees it."""
    shard = lowbit.compat.local(param).detach()
    shard = shard.dequantize() if isinstance(shard, lowbit.QuantizedWeight) else shard
    return lowbit.compat.gathered(lowbit.compat.shard_like(param, shard))
