import pytest

pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=True, scope="session")
def _bitsandbytes_as_on_any_cpu():
    """With AVX-512 BF16 it repacks weights for inference, which rounds, and fails on rows that are no whole blocks."""
    pytest.importorskip("bitsandbytes").nn.modules.has_avx512bf16 = bool
