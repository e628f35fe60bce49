import contextlib
import gc
import os
import sys
from pathlib import Path

import pytest
import torch

from lowbit import notices
from lowbit.kernels import backends, reference
from lowbit.kernels.job import buffers_of
from lowbit.kernels.packed import Packed

with contextlib.suppress(ImportError):  # test/gpu needs only pytest
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
    settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the processes that tests start

if os.environ.get("TRITON_INTERPRET") == "1":
    from triton.runtime.interpreter import interpreter_builder

    # lowbit launches its kernels without this check. The interpreter ignores that option, and the check is slow.
    vars(interpreter_builder.options)["sanitize_overflow"] = False

# `make test` leaves these files and folders out.
SLOW = """
    distributed gpu kernels test_gpu_report.py test_self_check.py test_tutorials.py test_callers.py test_launcher.py
    checkpoint/test_peers.py checkpoint/test_sharing.py integrations/test_ecosystem.py integrations/test_export.py
    formats/test_affine.py integrations/test_gguf.py integrations/test_more_recipes.py
    integrations/test_published.py integrations/test_releases.py integrations/test_strict_reading.py
    integrations/test_plugins.py
    integrations/test_recipe.py integrations/test_plan.py tensor/test_published.py
    nn/test_convert.py nn/test_matmul.py optim/test_bias.py optim/test_every_optimizer.py optim/test_recording.py
    tensor/test_operators.py tensor/test_weight.py checkpoint/test_contents.py integrations/test_pretrained.py
""".split()  # noqa: SIM905


# What depends on PyTorch's version: its private API, operators and optimizers. CI repeats these on other releases.
VERSIONS = """
    gpu/test_recipes.py test_callers.py test_golden.py nn/test_convert.py nn/test_gradients.py optim/test_converted.py
    optim/test_recording.py tensor/test_one_rule.py tensor/test_products.py
""".split()  # noqa: SIM905

# These need what the suite does not set up, so they run only when they are named. docs/architecture.md says how.
collect_ignore = """
    gpu/test_streams.py integrations/test_deepspeed.py integrations/test_tools.py kernels/test_triton_products.py
    optim/test_huge.py
""".split()  # noqa: SIM905


def pytest_addoption(parser):
    parser.addoption("--tier", choices=["quick", "slow", "versions"], help="run only the files of this tier")


def pytest_ignore_collect(collection_path, config):
    tier = config.getoption("tier")
    if tier and collection_path.name.startswith("test_"):
        listed = VERSIONS if tier == "versions" else SLOW
        is_listed = any(collection_path.is_relative_to(Path(__file__).parent / each) for each in listed)
        return is_listed == (tier == "quick") or None
    return None


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all the libraries that the tests have imported


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    notices.forget_warnings()


@pytest.fixture(scope="session")
def second_device():
    """A device other than the CPU that holds real data."""
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    from torch._lazy import ts_backend

    ts_backend.init()
    return torch.device("lazy", 0)


@pytest.fixture
def stepping_device(second_device, monkeypatch):
    """`second_device`, with kernels. The lazy device crashes on a view of another dtype, so its run on the CPU."""
    choose = backends._choose

    def launch(program, job, addresses):
        assert {buffer.device for buffer in job.buffers} == {second_device}  # as a real kernel needs
        moved = {
            name: x.map(torch.Tensor.cpu) if isinstance(x, Packed) else x.cpu() for name, x in job.operands.items()
        }
        reference.launch(program, job._replace(operands=moved), addresses)
        for name in program.written_operands:
            for target, source in zip(buffers_of(job.operands[name]), buffers_of(moved[name])):
                target.copy_(source.to(second_device) if torch._is_functional_tensor(target) else source)
        return True

    lazy = choose(torch.device("cpu"), "reference")._replace(launch=launch)
    monkeypatch.setattr(
        backends, "_choose", lambda device, name: lazy if device.type == "lazy" else choose(device, name)
    )
    return second_device


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def _no_overrides_in_bitsandbytes():
    """It keeps them by position and by id, for all later optimizers."""
    yield
    if optim := sys.modules.get("bitsandbytes.optim"):
        optim.GlobalOptimManager.get_instance().initialize()
