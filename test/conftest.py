import os

import pytest
import torch
from hypothesis import settings

from lowbit import notices

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the processes that tests start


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
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
