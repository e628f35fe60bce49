"""Scenarios of DDP, accelerate and bare collectives."""

import contextlib
import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed.common import (
    RECIPES,
    advance,
    assert_equal_on_all_ranks,
    build,
    exact,
    line,
    scenario,
    through_lowbit,
)
from helpers import assert_same
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import lowbit
from lowbit import notices
from lowbit.optim import AdamW4bit, AdamW8bit


@scenario([False, True], worlds=[2])
def ddp_keeps_plain_gradients_and_says_so(_, as_bucket_view):
    (model, optimizer), (other, reference) = build("fp32"), build("fp32")
    lowbit.quantize_gradients_(model, "8bit")
    notices.forget_warnings()
    with pytest.warns(UserWarning, match="cannot quantize gradients under DistributedDataParallel"):
        advance(DistributedDataParallel(model, gradient_as_bucket_view=as_bucket_view), optimizer, 3)
    advance(DistributedDataParallel(other), reference, 3)
    assert_same(exact((model, optimizer)), exact((other, reference)))


@scenario(RECIPES, ["lowbit", "stock", "zero", "zero in buckets"], worlds=[2])
def ddp_replicas_stay_equal(_, recipe, kind):
    def make(seed):
        model, optimizer = build(recipe, seed=seed)
        if kind.startswith("zero"):
            options = {"master_weight_bits": RECIPES[recipe][2], "parameters_as_bucket_view": kind != "zero"}
            optimizer = ZeroRedundancyOptimizer(model.parameters(), AdamW4bit, **options)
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


@scenario(["int4", "nvfp4", "q4_0", "q4_k"], [None, 32], worlds=[2])
def replicas_get_scales_that_have_grown(_, format, bits):
    def assert_equal():
        assert_equal_on_all_ranks({"served": model.weight.dequantize(), "exact": model.weight + 0})

    torch.manual_seed(dist.get_rank())
    model = lowbit.quantize_(nn.Linear(256, 64), format, preserve_init=bool(bits))
    wrapped = DistributedDataParallel(model)
    assert_equal()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), AdamW8bit, lr=3e-3, master_weight_bits=bits)
    for _ in range(6):
        (wrapped(torch.randn(8, 256)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert_equal()


@scenario(worlds=[2])
def ddp_replicas_stay_equal_across_a_resume(path):
    def start(seed):
        model, optimizer = build("bf16", seed=seed + dist.get_rank())
        return DistributedDataParallel(model), optimizer

    unbroken, resumed = advance(*start(0), 25), start(10)
    through_lowbit(path, unbroken, resumed)
    assert_equal_on_all_ranks(exact(advance(*resumed, 25, 25)))
    assert_same(exact(resumed), exact(advance(*unbroken, 25, 25)))


@contextlib.contextmanager
def as_if_fsdp2(accelerator, loading, policy="size_based_wrap", **options):
    """accelerate chooses FSDP only on accelerators, but nothing else in that path needs one."""
    import accelerate

    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2,
        cpu_ram_efficient_loading=loading == "rank 0 loads",
        auto_wrap_policy=policy,
        min_num_params=1,
        **options,
    )
    settings = {"distributed_type": accelerate.DistributedType.FSDP, "fsdp_plugin": plugin}
    with mock.patch.dict(vars(accelerator.state), settings), mock.patch.dict(vars(accelerate.PartialState()), settings):
        yield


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


@scenario(["all ranks load", "rank 0 loads"], [torch.float32, torch.bfloat16], worlds=[2])
def a_model_loaded_in_low_bit_shards_saves_and_exports(path, loading, dtype):
    accelerate = pytest.importorskip("accelerate")
    from pretrained_models import TOKENS, load, published

    from lowbit.integrations.transformers import LowbitConfig

    source = published(path, "tied")  # only rank 0 writes
    dist.barrier()
    model, alone = (load(source, LowbitConfig("nf4"), dtype=dtype) for _ in range(2))
    accelerator = accelerate.Accelerator(cpu=True)
    with as_if_fsdp2(accelerator, loading, "transformer_based_wrap"):
        model, optimizer = accelerator.prepare(model, AdamW8bit(model.parameters()))
        if dtype == torch.float32 or loading == "all ranks load":
            assert_same(model(TOKENS).logits, alone(TOKENS).logits)
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        state = accelerator.get_state_dict(model)
    if dist.get_rank() == 0:  # as the Trainer saves
        model.save_pretrained(path / "packed", state_dict=state)
        with pytest.warns(UserWarning, match="rounds them once more"):
            model.save_pretrained(path / "bf16", state_dict={name: x.bfloat16() for name, x in state.items()})
        notices.forget_warnings()
    assert lowbit.export_pretrained(model, path / "export", "bitsandbytes").largest_error == 0
    again = load(path / "packed")
    assert again.model.layers[0].mlp.up_proj.weight.format == "nf4"
    assert_same(again(TOKENS).logits, model(TOKENS).logits)


@scenario()
def ddp_refuses_step_in_backward(_):
    model, optimizer = build("fp32")
    wrapped, before = DistributedDataParallel(model), exact((model, None))
    lowbit.step_in_backward(optimizer, max_norm=1.0)
    with pytest.raises(RuntimeError, match="before DistributedDataParallel averages"):
        advance(wrapped, optimizer, 1)
    assert_same(exact((model, None)), before)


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
