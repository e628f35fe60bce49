"""Scenarios of training under FSDP2 and tensor parallelism."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from devices import late_copies, real_copies
from distributed.common import (
    OPTIMIZERS,
    RECIPES,
    Block,
    Factored,
    Net,
    advance,
    assert_equal_on_all_ranks,
    batch,
    build,
    exact,
    line,
    push,
    scenario,
    served,
    through_lowbit,
)
from helpers import ROUNDING_ERROR, assert_same, drift, relative_error
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import lowbit
from lowbit.kernels.library import newton_schulz
from lowbit.optim import AdamW8bit, Muon8bit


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
        plain.load_state_dict({name: served(value) for name, value in model.state_dict().items()})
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
    advance(model, optimizer, 1)  # the rehearsal, whose gradients wait for step()
    other = build(recipe, line())
    other[0].load_state_dict(copy.deepcopy(model.state_dict()))
    other[1].load_state_dict(copy.deepcopy(optimizer.state_dict()))
    model(batch(model, 1)).backward()
    assert all(param.grad is None for param in model.parameters())
    optimizer.step()
    assert_same(exact(advance(model, optimizer, 2, 2)), exact(advance(*other, 3, 1)))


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
    with mock.patch.object(newton_schulz, "newton_schulz", wraps=newton_schulz.newton_schulz) as iteration:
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
    optimizer.step()  # the rehearsal
    other.load_state_dict(model.state_dict())
    for each in (model, other):
        each.zero_grad()
        each(batch(each, 1)).backward()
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


@scenario(worlds=[2])
def gradients_stay_quantized_when_the_model_is_sharded_later(_):
    model = lowbit.quantize_(Net(False), "int12")
    lowbit.quantize_gradients_(model)
    fully_shard(model.first, mesh=line())
    fully_shard(model, mesh=line())
    model(batch(model, 0)).backward()
    assert [layer.weight.grad.to_local().format for layer in (model.first, model.second)] == ["8bit"] * 2


@scenario(worlds=[2])
def a_stock_optimizer_gives_shards_residuals_and_no_masters(_):
    model = build("nf4", line())[0]
    advance(model, torch.optim.AdamW(model.parameters()), 2)
    assert lowbit.memory_report(model).bytes["masters"] == 0
    assert model.second.weight.to_local().residual is not None
