"""An accelerator is never asked whether scales have grown. It does the work under a flag, with the CPU's result."""

import pytest
import torch
from helpers import assert_same, train
from torch import nn

import lowbit
from lowbit.kernels.job import Noise
from lowbit.kernels.library import shared_scales

CASES = [
    ("fp8", {"block_size": (4, 128)}),
    ("int4", {"block_size": "row", "zero_point": True}),
    ("int8", {"block_size": "tensor", "residual_bits": 0}),
    ("nvfp4", {}),
]


@pytest.mark.parametrize(("format", "options"), CASES, ids=str)
def test_nothing_reads_the_device(format, options):
    payload = lowbit.quantize(torch.randn(8, 512), format, **options).to("meta")._payload  # where a read would raise
    if format == "nvfp4":
        shared_scales.grow_tensor_scales(payload.packed, payload.grid)
    else:
        shared_scales.sync_scales(payload.packed, payload.grid, lambda: None, Noise())
    assert payload.packed.scales.is_meta


@pytest.mark.parametrize(("format", "options"), CASES, ids=str)
@pytest.mark.filterwarnings("ignore:lowbit's master weights start")
@pytest.mark.parametrize("masters", [None, 32])
@pytest.mark.parametrize("lr", [1e-7, 0.5])
def test_asking_first_changes_no_bit(format, options, masters, lr, monkeypatch):
    def trained():
        torch.manual_seed(0)
        weight = nn.Parameter(lowbit.quantize(torch.randn(8, 512), format, **options))
        train(lowbit.optim.AdamW8bit([weight], lr=lr, master_weight_bits=masters), 6)
        return weight, weight.scales

    asked = trained()
    monkeypatch.setattr(shared_scales, "_may_be_true", lambda flag: True)
    assert_same(trained(), asked)
