"""DeepSpeed changes what other libraries import, so CI installs it for this file alone."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, sys
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
import deepspeed, torch, lowbit

torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=0, world_size=1)
model = torch.nn.Linear(128, 64)
options = {}
exec(sys.argv[4])
optimizer = getattr(lowbit.optim, sys.argv[2])(model.parameters(), **options)
config = dict(train_batch_size=1, zero_optimization={"stage": int(sys.argv[3])}, zero_allow_untested_optimizer=True)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
losses = []
for _ in range(3):
    losses.append(engine(torch.ones(1, 128)).sum())
    engine.backward(losses[-1])
    engine.step()
assert losses[2] < losses[1] < losses[0]
"""


def run(folder, name="AdamW8bit", stage=1, first=""):
    command = [sys.executable, "-c", SCRIPT, folder / "store", name, str(stage), first]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("name", ["AdamW8bit", "Muon8bit"])
def test_zero_trains_with_adamw_and_is_refused_by_muon(name, stage, tmp_path):
    result = run(tmp_path, name, stage)
    assert "Muon needs whole matrices" in result.stderr if name == "Muon8bit" else not result.returncode, result.stderr


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ("options['master_weight_bits'] = 32", "master_weight_bits cannot act"),
        ("lowbit.quantize_(model, 'int8')", "DeepSpeed cannot hold quantized weights"),
        ("lowbit.quantize_gradients_(model)", "quantize_gradients_ cannot act"),
    ],
)
def test_an_option_that_cannot_act_raises(first, message, tmp_path):
    result = run(tmp_path, first=first)
    assert result.returncode
    assert message in result.stderr
