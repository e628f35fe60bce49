"""State that the real torchao and bitsandbytes write."""

import copy

import pytest
import torch
from helpers import ROUNDING_ERROR, assert_same, drift, make_params, params_of, relative_error, run_python, train

from lowbit.optim import AdamW8bit

SHAPES = [(16, 512), (17, 301), (33,)]


def continued(optimizer, saved, **options):
    ours = AdamW8bit(copy.deepcopy(params_of(optimizer)), **options)
    ours.load_state_dict(saved)
    return ours


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamWFp8", "AdamW4bit"])
def test_torchao(name, tmp_path):
    with torch.compiler.set_stance("force_eager"):
        theirs = train(getattr(pytest.importorskip("torchao.optim"), name)(make_params(SHAPES), lr=0.01), 10)
    saved = theirs.state_dict()
    exact, rounded = continued(theirs, saved, state_format="fp32"), continued(theirs, saved)
    expected = {key: saved["state"][0][key].dequantize() for key in ("exp_avg", "exp_avg_sq")}
    for key, values in expected.items():
        assert_same(exact.state_dict()["state"][0][key], values)
        assert relative_error(rounded.state_dict()["state"][0][key], values) < 2 * ROUNDING_ERROR["8bit"]
    assert rounded.param_groups[0]["lr"] == pytest.approx(0.01)
    assert train(rounded, 1).state_dict()["state"][1]["step"] == 11

    torch.save({"optimizer": saved, "expected": expected}, tmp_path / "file.pt")
    code = """
        import sys
        sys.modules["torchao"] = None
        from helpers import *
        file = lowbit.load_torchao_file(sys.argv[1])
        assert_same({key: file["optimizer"]["state"][0][key] for key in file["expected"]}, file["expected"])
        AdamW8bit(make_params([(16, 512), (17, 301), (33,)])).load_state_dict(file["optimizer"])
    """
    run_python(code, tmp_path / "file.pt")


@pytest.mark.parametrize("nested", [True, False])
def test_bitsandbytes(nested):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    theirs = train(bitsandbytes.optim.AdamW8bit(make_params(SHAPES), lr=0.01), 20)
    saved = theirs.state_dict() if nested else torch.optim.Optimizer.state_dict(theirs)
    assert ("state1" in saved["state"][0]) != nested
    raw, loaded = (
        theirs.state[params_of(theirs)[1]],
        continued(theirs, saved, state_format="fp32").state_dict()["state"][1],
    )
    for number, key in ((1, "exp_avg"), (2, "exp_avg_sq")):
        options = {"absmax": raw[f"absmax{number}"], "code": raw[f"qmap{number}"], "blocksize": 256}
        assert (
            relative_error(loaded[key], bitsandbytes.functional.dequantize_blockwise(raw[f"state{number}"], **options))
            < 1e-6
        )

    start, ours = copy.deepcopy(params_of(theirs)), continued(theirs, saved)
    assert drift(params_of(train(ours, 5, 20)), params_of(train(theirs, 5, 20)), start) < 0.1
    with pytest.raises(ValueError, match="only Adam and AdamW"):
        continued(theirs, train(bitsandbytes.optim.Lion8bit(make_params(SHAPES)), 1).state_dict())
