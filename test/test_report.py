import pytest
import torch
from expecttest import assert_expected_inline
from helpers import train
from torch import nn

import lowbit


def test_the_report_counts_real_bytes_and_says_what_stayed_plain():
    model = nn.Sequential(nn.Embedding(64, 128), nn.Linear(256, 64))
    lowbit.quantize_(model, "nf4", preserve_init=True)
    optimizer = lowbit.quantize_optimizer_(torch.optim.Rprop(model.parameters()), "8bit", master_weight_bits=32)
    report = lowbit.memory_report(model, train(optimizer, 1))
    assert report.bytes["weights"] == 64 * 128 * 4 + 256 * 64 // 2 + 256 * 4 + 64 * 4
    assert report.bytes["masters"] == 256 * 64 * 4
    assert_expected_inline(
        str(report),
        """\
                     Bytes         In FP32  Bytes per parameter
Weights             42,240          98,560                 1.71
Gradients           98,560          98,560                 4.00
State              123,940         197,144                 5.03
Masters             65,536               0                 2.66
Total              330,276         394,264                13.40
Not quantized, as quantize_ did not choose it: 0.weight
Not quantized, as it has under two dimensions: 1.bias
Not quantized, as it holds weights or learning rates, or state_formats says so: 0.weight:step_size, 1.weight:step_size
Not quantized, as it has under 4096 elements: 1.bias:prev, 1.bias:step_size
Rprop steps on FP32 copies of one chunk at a time, as its step is not elementwise""",
    )


def test_it_takes_several_optimizers_and_shows_the_host_apart(stepping_device):
    model = nn.Sequential(nn.Linear(256, 64, bias=False), nn.Linear(256, 32, bias=False)).to(stepping_device)
    optimizers = [lowbit.optim.Lion8bit(layer.parameters(), offload=layer is model[0]) for layer in model]
    report = lowbit.memory_report(model, [train(each, 1) for each in optimizers])
    counters = 2 * 4
    assert report.host_bytes == {"weights": 0, "gradients": 0, "state": 64 * 260 + counters, "masters": 0}
    assert report.device_bytes["state"] == 32 * 260
    assert str(report).split()[:6] == ["On", "the", "device", "On", "the", "host"]


def test_it_names_bitsandbytes_options_as_the_reason():
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(2)))
    groups = [{"params": [model[0].weight], "optim_bits": 32}, {"params": [model[1].weight], "min_8bit_size": 20000}]
    reasons = lowbit.memory_report(model, train(lowbit.optim.AdamW8bit(groups), 1)).unquantized
    assert reasons["as its optim_bits is 32"][0] == "0.weight:exp_avg"
    assert reasons["as it has under 20000 elements"][0] == "1.weight:exp_avg"


@pytest.mark.parametrize(
    "build",
    [
        lowbit.optim.AdamW4bit,
        lambda params: lowbit.optim.AdamW8bit(params, master_weight_bits=32),
        lambda params: lowbit.optim.SGD8bit(params, momentum=0),
        lowbit.optim.Muon8bit,
        torch.optim.AdamW,
        lambda params: lowbit.quantize_optimizer_(torch.optim.RMSprop(params, momentum=0.9), "8bit"),
    ],
)
@pytest.mark.parametrize("quantizes_gradients", [False, True])
def test_before_the_first_step_it_counts_what_that_step_allocates(build, quantizes_gradients):
    model = torch.nn.Sequential(torch.nn.Linear(256, 128), torch.nn.Linear(128, 256)).bfloat16()
    lowbit.quantize_(model, "nf4", lambda _, name: name == "0", preserve_init=True)
    if quantizes_gradients:
        lowbit.quantize_gradients_(model)
    optimizer = build(model.parameters())
    before = lowbit.memory_report(model, optimizer)
    assert not optimizer.state
    model(torch.ones(256).bfloat16()).sum().backward()
    optimizer.step()
    after = lowbit.memory_report(model, optimizer)
    assert before.bytes == pytest.approx(after.bytes, abs=64)  # the step counts
    assert "first step" in str(before)
    assert "first step allocates" not in str(after)


def test_sgd_without_momentum_has_no_state_but_its_count():
    param = torch.nn.Parameter(torch.ones(64, 128))
    param.grad, optimizer = torch.ones(64, 128), lowbit.optim.SGD8bit([param], lr=0.5)
    optimizer.step()
    assert (optimizer.state[param].keys(), param.mean()) == ({"step"}, 0.5)
