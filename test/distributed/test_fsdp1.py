"""`FullyShardedDataParallel` on two real processes over gloo. Run as a script, this file is one of them."""

import datetime
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from helpers import ROOT, assert_same, through_file
from torch import nn
from torch.distributed.fsdp import FullOptimStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import lowbit
from lowbit.optim import AdamW8bit


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 130), nn.Tanh(), nn.Linear(130, 128)).bfloat16()


def sharded(model, original, **options):
    policy = ModuleWrapPolicy([nn.Linear])
    return FSDP(model, device_id=torch.device("cpu"), use_orig_params=original, auto_wrap_policy=policy, **options)


def train(model, optimizer, steps):
    """Both ranks have the same data, so that their average is the gradient of a single process."""
    for step in steps:
        inputs = torch.randn(8, 128, generator=torch.Generator().manual_seed(step)).bfloat16()
        optimizer.zero_grad()
        (model(inputs) - inputs).square().mean().backward()
        optimizer.step()


def quantized_weights_are_refused_and_stay_as_they_were(original):
    model = lowbit.quantize_(make_model(), "fp8")
    with pytest.raises(TypeError, match="FSDP1.*fully_shard"):
        sharded(model, original)
    assert_same(model.state_dict(), lowbit.quantize_(make_model(), "fp8").state_dict())
    wrapped = sharded(model, original, ignored_modules=[model[0], model[2]])
    assert isinstance(wrapped.module[0].weight, lowbit.QuantizedWeight)


def masters_are_those_of_a_single_process_across_a_resume(original):
    def start(model):
        return model, AdamW8bit(model.parameters(), master_weight_bits=32, state_format="fp32")

    def gathered(model, optimizer):
        """FSDP1 gathers all keys through one buffer. Offloading copies that from a GPU, but not from a CPU."""
        config = FullOptimStateDictConfig(offload_to_cpu=False)
        with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, optim_state_dict_config=config):
            return FSDP.optim_state_dict(model, optimizer)

    model, optimizer = start(sharded(make_model(), original))
    train(model, optimizer, range(3))
    weights, state = through_file((model.state_dict(), gathered(model, optimizer)))
    twin = make_model()
    twin.load_state_dict(weights)
    twin, resumed = start(sharded(twin, original))
    resumed.load_state_dict(FSDP.optim_state_dict_to_load(twin, resumed, state))
    train(twin, resumed, range(3, 7))

    single, exact = make_model(), make_model().float()
    reference = AdamW8bit(exact.parameters(), state_format="fp32")
    for step in range(7):  # mixed precision by hand
        train(single, torch.optim.SGD(single.parameters(), lr=0), [step])
        for master, param in zip(exact.parameters(), single.parameters()):
            master.grad = param.grad.float()
        reference.step()
        single.load_state_dict(exact.state_dict())
    masters = {name: each["master_weight"] for name, each in gathered(twin, resumed)["state"].items()}
    assert_same(masters, exact.state_dict())


def low_bits_that_a_rank_saved_earlier_still_load(original):
    model = sharded(make_model(), original)
    params = [param for param in model.parameters() if param.numel()]
    copies = [nn.Parameter(param.detach().clone()) for param in params]
    earlier, resumed = (AdamW8bit(each, master_weight_bits=32) for each in (copies, params))
    for param in copies:
        param.grad = torch.ones_like(param)
    earlier.step()
    resumed.load_state_dict(earlier.state_dict())
    for param, copy in zip(params, copies):
        param.detach().copy_(copy.detach())
        param.grad = copy.grad
    for _ in range(4):
        earlier.step(), resumed.step()
    exact = lowbit.full_precision_state_dict(nn.ParameterList(copies), earlier)
    assert_same([resumed.state[param]["master_weight"] for param in params], list(exact.values()))


def options_that_cannot_act_say_so(original):
    model = sharded(make_model(), original)
    with pytest.raises(TypeError, match="Muon needs whole matrices"):
        lowbit.optim.Muon8bit(model.parameters())
    lowbit.notices.forget_warnings()
    with pytest.warns(UserWarning, match="master_weight_bits=24 saves nothing"):
        train(model, AdamW8bit(model.parameters(), master_weight_bits=24), range(1))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="older FSDP1 needs an accelerator")
def test_on_two_ranks(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "test")]), "OMP_NUM_THREADS": "1"}
    environment.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    ranks = [subprocess.Popen([sys.executable, __file__, str(tmp_path), rank], env=environment) for rank in "01"]
    try:
        assert [process.wait(timeout=300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()


if __name__ == "__main__":
    store, timeout = f"file://{sys.argv[1]}/store", datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=store, rank=int(sys.argv[2]), world_size=2, timeout=timeout)
    for use_orig_params in (False, True):
        quantized_weights_are_refused_and_stay_as_they_were(use_orig_params)
        masters_are_those_of_a_single_process_across_a_resume(use_orig_params)
        low_bits_that_a_rank_saved_earlier_still_load(use_orig_params)
        options_that_cannot_act_say_so(use_orig_params)
    dist.destroy_process_group()
