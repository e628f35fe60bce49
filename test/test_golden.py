"""What every released format version saved still opens, whole."""

import pytest
import torch
from golden.write import build, contents, decoded
from helpers import ROOT, WEIGHT_FORMATS, assert_same, train

import lowbit
from lowbit.formats.catalog import CODECS, FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def folder(request):
    return ROOT / f"test/golden/v{request.param}"


@pytest.mark.parametrize("route", ["state dicts", "checkpoint"])
def test_a_run_opens_and_continues(folder, route):
    (model, optimizer), expected = build(), torch.load(folder / "expected.pt", weights_only=True)
    if route == "checkpoint":
        assert lowbit.load_checkpoint(folder / "checkpoint", model, optimizer) == {"step": 3}
    else:
        saved = torch.load(folder / "state_dicts.pt", weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        assert_same(decoded(saved["mixed"]), expected["mixed"])
    assert_same(contents(model, optimizer), {part: expected[part] for part in ("weights", "state")})
    assert all(state["step"] == 4 for state in train(optimizer, 1).state.values())


def test_packed_weights_open(folder):
    weights, expected = (
        lowbit.load_safetensors(folder / "model.safetensors"),
        torch.load(folder / "expected.pt", weights_only=True),
    )
    for format in WEIGHT_FORMATS:
        assert weights[format].format == format
        assert_same(weights[format].dequantize(torch.float32), expected["weights"][format])


def test_the_golden_files_use_every_codec():
    saved = b"".join(path.read_bytes() for path in (ROOT / "test/golden").glob("v*/state_dicts.pt"))
    assert [name for name in CODECS if name.encode() not in saved] == []
