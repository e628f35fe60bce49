import io
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import lowbit
from lowbit import compat
from lowbit.optim import AdamW4bit, AdamW8bit, AdamWFp8
from lowbit.tensor import access
from lowbit.tracing.proxy import Proxy

ROOT = Path(__file__).parent.parent
FORMATS = ["8bit", "fp8", "4bit"]
WEIGHT_FORMATS = ["fp8", "int8", "nf4", "fp4", "int12"]
PUBLISHED_FORMATS = ["int4", "mxfp4", "mxfp8", "nvfp4", "bnb-fp4"]
ADAMW = {"8bit": AdamW8bit, "fp8": AdamWFp8, "4bit": AdamW4bit}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]

# Relative error of one rounding to nearest, on normal data: the spacing of the levels over √12, and a margin.
ROUNDING_ERROR = {"8bit": 0.012, "fp8": 0.035, "4bit": 0.2, "int8": 0.008, "int12": 0.0005, "nf4": 0.11, "fp4": 0.13}

# Rows of whole blocks, ragged rows, rows too short for a block, an odd vector, and three that stay in FP32.
SHAPES = [(16, 512), (17, 301), (700, 9), (4097,), (33,), (), (0, 5)]


def make_params(shapes=SHAPES, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    return [nn.Parameter(torch.randn(shape, generator=generator).mul(0.1).to(device, dtype)) for shape in shapes]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def gradient(shape, step, position=0):
    """A steady signal under noise. Its values are exact in every float dtype."""
    signal = torch.randn(shape, generator=torch.Generator().manual_seed(position))
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(1000 * step + position + 500))
    return ((signal * 0.5 + noise) * 16).round() / 1024


def train(optimizer, steps, start=0):
    for step in range(start, start + steps):
        for position, param in enumerate(params_of(optimizer)):
            param.grad = gradient(param.shape, step, position).to(param.device, param.dtype)
        optimizer.step()
    return optimizer


def values(tensor):
    tensor = tensor.detach()
    return (tensor.dequantize(torch.float32) if isinstance(tensor, lowbit.QuantizedTensor) else tensor).cpu().double()


def exact(tensor):
    """A weight's exact value, through a copy into a plain tensor."""
    return torch.empty(tensor.shape).copy_(tensor.detach())


def flat(tensors):
    return torch.cat([values(tensor).flatten() for tensor in tensors])


def relative_error(actual, expected):
    return ((values(actual) - values(expected)).norm() / values(expected).norm()).item()


def drift(params, reference, start):
    return relative_error(flat(params) - flat(start), flat(reference) - flat(start))


def assert_same(actual, expected):
    """Bit for bit, through lists and dicts, and down to the codes of quantized tensors."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair)
    elif isinstance(expected, lowbit.QuantizedTensor):
        assert (actual._kind, actual.format, actual.shape) == (expected._kind, expected.format, expected.shape)
        assert_same(*(access.stored_blocks(each).buffers for each in (actual, expected)))
        if access.has_residual(actual) and access.has_residual(expected):
            assert_same(actual.residual, expected.residual)
    elif isinstance(expected, torch.Tensor):
        assert not isinstance(actual, lowbit.QuantizedTensor)
        torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)
    else:
        assert actual == expected


def through_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


def run_python(code, *args, cwd=None, **environment):
    """Run `code` in a new process that can import these helpers, and return what it printed."""
    paths = os.pathsep.join(str(path) for path in (ROOT, ROOT / "test", ROOT / "tutorials"))
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    environment = os.environ | {"PYTHONPATH": paths} | {name: str(value) for name, value in environment.items()}
    result = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


class _LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(issubclass(each, lowbit.QuantizedTensor | Proxy) for each in types):
            return NotImplemented  # so that the subclass runs first, and what it does is seen here
        result = op(*args, **(kwargs or {}))
        known = {each.untyped_storage().data_ptr() for each in _dense_tensors((args, kwargs))}
        storages = [each.untyped_storage() for each in _dense_tensors(result)]
        self.nbytes = max([self.nbytes, *(each.nbytes() for each in storages if each.data_ptr() not in known)])
        return result


def _dense_tensors(value):
    return [each for each in compat.tensors_in(value) if each.layout == torch.strided and not each.is_meta]


def largest_tensor_made():
    """A context whose `nbytes` is the size of the largest allocation in it, those inside lowbit's operators too."""
    return _LargestTensor()
