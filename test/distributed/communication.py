"""Scenarios in which gradients travel in 8 bits."""

import contextlib
import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from distributed.common import advance, assert_equal_on_all_ranks, batch, build, exact, scenario, through_lowbit
from helpers import assert_same, relative_error, values
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import lowbit
from lowbit import compat
from lowbit.formats.catalog import gradient_encoding
from lowbit.nn.eight_bit_collectives import Collectives

KINDS = ["fsdp2", "replicas", "replicate", "ddp", "ddp views"]  # "replicas" is HSDP with shards of one rank
NCCL_DTYPES = {torch.uint8, torch.int8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}


def wrap(model, kind):
    world = dist.get_world_size()
    if kind.startswith("ddp"):
        return DistributedDataParallel(model, gradient_as_bucket_view=kind == "ddp views", bucket_cap_mb=0.1)
    if torch.__version__ < "2.9":
        pytest.skip("FSDP2 takes a custom reduce-scatter from PyTorch 2.9")
    if kind == "replicate":
        replicate = pytest.importorskip("torch.distributed._composable.replicate_with_fsdp").replicate
        for module in (*model.children(), model):
            replicate(module, mesh=init_device_mesh("cpu", (world,), mesh_dim_names=("replicate",)))
        return model
    shape = {"fsdp2": (world,), "replicas": (world, 1), "hsdp": (2, world // 2)}[kind]
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    return model


def start(kind, recipe="fp32", communicate=True, seed=0):
    model = wrap(build(recipe, seed=seed)[0], kind)
    handle = lowbit.quantize_gradients_(model, "8bit", communicate=True) if communicate else None
    return model, lowbit.optim.AdamW8bit(model.parameters()), handle


def whole(gradient):
    shard = compat.shard_like(gradient, values(compat.local(gradient)).float())
    return shard.full_tensor() if compat.is_dtensor(shard) else shard


def gradients(model):
    return [whole(param.grad) for param in model.parameters()]


@contextlib.contextmanager
def without_sync(model):
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


class Calls(TorchDispatchMode):
    """Holds each collective to what NCCL takes: dense tensors of its dtypes, in equal parts."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            self.names.add(op.overloadpacket.__name__)
            assert all(x.dtype in NCCL_DTYPES and x.is_contiguous() for x in compat.tensors_in(args))
        return op(*args, **(kwargs or {}))


def check_training(path, kind):
    runs = [start(kind, communicate=communicate)[0] for communicate in (True, False)]
    for model in runs:
        with without_sync(model):
            model(batch(model, 0)).backward()
        for step in (1, 2):
            model(batch(model, step)).backward()
    errors = list(map(relative_error, *map(gradients, runs)))
    assert 0.002 < max(errors) < 0.04
    norms = [whole(nn.utils.clip_grad_norm_(model.parameters(), 0.01)) for model in runs]
    assert norms[0].item() == pytest.approx(norms[1].item(), rel=0.005)

    saved, resumed = (start(kind, "int12", seed=seed)[:2] for seed in (0, 1))
    through_lowbit(path, advance(*saved, 3), resumed)
    assert_same(exact(advance(*resumed, 3, 3)), exact(advance(*saved, 3, 3)))
    assert_equal_on_all_ranks(exact(saved))  # each rank has gathered its own replica


@scenario(KINDS)
def gradients_are_near_the_plain_ones_and_a_resume_is_exact(path, kind):
    check_training(path, kind)


@scenario(worlds=[4])
def hsdp_sends_8_bits_both_ways(path):
    check_training(path, "hsdp")
    assert bytes_sent("hsdp", True) < 0.55 * 1.5 * 2 * 2**20  # a shard to its partner, and half of one to and fro
    a_nan_on_one_rank_reaches_all(path, "hsdp", torch.nan)


def a_nan_on_one_rank_reaches_all(_, kind, special):
    model = start(kind, "bf16")[0]
    (model(batch(model, 0)) * (special if dist.get_rank() == 1 else 1)).backward()
    shards = [compat.local(param.grad) for param in model.parameters()]
    assert not any(values(shard).isfinite().all() for shard in shards if shard.numel())


scenario(["fsdp2", "replicas", "ddp"], [torch.nan, torch.inf], worlds=[3])(a_nan_on_one_rank_reaches_all)


def written():
    """By this process, to sockets and anything else."""
    return int(Path("/proc/self/io").read_text().split()[3])


def bytes_sent(kind, communicate):
    """In one backward pass over 2**20 BF16 weights."""
    model = wrap(nn.Sequential(nn.Linear(1024, 1024, bias=False)).bfloat16(), kind)
    lowbit.quantize_gradients_(model, communicate=True) if communicate else None
    for module in model.modules():
        getattr(module, "set_reshard_after_forward", bool)(False)
    for _ in range(3):  # DDP forms its buckets, and kernels go into their cache
        loss = model(torch.randn(4, 1024, dtype=torch.bfloat16)).sum()
        before = written()
        loss.backward()
        dist.barrier()
    return written() - before


@scenario(["fsdp2", "replicas", "ddp"])
def about_half_of_the_bytes_reach_the_socket(_, kind):
    if not Path("/proc/self/io").exists():
        pytest.skip("only Linux counts them")
    world = dist.get_world_size()
    least_in_bf16 = 2 * 2**20 * (world - 1) / world * (1 if kind == "fsdp2" else 2)
    assert 0.5 * least_in_bf16 < bytes_sent(kind, True) < 0.55 * least_in_bf16 < 0.56 * bytes_sent(kind, False)


@scenario(["reduce_scatter", "all_reduce"])
def sums_have_no_bias_and_each_rank_has_its_own_noise(_, name):
    collectives, world = Collectives(gradient_encoding("8bit"), seed=0), dist.get_world_size()
    same = torch.randn(world * 1001, generator=torch.Generator().manual_seed(0)) ** 3
    expected = same.chunk(world)[dist.get_rank()] if name == "reduce_scatter" else same
    with Calls() as calls:
        results = []
        for collectives.round in range(100):
            results.append(getattr(collectives, name)(same, dist.group.WORLD, 1 / world))
    assert calls.names <= {"alltoall_base_", "allgather_"}
    once = relative_error(results[0], expected)
    assert relative_error(torch.stack(results).mean(0), expected) < 0.15 * once
    if name == "reduce_scatter":  # the errors of equal terms partly cancel
        alone = [dist.new_group([rank]) for rank in range(world)][dist.get_rank()]
        assert once < 1.2 * world**-0.5 * relative_error(collectives.reduce_scatter(expected, alone, 1.0), expected)


@scenario(["fsdp2", "replicas", "ddp"], worlds=[2])
def removing_the_handle_brings_plain_communication_back(_, kind):
    (model, _, handle), (plain, *_) = start(kind), start(kind, communicate=False)
    handle.remove()
    for each in (model, plain):
        each(batch(each, 0)).backward()
    assert_same(gradients(model), gradients(plain))
    lowbit.quantize_gradients_(getattr(model, "module", model), communicate=True)
    for each in (model, plain):
        each.zero_grad()
        each(batch(each, 0)).backward()
    assert 0 < relative_error(gradients(model)[1], gradients(plain)[1]) < 0.04
    with pytest.raises(ValueError, match="wrapped already"):
        lowbit.quantize_gradients_(copy.deepcopy(build("fp32")[0]), communicate=True)


@scenario(["divide", "sum"], worlds=[2])
def fsdp2s_own_divide_factor_holds(_, how):
    model, plain = start("fsdp2")[0], start("fsdp2", communicate=False)[0]
    for module in (*model.children(), model):
        module.set_gradient_divide_factor(8.0)
        module.set_force_sum_reduction_for_comms(how == "sum")
    for each in (model, plain):
        each(batch(each, 0)).backward()
    assert relative_error(4 * gradients(model)[2], gradients(plain)[2]) < 0.03
