"""Which tensors `lowbit merge` takes for the model. `distributed/checkpoints.py` has the real shards."""

import pytest
import torch
from helpers import assert_same

from lowbit import cli

dcp = pytest.importorskip("torch.distributed.checkpoint")
load_file = pytest.importorskip("safetensors.torch").load_file
pytestmark = pytest.mark.filterwarnings("ignore:.*single process")

MODEL = {"model.weight": torch.arange(6.0).view(2, 3), "bias": torch.ones(2)}
OPTIMIZER = {"state": {"bias": {"exp_avg": torch.zeros(2)}}}


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (MODEL, []),
        (MODEL | {"optimizer": OPTIMIZER}, []),
        ({"model": MODEL, "rng": torch.zeros(1)}, []),
        ({"app": {"model": MODEL, "optim": OPTIMIZER}}, []),
        ({"app": {"net": MODEL, "optim": OPTIMIZER}}, ["--key", "app.net"]),
    ],
)
def test_it_finds_the_model(saved, words, tmp_path):
    dcp.save(saved, checkpoint_id=tmp_path / "in")
    assert cli.main(["merge", str(tmp_path / "in"), str(tmp_path / "out"), *words]) == 0
    assert_same(load_file(tmp_path / "out/model.safetensors"), MODEL)


@pytest.mark.parametrize("saved", [{"optimizer": OPTIMIZER}, {"net": MODEL}])
def test_it_takes_nothing_else_for_the_model(saved, tmp_path, capsys):
    dcp.save(saved, checkpoint_id=tmp_path / "in")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["merge", str(tmp_path / "in"), str(tmp_path / "out")])
    assert "Pass the model's as the key" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
