"""A device without a fused kernel gets the reference, at a usable speed, and is told why."""

import math
import weakref

import pytest
import torch
from helpers import run_python
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import lowbit
from lowbit.formats.layout import Layout
from lowbit.kernels import backends, chunks
from lowbit.optim import AdamW4bit, AdamW8bit

LAYER = [(2048, 2048), (256, 2048), (256, 2048), (2048, 2048), (5632, 2048), (5632, 2048), (2048, 5632)]
TINY_LLAMA = [(32000, 2048)] * 2 + [*LAYER, (2048,), (2048,)] * 22


class Costs(TorchDispatchMode):
    """Counts the operators that would each be a launch, and the most bytes that their results hold at once."""

    operations = live = peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.operations += not op.is_view
        if type(result) is torch.Tensor and not op.is_view and not op._schema.is_mutable:
            self.live += result.nbytes
            self.peak = max(self.peak, self.live)
            weakref.finalize(result.untyped_storage(), self._release, result.nbytes)
        return result

    def _release(self, size):
        self.live -= size


def costs_of_one_chunk(cls, weights, shape):
    model = nn.ParameterList([torch.randn(shape).bfloat16()])
    if weights:
        lowbit.quantize_gradients_(lowbit.quantize_(model, weights, lambda *_: True), "8bit")
    model[0].square().sum().backward()
    optimizer = cls(model.parameters(), fused=False)
    optimizer.step()
    with Costs() as costs:
        optimizer.step()
    return costs


@pytest.mark.parametrize(("cls", "weights"), [(AdamW8bit, None), (AdamW4bit, "int12")])
def test_a_billion_parameters_take_under_100_000_operations_and_a_gigabyte(cls, weights):
    size = chunks.kernel_chunk_size(torch.device("mps"), is_fused=False)
    matrix, vector = costs_of_one_chunk(cls, weights, (32, 2048)), costs_of_one_chunk(cls, None, (2048,))
    operations = sum(
        len(list(Layout.of(shape).regions(size))) * (matrix if len(shape) == 2 else vector).operations
        for shape in TINY_LLAMA
    )
    assert operations / sum(map(math.prod, TINY_LLAMA)) * 1e9 <= 100_000
    assert matrix.peak / (32 * 2048) * size <= 1e9


def test_an_accelerator_gets_the_large_chunks(stepping_device, monkeypatch):
    launched, backend = [], backends.backend_for(stepping_device, "reference")
    counting = backend._replace(launch=lambda program, job, addresses: launched.append(job.layout.numel))
    weight = lowbit.quantize(torch.ones(512, 1024), "int8").to(stepping_device)
    monkeypatch.setattr(backends, "_choose", lambda *_: counting)
    weight.dequantize()
    assert launched == [512 * 1024]


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("sys.modules['triton'] = None", "triton"),
        ("import triton; triton.__version__ = '2.3.1'", "Triton 2.3.1 is too old"),
        ("import triton; type(triton.runtime.driver).active = property(lambda _: 1 / 0)", "needs a C compiler"),
    ],
)
def test_the_cause_is_named_once_and_fails_the_self_check_on_request(setup, cause):
    if "import" in setup:
        pytest.importorskip("triton", minversion="3.6")
    code = f"""
        import sys, torch._dynamo
        {setup}
        from helpers import *
        from lowbit.cli import main
        from lowbit.kernels import backends
        backends._FUSED_BACKENDS["cpu"] = "triton"
        train(AdamW8bit(make_params()), 2)
        print("exit", main())
        sys.argv.append("--require-fused")
        print("required", main())
    """
    output = run_python(code, CUDA_VISIBLE_DEVICES="")
    assert output.count("UserWarning: lowbit cannot load") == 1
    assert cause in next(line for line in output.splitlines() if line.startswith("SLOW: cpu"))
    assert "All checks passed" not in output
    assert "exit 0" in output
    assert "required 3" in output
