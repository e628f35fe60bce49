"""What each rank runs. `test_distributed.py` starts the ranks and reports each scenario as a test."""

import contextlib
import copy
import itertools
import json
import math
import os
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from devices import late_copies, real_copies
from helpers import ADAMW, ROUNDING_ERROR, assert_same, drift, gradient, relative_error
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import lowbit
from lowbit import notices
from lowbit.checkpoint import folder
from lowbit.optim import AdamW4bit, AdamW8bit, Lion8bit, Muon8bit, SGD4bit, orthogonal

SCENARIOS = {}
SKIPPED = "a package is missing"
RECIPES = {  # dtype, weight format, master bits
    "fp32": (torch.float32, None, None),
    "bf16": (torch.bfloat16, None, None),
    "bf16+32": (torch.bfloat16, None, 32),
    "fp8+32": (torch.float32, "fp8", 32),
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


@scenario(RECIPES)
def sharded_equals_single(_, recipe):
    assert_same(exact(push(*build(recipe, line()), 5)), exact(push(*build(recipe), 5)))


@scenario(OPTIMIZERS)
def every_optimizer(_, name):
    sharded, single = (push(*build("bf16", mesh, optimizer=OPTIMIZERS[name]), 5) for mesh in (line(), None))
    assert_same(exact(sharded), exact(single))
    # 2 x 2101 elements are quantized although no shard has 4096.
    state = sharded[1].state[sharded[0].last.weight].values()
    assert all(isinstance(value.to_local(), lowbit.QuantizedState) for value in state if value.dim())


@scenario(["Muon", "Factored"])
def optimizers_that_need_whole_matrices(path, name):
    def make(mesh, seed=0):
        def optimizer(params):
            return lowbit.quantize_optimizer_(
                (Factored if name == "Factored" else torch.optim.Muon)([p for p in params if p.dim() == 2][:2]), "8bit"
            )

        return build("fp32", mesh, seed, optimizer=optimizer)

    sharded, resumed = push(*make(line()), 3), make(line(), seed=1)
    # Muon orthogonalises in BF16, so the order of a sum shows.
    assert drift(*(exact(run).values() for run in (sharded, push(*make(None), 3), make(None)))) < 0.05
    lowbit.save_checkpoint(path, *sharded)
    lowbit.load_checkpoint(path, *resumed)
    torch.testing.assert_close(exact(push(*resumed, 5, 3)), exact(push(*sharded, 5, 3)))


@scenario(["hybrid", "one"], ["bf16", "fp8+32"])
def other_meshes(_, kind, recipe):
    world = dist.get_world_size()
    mesh = init_device_mesh("cpu", (world, 1), mesh_dim_names=("replicate", "shard"))
    run = push(*build(recipe, mesh if kind == "hybrid" else mesh["shard"]), 3)
    assert_same(exact(run), exact(push(*build(recipe), 3)))
    if kind == "hybrid":
        assert_equal_on_all_ranks(exact(advance(*run, 2)))
    else:
        assert_same(exact(advance(*run, 2)), exact(advance(*push(*build(recipe), 3), 2)))


@scenario([256, 1000])
def tensor_parallel(path, columns):
    def make(placement):
        whole = torch.linspace(-1, 1, 24 * columns * dist.get_world_size()).view(24, -1).bfloat16()
        model = nn.ParameterList([distribute_tensor(whole, line(), [placement]) if placement else whole])
        return model, AdamW8bit(model.parameters(), lr=0.01)

    by_columns, single, by_rows = push(*make(Shard(1)), 5), push(*make(None), 5), make(Shard(0))
    if columns == 256:  # whole blocks
        assert_same(exact(by_columns), exact(single))
    assert drift(*(exact(run).values() for run in (by_columns, single, make(None)))) < 0.05
    lowbit.save_checkpoint(path, *by_rows)
    lowbit.save_checkpoint(path, *push(*by_rows, 5))
    lowbit.load_checkpoint(path, *by_columns)
    new, old = (optimizer.state[model[0]]["exp_avg"].full_tensor() for model, optimizer in (by_columns, by_rows))
    assert relative_error(new, old) < ROUNDING_ERROR["8bit"]

    model, optimizer = make(Shard(1))
    model[0].grad = distribute_tensor(torch.ones(model[0].shape).bfloat16(), line(), [Replicate()])
    optimizer.step()
    assert optimizer.state[model[0]]["exp_avg"].full_tensor().min().item() == pytest.approx(0.1)


@scenario(["fp8", "int12", "nf4"], [True, False], [True, False])
def all_gather_sends_low_bit_bytes(_, format, reshard, short_rows):
    torch.manual_seed(0)
    model = lowbit.quantize_(Net(short_rows), format, preserve_init=True)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*model.children(), model):
        fully_shard(module, mesh=line(), reshard_after_forward=reshard, mp_policy=policy)
    optimizer, gathered = AdamW8bit(model.parameters(), lr=0.01, master_weight_bits=32), []
    model.second.register_forward_hook(lambda layer, *_: gathered.append(layer.weight.dequantize()), prepend=True)
    for step in range(3):
        plain = Net(short_rows)
        plain.load_state_dict({name: value.full_tensor() for name, value in model.state_dict().items()})
        loss, expected = model(batch(model, step)), plain.bfloat16()(batch(model, step).bfloat16())
        assert_same(gathered[-1], plain.second.weight.detach())
        loss.backward(), expected.backward()
        average = plain.first.weight.grad.float() / dist.get_world_size()
        dist.all_reduce(average)
        assert relative_error(model.first.weight.grad.full_tensor(), average) < 0.02  # BF16 rounds a bias apart
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    assert isinstance(model.second.weight.to_local(), lowbit.QuantizedWeight)


@scenario([True, False])
def meta_initialisation_gives_exact_masters(_, short_rows):
    def make(quantize):
        with torch.device("meta"):
            model = Net(short_rows)
        if quantize:
            lowbit.quantize_(model, "nf4", preserve_init=True)
        fully_shard(model, mesh=line()).to_empty(device="cpu")
        torch.manual_seed(dist.get_rank())
        for layer in model.children():
            layer.reset_parameters()
        return model

    model = make(quantize=True)
    assert lowbit.memory_report(model).bytes["masters"] < 4 * sum(p.numel() for p in model.parameters()) * 0.51
    run = advance(model, AdamW8bit(model.parameters(), lr=0, master_weight_bits=32), 2)
    assert_same(exact(run), lowbit.full_precision_state_dict(make(quantize=False)))


@scenario(["fp8+32", "nf4"], [True, False])
def plain_shards_are_assigned_as_quantized_ones(_, recipe, short_rows):
    plain, _ = build("fp32" if recipe == "fp8+32" else "bf16", line(), short_rows=short_rows)
    with torch.device("meta"):
        model, _ = build(recipe, short_rows=short_rows)
    for module in (*model.children(), model):
        fully_shard(module, mesh=line())
    model.load_state_dict(plain.state_dict(), assign=True)
    expected = build(recipe, line(), seed=1, short_rows=short_rows)
    expected[0].load_state_dict(plain.state_dict())
    run = advance(model, AdamW8bit(model.parameters(), master_weight_bits=RECIPES[recipe][2]), 3)
    assert isinstance(model.second.weight.to_local(), lowbit.QuantizedWeight)
    assert_same(exact(run), exact(advance(*expected, 3)))


@scenario(["bf16", "fp8+32"])
def step_in_backward_under_fsdp(_, recipe):
    model, optimizer = build(recipe, line())
    lowbit.step_in_backward(optimizer, max_norm=math.inf)
    model(batch(model, 0)).backward()
    assert all(param.grad is None for param in model.parameters())
    optimizer.step()
    assert_same(exact(advance(model, optimizer, 2, 1)), exact(advance(*build(recipe, line()), 3)))


@scenario(["fp8+32", "int12"], worlds=[2])
def compiled_blocks_under_fsdp(_, recipe):
    def start(compiles):
        model, _ = build(recipe)
        model.second = Block(model.second)
        if compiles:
            model.second.compile(backend="aot_eager")
        for module in (*model.children(), model):
            fully_shard(module, mesh=line())
        return model, AdamW8bit(model.parameters(), master_weight_bits=RECIPES[recipe][2])

    assert_same(exact(advance(*start(compiles=True), 3)), exact(advance(*start(compiles=False), 3)))


@scenario(["int8", "fp8"], [False, True], worlds=[2])
def products_in_8_bits_under_fsdp(_, matmul, short_rows):
    torch.manual_seed(0)
    model = lowbit.quantize_(Net(short_rows), "int12", matmul=matmul)
    alone, inputs = copy.deepcopy(model), torch.randn(4, 300)
    for module in (*model.children(), model):
        fully_shard(module, mesh=line())
    optimizers = [AdamW8bit(each.parameters(), state_format="fp32") for each in (model, alone)]
    for _ in range(1 if short_rows else 3):  # where blocks span rows, sharding changes them
        losses = [each(inputs) for each in (model, alone)]
        sum(losses).backward()
        torch.testing.assert_close(*losses, rtol=0.02 * short_rows, atol=0)
        assert relative_error(model.first.weight.grad.full_tensor(), alone.first.weight.grad) <= 0.05 * short_rows
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    assert model.second.matmul == matmul


@scenario(["fp8+32", "int12"], [False, True])
def offloaded_uneven_shards(_, recipe, short_rows):
    offloaded = build(recipe, line(), short_rows=short_rows, offload_policy=CPUOffloadPolicy(pin_memory=False))
    with real_copies("all_gather_inputs"):
        advance(*offloaded, 2)
    assert_same(exact(offloaded), exact(advance(*build(recipe, line(), short_rows=short_rows), 2)))


@scenario(["step", "quantize"], worlds=[2])
def hooks_wait_for_offloaded_gradients(_, hook):
    def start(**sharding):
        model, optimizer = build("fp32", line(), **sharding)
        lowbit.step_in_backward(optimizer, max_norm=math.inf) if hook == "step" else lowbit.quantize_gradients_(model)
        return model, optimizer

    with late_copies("foreach_reduce"):
        offloaded = advance(*start(offload_policy=CPUOffloadPolicy(pin_memory=False)), 2)
    assert_same(exact(offloaded), exact(advance(*start(), 2)))


@scenario(["fp32", "fp8+32"])
def muon_orthogonalises_each_matrix_whole_and_once(path, recipe):
    def start(mesh=None):
        return build(recipe, mesh, optimizer=lambda params: Muon8bit(params, master_weight_bits=RECIPES[recipe][2]))

    sharded, resumed = start(line()), start(line())
    with mock.patch.object(orthogonal, "newton_schulz", wraps=orthogonal.newton_schulz) as iteration:
        push(*sharded, 2)
    dist.all_reduce(calls := torch.tensor(iteration.call_count))
    assert calls == 2 * 3
    through_lowbit(path, sharded, resumed)
    assert_same(exact(push(*resumed, 2, 2)), exact(push(*start(), 4)))


@scenario()
def clipping_in_backward_measures_the_global_norm(_):
    (model, optimizer), (other, _) = build("fp32", line()), build("fp32", line())
    handle = lowbit.step_in_backward(optimizer, max_norm=1e-3)
    for each in (model, other):
        each(batch(each, 0)).backward()
    torch.testing.assert_close(handle.grad_norm, nn.utils.clip_grad_norm_(other.parameters(), 1.0).full_tensor())


def accumulate_clip_and_step(model, optimizer, steps, start=0):
    norms = []
    for step in range(start, start + steps):
        for part in range(2):
            model(batch(model, 2 * step + part)).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1e-2))
        optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
    return norms


@scenario(["fp32", "int12"], ["8bit", "RMSprop"])
def quantized_gradients_under_fsdp(path, recipe, kind):
    def start(quantizes=True):
        model = build(recipe, line())[0]
        if quantizes:
            lowbit.quantize_gradients_(model, "8bit")
        return model, OPTIMIZERS[kind](model.parameters())

    run, resumed, plain = start(), start(), start(quantizes=False)
    for model, _ in (run, plain):
        model(batch(model, 0)).backward()
    for ours, stock in zip(run[0].parameters(), plain[0].parameters()):
        shard = ours.grad.to_local()
        assert isinstance(shard, lowbit.QuantizedGradient) or shard.untyped_storage().nbytes() == shard.nbytes
        assert isinstance(shard, lowbit.QuantizedGradient) == (ours.numel() >= 4096)
        assert relative_error(ours.grad.full_tensor(), stock.grad.full_tensor()) < 0.02
    norms = [accumulate_clip_and_step(*each, 2)[0].full_tensor() for each in (run, plain)]
    torch.testing.assert_close(*norms, rtol=0.01, atol=0)
    through_lowbit(path, run, resumed)
    for each in (run, resumed):
        accumulate_clip_and_step(*each, 3, 2)
    assert_same(exact(resumed), exact(run))


@scenario([False, True], worlds=[2])
def ddp_keeps_plain_gradients_and_says_so(_, as_bucket_view):
    (model, optimizer), (other, reference) = build("fp32"), build("fp32")
    lowbit.quantize_gradients_(model, "8bit")
    notices.forget_warnings()
    with pytest.warns(UserWarning, match="cannot quantize gradients under DistributedDataParallel"):
        advance(DistributedDataParallel(model, gradient_as_bucket_view=as_bucket_view), optimizer, 3)
    advance(DistributedDataParallel(other), reference, 3)
    assert_same(exact((model, optimizer)), exact((other, reference)))


@scenario(RECIPES, ["lowbit", "stock", "zero"], worlds=[2])
def ddp_replicas_stay_equal(_, recipe, kind):
    def make(seed):
        model, optimizer = build(recipe, seed=seed)
        if kind == "zero":
            optimizer = ZeroRedundancyOptimizer(model.parameters(), AdamW4bit, master_weight_bits=RECIPES[recipe][2])
        return model, torch.optim.AdamW(model.parameters()) if kind == "stock" else optimizer

    model, optimizer = make(dist.get_rank())
    wrapped = DistributedDataParallel(model)
    assert_same(exact((model, None)), exact((make(0)[0], None)))
    generator = torch.get_rng_state()
    advance(wrapped, optimizer, 6)
    assert_same(torch.get_rng_state(), generator)
    assert_equal_on_all_ranks(model.state_dict())
    before = copy.deepcopy(model.state_dict())
    DistributedDataParallel(model)  # as on a resume
    assert_same(model.state_dict(), before)


@scenario(worlds=[2])
def ddp_replicas_stay_equal_across_a_resume(path):
    def start(seed):
        model, optimizer = build("bf16", seed=seed + dist.get_rank())
        return DistributedDataParallel(model), optimizer

    unbroken, resumed = advance(*start(0), 25), start(10)
    through_lowbit(path, unbroken, resumed)
    assert_equal_on_all_ranks(exact(advance(*resumed, 25, 25)))
    assert_same(exact(resumed), exact(advance(*unbroken, 25, 25)))


def as_if_fsdp2(accelerator, loading, policy="size_based_wrap"):
    """accelerate chooses FSDP only on accelerators, but nothing else in that path needs one."""
    import accelerate

    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2,
        cpu_ram_efficient_loading=loading == "rank 0 loads",
        auto_wrap_policy=policy,
        min_num_params=1,
    )
    settings = {"distributed_type": accelerate.DistributedType.FSDP, "fsdp_plugin": plugin}
    return mock.patch.dict(vars(accelerator.state), settings)


@scenario(["bf16+32", "fp8+32", "nf4"], ["all ranks load", "rank 0 loads"], worlds=[2])
def accelerate_fsdp2(_, recipe, loading):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    with as_if_fsdp2(accelerator, loading):
        model, optimizer = accelerator.prepare(*build(recipe))
    expected = build(recipe, line())
    if loading == "rank 0 loads" and recipe == "nf4":  # the weights travel in BF16
        expected[0].load_state_dict(lowbit.dequantize_state_dict(expected[0].state_dict()))
    assert type(model.second.weight.to_local()) is type(expected[0].second.weight.to_local())
    assert_same(exact(advance(model, optimizer, 3)), exact(advance(*expected, 3)))


@scenario(["all ranks load", "rank 0 loads"], worlds=[2])
def a_model_loaded_in_low_bit_shards_saves_and_exports(path, loading):
    accelerate = pytest.importorskip("accelerate")
    from pretrained_models import TOKENS, load, published

    from lowbit.integrations.transformers import LowbitConfig

    source = published(path, "tied")  # only rank 0 writes
    dist.barrier()
    model, alone = (load(source, LowbitConfig("nf4")) for _ in range(2))
    accelerator = accelerate.Accelerator(cpu=True)
    with as_if_fsdp2(accelerator, loading, "transformer_based_wrap"):
        model, optimizer = accelerator.prepare(model, AdamW8bit(model.parameters()))
        assert_same(model(TOKENS).logits, alone(TOKENS).logits)
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    with as_if_fsdp2(accelerator, loading):  # again, since accelerate has reset it
        state = accelerator.get_state_dict(model)
    if dist.get_rank() == 0:  # as the Trainer saves
        model.save_pretrained(path / "packed", state_dict=state)
        with pytest.warns(UserWarning, match="rounds them once more"):
            model.save_pretrained(path / "bf16", state_dict={name: x.bfloat16() for name, x in state.items()})
        notices.forget_warnings()
    assert lowbit.export_pretrained(model, path / "export", "bitsandbytes").largest_error == 0
    again = load(path / "packed")
    assert again.model.layers[0].mlp.up_proj.weight.format == "nf4"
    assert_same(lowbit.full_precision_state_dict(again), lowbit.full_precision_state_dict(model))


@scenario()
def ddp_refuses_step_in_backward(_):
    model, optimizer = build("fp32")
    wrapped, before = DistributedDataParallel(model), exact((model, None))
    lowbit.step_in_backward(optimizer, max_norm=1.0)
    with pytest.raises(RuntimeError, match="before DistributedDataParallel averages"):
        advance(wrapped, optimizer, 1)
    assert_same(exact((model, None)), before)


def through_lowbit(path, saved, resumed):
    lowbit.save_checkpoint(path, *saved)
    lowbit.load_checkpoint(path, *resumed)


def through_dcp(save, **options):
    def route(path, saved, resumed):
        chosen = StateDictOptions(**options)
        save(dict(zip("mo", get_state_dict(*saved, options=chosen))), path)
        dist.barrier()
        template = dict(zip("mo", get_state_dict(*resumed, options=chosen)))
        dcp.load(template, checkpoint_id=path)
        set_state_dict(*resumed, model_state_dict=template["m"], optim_state_dict=template["o"], options=chosen)

    return route


def through_full(**options):
    def route(path, saved, resumed):
        model, optimizer = get_state_dict(
            *saved, options=StateDictOptions(full_state_dict=True, cpu_offload=bool(options))
        )
        chosen = StateDictOptions(full_state_dict=True, **options)
        set_model_state_dict(resumed[0], model, options=chosen)
        set_optimizer_state_dict(*resumed, optimizer, options=chosen)

    return route


def dcp_save(state, path):
    dcp.save(state, checkpoint_id=path)


ROUTES = {
    "lowbit": through_lowbit,
    "dcp": through_dcp(dcp_save),
    "flattened": through_dcp(dcp_save, flatten_optimizer_state_dict=True),
    "async": through_dcp(lambda state, path: dcp.async_save(state, checkpoint_id=path).result()),
    "async writer": through_dcp(
        lambda state, path: dcp.async_save(state, storage_writer=dcp.FileSystemWriter(path)).result()
    ),
    "full": through_full(),
    "broadcast": through_full(broadcast_from_rank0=True),
}


@scenario(ROUTES, ["bf16+32", "fp8+32"])
def resume(path, route, recipe):
    saved, resumed = advance(*build(recipe, line()), 3), build(recipe, line(), seed=1)
    ROUTES[route](path, saved, resumed)
    for step in range(3, 8):
        assert_same(exact(advance(*resumed, 1, step)), exact(advance(*saved, 1, step)))
    if path.exists() and recipe == "bf16+32":  # 4 bytes of weight and 2 of state, where FP32 state would make 12
        assert sum(file.stat().st_size for file in path.rglob("*")) < 7.5 * sum(
            p.numel() for p in saved[0].parameters()
        )


@scenario(["lowbit", "dcp"], ["fp8+32", "nf4", "int12"], ["rows", "short"], ["gather", "scatter"])
def reshard(path, route, recipe, rows, direction):
    meshes = (line(), None) if direction == "gather" else (None, line())
    saved, resumed = (build(recipe, mesh, seed, rows == "short") for seed, mesh in enumerate(meshes))
    ROUTES[route](path, push(*saved, 3), resumed)
    if rows == "rows":
        assert_same(exact(push(*resumed, 5, 3)), exact(push(*saved, 5, 3)))
        return
    new, old = (optimizer.state[model.second.weight]["exp_avg"] for model, optimizer in (resumed, saved))
    new, old = (state.full_tensor() if isinstance(state, DTensor) else state for state in (new, old))
    assert relative_error(new, old) < ROUNDING_ERROR["8bit"]
    assert (
        relative_error(exact(resumed)["second.weight"], exact(saved)["second.weight"])
        < ROUNDING_ERROR[recipe.split("+")[0]]
    )


@scenario(["lowbit", "dcp"])
def between_two_and_three_ranks(path, route):
    """The launcher runs two ranks and then three, in the same folder."""
    shared, run = path.parent.parent / route, build("fp8+32", line(), seed=dist.get_world_size())
    if dist.get_world_size() == 2:
        push(*run, 3)
        lowbit.save_checkpoint(shared, *run) if route == "lowbit" else dcp_save(
            dict(zip("mo", get_state_dict(*run))), shared
        )
        assert shared.exists()
        return
    lowbit.load_checkpoint(shared, *run) if route == "lowbit" else through_dcp(lambda *_: None)(shared, run, run)
    assert_same(exact(push(*run, 5, 3)), exact(push(*build("fp8+32", seed=2), 8)))


@scenario(["append", "verify", "read", "commit"])
def a_failure_on_one_rank_raises_on_all(path, failing):
    run = advance(*build("fp8+32", line()), 1)
    lowbit.save_checkpoint(path, *run, "old")
    is_chosen = dist.get_rank() == (0 if failing == "commit" else 1)
    broken = mock.Mock(side_effect=OSError("the disk is gone")) if is_chosen else getattr(folder, failing)
    with mock.patch.object(folder, failing, broken), pytest.raises((OSError, RuntimeError), match="the disk is gone"):
        (lowbit.load_checkpoint if failing in ("verify", "read") else lowbit.save_checkpoint)(path, *run)
    assert lowbit.load_checkpoint(path, *run) == "old"


@scenario(["unpicklable", "interrupt", "other shapes", "other folder"], worlds=[2])
def no_failure_leaves_a_rank_waiting(path, kind):
    run = advance(*build("fp32", line(), optimizer=lambda params: Factored([p for p in params if p.dim() == 2][:2])), 1)
    lowbit.save_checkpoint(path, *run, "old")
    model, optimizer, target = *run, path

    def fail(*_):
        raise KeyboardInterrupt if kind == "interrupt" else ValueError(lambda: 0)

    with contextlib.ExitStack() as undo:
        if kind == "other shapes":
            shard = torch.ones(2, 3 + dist.get_rank())
            model, optimizer = nn.ParameterList([DTensor.from_local(shard, line(), [Shard(0)])]), None
        elif dist.get_rank() == 1 and kind == "other folder":
            target = path.with_name("elsewhere")
        elif dist.get_rank() == 1:  # before the collective that gathers Factored's state
            undo.enter_context(model.register_state_dict_pre_hook(fail))
        with pytest.raises((RuntimeError, KeyboardInterrupt)):
            lowbit.save_checkpoint(target, model, optimizer, "new")
    assert lowbit.load_checkpoint(path, *run) == "old"


@scenario(["broadcast", "send", "all_gather", "all_reduce"], ["float32", "bfloat16", "float16"], worlds=[2])
def a_plain_peer_gets_the_apparent_dtype(_, collective, dtype):
    torch.manual_seed(0)
    weight = lowbit.quantize(torch.randn(8, 128, dtype=getattr(torch, dtype)), "fp8")
    expected = weight.dequantize()
    own = torch.zeros_like(expected) if dist.get_rank() else weight
    if collective == "all_gather":
        dist.all_gather(gathered := [torch.zeros_like(expected) for _ in range(2)], own)
        own = gathered[0]
    elif collective == "send":
        dist.recv(own, 0) if dist.get_rank() else dist.send(own, 1)
    else:
        dist.broadcast(own, 0) if collective == "broadcast" else dist.all_reduce(own)
    assert_same([own + 0, weight + 0], [expected + 0] * 2)


@scenario(["float32", "bfloat16"], worlds=[2])
def a_quantized_peer_gets_equal_values_or_is_told(_, dtype):
    torch.manual_seed(dist.get_rank())
    weight = lowbit.quantize(torch.randn(8, 128), "fp8").to(getattr(torch, dtype))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dist.broadcast(weight, 0)
    if dtype == "float32":
        assert_equal_on_all_ranks({"weight": weight + 0})
    assert len(caught) == (dtype == "bfloat16" and dist.get_rank() == 1)


@scenario(["dcp", "full", "ddp"], worlds=[2])
def plain_values_are_loaded_to_the_nearest_level(path, route):
    """For the rows of `compat.CALLERS` that ask for it."""
    plain, (model, _) = build("fp32")[0], build("fp8+32", None if route == "ddp" else line(), seed=dist.get_rank())
    if route == "dcp":
        dcp_save(plain.state_dict(), path)
        dcp.load(model.state_dict(), checkpoint_id=path)
    elif route == "full":
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, {} if dist.get_rank() else plain.state_dict(), options=options)
    else:
        DistributedDataParallel(model)
    weight = model.second.weight if route == "ddp" else model.second.weight.full_tensor()
    assert_same(weight + 0, lowbit.quantize(plain.second.weight, "fp8") + 0)


def main(root, rank, world, *wanted):
    root, rank, world = Path(root), int(rank), int(world)
    torch.set_num_threads(1)
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1"
    )  # for accelerate
    store = dist.FileStore(str(root / f"store{world}"), world)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timedelta(seconds=120))
    for name, (function, arguments, worlds) in SCENARIOS.items():
        if world not in worlds or (wanted and not any(word in name for word in wanted)):
            continue
        failure = None
        try:
            function(root / str(world) / name, *arguments)
        except pytest.skip.Exception:
            failure = SKIPPED
        except BaseException:
            failure = traceback.format_exc()
        with (root / f"results-{world}-{rank}").open("a") as file:
            print(json.dumps([name, failure]), file=file)
        store.set(f"{name}/{rank}", "")  # a rank that is stuck in a collective times out here, for all to see
        store.wait([f"{name}/{other}" for other in range(world)], timedelta(seconds=150))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
